"""Predicts a layout or searches for the best, with caveats where the model is not validated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from commbench.core.errors import UsageError, check_range
from commbench.core.grouping import group_by
from commbench.core.settings import parse_options
from commbench.prediction.anchor import Anchor
from commbench.prediction.caveats import caveats_of, network_caveats
from commbench.prediction.cluster import Cluster, load_cluster
from commbench.prediction.iteration import Iteration, predict_iteration
from commbench.prediction.layouts import Layout, LayoutChoice
from commbench.prediction.measured_run import MeasuredRun, measured_run
from commbench.prediction.memory import FITS, fits, peak_bytes
from commbench.prediction.network import DescribedNetwork, Network
from commbench.prediction.options import DEFAULT_CLUSTER, FLASH, MAX_GPUS, OPTIONS
from commbench.prediction.ranges import Range, range_in_framework, range_over_frameworks
from commbench.prediction.shapes import Model, load_model
from commbench.prediction.training import Training, trainings_of

if TYPE_CHECKING:
    from commbench.core.results import Run
    from commbench.prediction.fit import Fit
    from commbench.prediction.measured_network import MeasuredNetwork, Use

MAX_VALUES = 64
# Context parallelism leaves each GPU at least this many tokens.
LEAST_CP_TOKENS = 4096
SUGGESTED = 3


def make_forecast(given: Mapping[str, Any], load: Callable[[], list[Run]] | None) -> Forecast:
    """`load` gives the results of --from. It is slow, so the options are checked first."""
    options = parse_options(OPTIONS, given)
    run = None if options["measured"] is None else measured_run(given)
    if run and options["cluster"] is None:
        options["cluster"] = run.options.get("cluster")
    question, measured = _question(options), None
    if load:
        from commbench.prediction.fit import fit_collectives
        from commbench.prediction.measured_network import MeasuredNetwork

        measured = MeasuredNetwork(DescribedNetwork(question.cluster), fit_collectives(load()))
        across = [fit for fit in measured.fits if fit.scope == "inter-node"]
        if options["inter_node"] and not all(map(measured.is_of_part, across)):
            raise UsageError(
                "--from has results of whole nodes, which replace --inter-node. Give only one."
            )
    if run:
        anchor = _anchor(run, measured)
        anchor.check()
        in_framework = options | {"framework": anchor.framework.name}
        question = replace(_question(in_framework), anchor=anchor)
    return forecast(question, options["gpus"], measured)


def _question(options: Mapping[str, Any]) -> Question:
    model = None if options["model"] is None else load_model(options["model"])
    cluster = load_cluster(DEFAULT_CLUSTER if options["cluster"] is None else options["cluster"])
    if options["inter_node"] is not None:
        cluster = replace(cluster, inter_node=options["inter_node"] / 8)
    trainings, counts = trainings_of(options, model, cluster), options["gpus"]
    for count in (counts[0], counts[-1]):
        check_range("--gpus", count, 1, MAX_GPUS)
    if any(len(options[name] or ()) > MAX_VALUES for name in ("gpus", "interleave", "cp")):
        raise UsageError(f"--gpus, --interleave and --cp each take at most {MAX_VALUES} values.")
    choice = _choice(options, trainings[0], cluster)
    choice.check_size(trainings, counts)
    given = frozenset(name for name, value in options.items() if value is not None)
    return Question(model, trainings, choice, cluster, options["tokens"], given)


def _anchor(run: MeasuredRun, measured: MeasuredNetwork | None) -> Anchor:
    try:
        options = parse_options(OPTIONS, run.options)
        question = _question(options)
        if question.is_search or len(options["gpus"]) > 1:
            raise UsageError("a run has one value for each flag.")
        (training,), cluster = question.trainings, question.cluster
        (layout,) = question.choice.layouts(training, options["gpus"][0])
    except UsageError as error:
        raise UsageError(f"--measured: {error}") from None
    network = measured or DescribedNetwork(cluster)
    usual = predict_iteration(training, layout, cluster, network)
    return Anchor(usual, cluster, run.step_s, run.comm_s)


def _choice(options: Mapping[str, Any], training: Training, cluster: Cluster) -> LayoutChoice:
    """With --model everything is searched, unless --tp and --pp describe one layout."""
    is_open = options["model"] is not None and not (options["tp"] and options["pp"])
    longest = training.seq // LEAST_CP_TOKENS if is_open and training.attention == FLASH else 1
    return LayoutChoice(
        options["tp"],
        options["pp"],
        options["microbatch_size"],
        interleaves=options["interleave"] or (None if is_open else (1,)),
        cps=options["cp"] or [2**power for power in range(max(longest, 1).bit_length())],
        shard_size=options["shard_size"],
        hybrid_gpus=cluster.gpus_per_node if is_open and not options["shard_size"] else None,
    )


@dataclass(frozen=True)
class Question:
    model: Model | None
    # One for each sharding and recomputation.
    trainings: Sequence[Training]
    choice: LayoutChoice
    cluster: Cluster
    tokens: float | None
    # The names of the options that have a value.
    given: frozenset[str]
    anchor: Anchor | None = None

    @property
    def is_search(self) -> bool:
        return self.choice.is_search or len(self.trainings) > 1


@dataclass(frozen=True)
class Prediction:
    iteration: Iteration
    # Its position, from 1, among the layouts with its number of GPUs that fit in memory.
    place: int | None
    caveats: tuple[str, ...]
    curves: tuple[Fit, ...]
    # Called only for the layouts that are shown.
    find_range: Callable[[], Range]
    # Whether it is one of a few different layouts that are worth trying.
    is_suggested: bool

    @cached_property
    def range_s(self) -> tuple[float, float]:
        found = self.find_range()
        return found.least_s, found.most_s


@dataclass(frozen=True)
class Forecast:
    question: Question
    # By number of GPUs, best first. A search keeps those that fit, or else the smallest.
    predictions: dict[int, list[Prediction]]
    # Why a number of GPUs has no layout.
    obstacles: dict[int, str]

    def shown(self) -> list[Prediction]:
        """Over several numbers of GPUs, only the best of each."""
        most = None if len(self.predictions) + len(self.obstacles) == 1 else 1
        return [one for ranked in self.predictions.values() for one in ranked[:most]]


def forecast(
    question: Question, gpu_counts: Sequence[int], measured: MeasuredNetwork | None
) -> Forecast:
    predictions, obstacles, cluster = {}, {}, question.cluster
    for gpus in gpu_counts:
        try:
            tried = [
                (training, layout)
                for training in question.trainings
                for layout in question.choice.layouts(training, gpus)
            ]
        except UsageError as error:
            obstacles[gpus] = str(error)
            continue
        ranked = _ranked(tried, question, measured or DescribedNetwork(cluster))
        suggested = _different(ranked) if question.is_search else []
        predictions[gpus] = [
            _prediction(one, place, any(one is other for other in suggested), question, measured)
            for place, one in enumerate(ranked, 1)
        ]
    if not predictions:
        raise UsageError(obstacles[gpu_counts[0]])
    return Forecast(question, predictions, obstacles)


def _ranked(
    tried: Sequence[tuple[Training, Layout]], question: Question, network: Network
) -> list[Iteration]:
    """Each layout with its best microbatch size and recomputation. Tight ones are last."""
    cluster = question.cluster
    fitting = [one for one in tried if fits(peak_bytes(*one), cluster)]
    kept = fitting or [min(tried, key=lambda one: peak_bytes(*one))]
    best: dict[object, Iteration] = {}
    iterations = (predict_iteration(*one, cluster, network) for one in kept)
    corrected = map(question.anchor.corrected, iterations) if question.anchor else iterations
    for one in sorted(corrected, key=lambda one: (one.memory_verdict != FITS, one.predicted_s)):
        # In a pipeline, FSDP's two stages are the same.
        zero = 2 if one.training.has_fsdp and one.layout.pp > 1 else one.training.zero
        best.setdefault((replace(one.layout, microbatch_size=1), zero), one)
    return list(best.values())


def _different(ranked: Sequence[Iteration]) -> list[Iteration]:
    """The best of each way to split the model. Layouts that split it alike would err alike."""
    by_split = group_by(
        (one for one in ranked if one.fits),
        lambda one: (one.layout.tp, one.layout.pp, one.training.has_fsdp and one.layout.pp == 1),
    )
    return [own[0] for own in by_split.values()][:SUGGESTED]


def _range(one: Iteration, question: Question, network: Network) -> Range:
    if question.anchor:
        return question.anchor.range_of(one, question.cluster)
    if "framework" in question.given:
        return range_in_framework(one, question.cluster)
    return range_over_frameworks(one, question.cluster, network, "tp_overlap" not in question.given)


def _prediction(
    one: Iteration,
    place: int,
    is_suggested: bool,
    question: Question,
    measured: MeasuredNetwork | None,
) -> Prediction:
    cluster, model = question.cluster, question.model
    uses: list[Use] = []
    if measured:
        uses = measured.uses = []
        predict_iteration(one.training, one.layout, cluster, measured)
        measured.uses = []
    caveats = list(caveats_of(one, cluster, measured is not None))
    if model and model.sliding_window and model.sliding_window < one.training.seq:
        caveats.insert(0, "The model's sliding window is ignored, so attention is overestimated.")
    caveats += [text for use in uses for text in network_caveats(use, one.layout, cluster)]
    curves = tuple(dict.fromkeys(use.fit for use in uses if use.fit))
    if len(devices := {fit.run.ranks[0].device_model or "unnamed" for fit in curves}) > 1:
        caveats.append(f"The curves are from different devices: {', '.join(sorted(devices))}.")
    caveats[:0] = question.anchor.doubts() if question.anchor else ()
    find_range = partial(_range, one, question, measured or DescribedNetwork(cluster))
    told = tuple(dict.fromkeys(caveats))
    return Prediction(one, place if one.fits else None, told, curves, find_range, is_suggested)


def prediction_rows(made: Forecast) -> list[dict[str, Any]]:
    """The keys of `predict --format json`."""
    return [_row(one, made.question) for one in made.shown()]


def _row(prediction: Prediction, question: Question) -> dict[str, Any]:
    one, cluster, tokens = prediction.iteration, question.cluster, question.tokens
    training, layout = one.training, one.layout
    settings = vars(training.shape) | vars(training)
    return {
        "benchmark": "predict",
        "source": "predicted",
        "cluster": cluster.name,
        "model": question.model and question.model.name,
        **{name: value for name, value in settings.items() if name in OPTIONS},
        "framework": training.framework.name,
        "params": training.shape.params,
        "world_size": layout.gpus,
        **vars(layout),
        "dp": layout.dp,
        "microbatches": layout.microbatches(training),
        "place": prediction.place,
        "time_s": None,
        "predicted_s": one.predicted_s,
        "predicted_lo_s": prediction.range_s[0],
        "predicted_hi_s": prediction.range_s[1],
        "compute_s": one.compute_s,
        "tensor_comm_s": one.tensor_s,
        "context_comm_s": one.context_s,
        "pipeline_comm_s": one.pipeline_s,
        "data_comm_s": one.data_s,
        "straggler_s": one.straggler_s,
        "bubble_s": one.bubble_s,
        "tflops_per_gpu": one.tflop_s(),
        "mfu": one.mfu(cluster),
        "samples_per_s": training.global_batch / one.predicted_s,
        "tokens_per_s_per_gpu": one.tokens_per_s_per_gpu,
        "tokens": tokens,
        "days": tokens and one.days(tokens),
        "gpu_hours": tokens and one.gpu_hours(tokens),
        "memory_bytes": one.memory_bytes,
        "fits": one.fits,
        "memory_verdict": one.memory_verdict,
        "suggested": prediction.is_suggested,
        "correction": question.anchor and question.anchor.factor,
        "caveats": prediction.caveats,
    }
