"""Predicts a layout or searches for the best, with caveats where the model is not validated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from commbench.core.errors import UsageError, check_range, flag_of
from commbench.core.settings import parse_options
from commbench.core.units import format_bytes
from commbench.prediction.cluster import Cluster, load_cluster, shipped_clusters
from commbench.prediction.iteration import Iteration, predict_iteration
from commbench.prediction.layouts import Layout, LayoutChoice, Training
from commbench.prediction.network import DescribedNetwork, Network
from commbench.prediction.options import MAX_GPUS, OPTIONS, VALIDATED

if TYPE_CHECKING:
    from commbench.core.results import Run
    from commbench.prediction.fit import Fit
    from commbench.prediction.measured_network import MeasuredNetwork, Use

MAX_VALUES = 64
_NEEDED = ("layers", "hidden", "heads", "gpus", "global_batch")

# What the published runs span.
MOST_GPUS, SEQS, WIDTHS = 3072, range(1024, 2048 + 1), range(1024, 25600 + 1)
# The pairs of --recompute and --sequence-parallel that they used.
RECOMPUTED = (("full", False), ("selective", True))


def make_forecast(given: Mapping[str, Any], load: Callable[[], list[Run]] | None) -> Forecast:
    """`load` gives the results of --from. It is slow, so the options are checked first."""
    options = parse_options(OPTIONS, given)
    if missing := [flag_of(name) for name in _NEEDED if options[name] is None]:
        raise UsageError(
            f"predict needs {', '.join(missing)}. With --from and nothing else, it shows the "
            "fitted costs of collectives."
        )
    training = Training(**{one.name: options[one.name] for one in fields(Training)})
    counts, interleaves = options["gpus"], options["interleave"]
    for count in (counts[0], counts[-1]):
        check_range("--gpus", count, 1, MAX_GPUS)
    if max(len(counts), len(interleaves)) > MAX_VALUES:
        raise UsageError(f"--gpus and --interleave each take at most {MAX_VALUES} values.")
    choice = LayoutChoice(options["tp"], options["pp"], options["microbatch_size"], interleaves)
    choice.check_size(training, counts)
    cluster = load_cluster(options["cluster"])
    if options["inter_node"] is not None:
        cluster = replace(cluster, inter_node=options["inter_node"] / 8)
    if load is None:
        return forecast(training, choice, counts, cluster, None)
    from commbench.prediction.fit import fit_collectives
    from commbench.prediction.measured_network import MeasuredNetwork

    measured = MeasuredNetwork(DescribedNetwork(cluster), fit_collectives(load()))
    across = [fit for fit in measured.fits if fit.scope == "inter-node"]
    if options["inter_node"] and not all(map(measured.is_of_part, across)):
        raise UsageError(
            "--from has results of whole nodes, which replace --inter-node. Give only one."
        )
    return forecast(training, choice, counts, cluster, measured)


@dataclass(frozen=True)
class Prediction:
    iteration: Iteration
    # Its position, from 1, among the layouts with its number of GPUs that fit in memory.
    place: int | None
    caveats: tuple[str, ...]
    curves: tuple[Fit, ...]


@dataclass(frozen=True)
class Forecast:
    training: Training
    cluster: Cluster
    is_search: bool
    # By number of GPUs, best first. A search keeps those that fit, or else the smallest.
    predictions: dict[int, list[Prediction]]
    # Why a number of GPUs has no layout.
    obstacles: dict[int, str]

    def shown(self) -> list[Prediction]:
        """Over several numbers of GPUs, only the best of each."""
        most = None if len(self.predictions) + len(self.obstacles) == 1 else 1
        return [one for ranked in self.predictions.values() for one in ranked[:most]]


def forecast(
    training: Training,
    choice: LayoutChoice,
    gpu_counts: Sequence[int],
    cluster: Cluster,
    measured: MeasuredNetwork | None,
) -> Forecast:
    predictions, obstacles = {}, {}
    general = list(_cluster_caveats(cluster, measured is not None))
    for gpus in gpu_counts:
        try:
            layouts = choice.layouts(training, gpus)
        except UsageError as error:
            obstacles[gpus] = str(error)
            continue
        ranked = _ranked(training, layouts, cluster, measured or DescribedNetwork(cluster))
        predictions[gpus] = [
            _prediction(one, place, general, cluster, measured)
            for place, one in enumerate(ranked, 1)
        ]
    if not predictions:
        raise UsageError(obstacles[gpu_counts[0]])
    return Forecast(training, cluster, choice.is_search, predictions, obstacles)


def _ranked(
    training: Training, layouts: Sequence[Layout], cluster: Cluster, network: Network
) -> list[Iteration]:
    """Each layout with its best microbatch size."""
    tried = [predict_iteration(training, layout, cluster, network) for layout in layouts]
    best: dict[tuple[int, ...], Iteration] = {}
    for one in sorted(tried, key=lambda one: one.predicted_s):
        if one.fits:
            best.setdefault((one.layout.tp, one.layout.pp, one.layout.interleave), one)
    return list(best.values()) or [min(tried, key=lambda one: one.memory_bytes)]


def _prediction(
    one: Iteration,
    place: int,
    general: list[str],
    cluster: Cluster,
    measured: MeasuredNetwork | None,
) -> Prediction:
    uses: list[Use] = []
    if measured:
        uses = measured.uses = []
        predict_iteration(one.training, one.layout, cluster, measured)
        measured.uses = []
    caveats = [*general, *_layout_caveats(one, cluster)]
    caveats += [text for use in uses for text in _network_caveats(use, one.layout, cluster)]
    curves = tuple(dict.fromkeys(use.fit for use in uses if use.fit))
    if len(devices := {fit.run.ranks[0].device_model or "unnamed" for fit in curves}) > 1:
        caveats.append(f"The curves are from different devices: {', '.join(sorted(devices))}.")
    return Prediction(one, place if one.fits else None, tuple(dict.fromkeys(caveats)), curves)


def _cluster_caveats(cluster: Cluster, is_measured: bool) -> Iterator[str]:
    known, network = vars(load_cluster(VALIDATED)), ("inter_node", "intra_node")
    changed = {key for key, value in vars(cluster).items() if value != known[key]} - {"name"}
    if changed - {*network, "memory_gib"}:
        yield f"Only the {VALIDATED} cluster has been validated with real runs."
    elif changed & {*network} or is_measured:
        yield f"The model has been validated only with the {VALIDATED} cluster's network."


def _layout_caveats(one: Iteration, cluster: Cluster) -> Iterator[str]:
    training, layout = one.training, one.layout
    per_node, recompute = cluster.gpus_per_node, (training.recompute, training.sequence_parallel)
    sequence = f"{'with' if training.sequence_parallel else 'without'} sequence parallelism"
    unseen = {
        f"more than {MOST_GPUS:,} GPUs": layout.gpus > MOST_GPUS,
        f"a --seq outside {SEQS[0]} to {SEQS[-1]}": training.seq not in SEQS,
        f"a --hidden outside {WIDTHS[0]} to {WIDTHS[-1]}": training.hidden not in WIDTHS,
        "tensor parallelism across nodes": per_node % layout.tp != 0 and layout.gpus > per_node,
        "stages with unequal numbers of layers": training.layers % layout.pp != 0,
        "--heads that do not divide --hidden": training.hidden % training.heads != 0,
        f"--zero {training.zero}": training.zero in (1, 2),
        "--zero 3 with --tp or --pp": training.zero == 3 and layout.tp * layout.pp > 1,
        f"--recompute {training.recompute} {sequence}": recompute not in RECOMPUTED,
    }
    yield from (f"No validated run had {what}." for what, holds in unseen.items() if holds)
    if training.zero >= 2 and layout.dp > 1:
        yield (
            "ZeRO's transfers are assumed to get one GPU's share of the network, as in DeepSpeed "
            "in 2021, whose runs still took up to 31% longer. Current FSDP can do much better."
        )
    if one.is_host_bound:
        yield (
            "The GPU waits for the host to launch kernels. Such times depend on "
            "the CPU and the software, and were off by up to a third."
        )


def _network_caveats(use: Use, layout: Layout, cluster: Cluster) -> Iterator[str]:
    where = "across nodes" if use.spread.crosses_nodes else "within a node"
    if (fit := use.fit) is None:
        yield f"Nothing was measured {where}, so that comes from the cluster's description."
        return
    subject = f"{fit.collective} {where}"
    if fit.collective != use.collective:
        yield f"{use.collective} {where} was not measured, and is derived from {fit.collective}."
    if not fit.sizes[0] <= use.size_bytes <= fit.sizes[-1]:
        span = " to ".join(dict.fromkeys(map(format_bytes, fit.sizes[[0, -1]])))
        yield f"{subject} is needed beyond the sizes measured, {span}."
    nodes = min(use.spread.ranks / use.spread.per_node, layout.gpus / cluster.gpus_per_node)
    if use.spread.crosses_nodes and nodes > (fit.hosts or 0):
        yield f"{subject} is needed on more than the {fit.hosts} nodes measured."
    if use.is_of_part:
        yield (
            f"{subject} was measured with only some of a node's GPUs sending to others; each is "
            "assumed to get as much, up to the cluster's total for a node."
        )
    if fit.row.emulated or fit.row.device == "cpu":
        how = f"an emulated {fit.row.link} link" if fit.row.emulated else "CPUs"
        yield f"{subject} was measured on {how}, and GPUs may reach other rates."
    elif cluster.name in shipped_clusters():
        device = fit.run.ranks[0].device_model
        if device and cluster.name not in device.lower():
            yield f"{subject} was measured on {device}, and the compute is {cluster.name}'s."


def prediction_rows(made: Forecast) -> list[dict[str, Any]]:
    """The keys of `predict --format json`."""
    return [_row(one, made.cluster) for one in made.shown()]


def _row(prediction: Prediction, cluster: Cluster) -> dict[str, Any]:
    one = prediction.iteration
    training, layout = one.training, one.layout
    return {
        "benchmark": "predict",
        "source": "predicted",
        "cluster": cluster.name,
        **vars(training),
        "params": training.params,
        "world_size": layout.gpus,
        **vars(layout),
        "dp": layout.dp,
        "microbatches": layout.microbatches(training),
        "place": prediction.place,
        "time_s": None,
        "predicted_s": one.predicted_s,
        "compute_s": one.compute_s,
        "tensor_comm_s": one.tensor_s,
        "pipeline_comm_s": one.pipeline_s,
        "data_comm_s": one.data_s,
        "straggler_s": one.straggler_s,
        "bubble_s": one.bubble_s,
        "tflops_per_gpu": one.tflop_s(),
        "mfu": one.tflop_s(recomputed=False) / cluster.peak_tflops,
        "samples_per_s": training.global_batch / one.predicted_s,
        "memory_bytes": one.memory_bytes,
        "fits": one.fits,
        "caveats": prediction.caveats,
    }
