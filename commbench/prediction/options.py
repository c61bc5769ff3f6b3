"""One call of `predict`: from its options to a forecast, or to the fits alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from commbench.core.errors import UsageError, check_range, choose, flag_of
from commbench.core.knobs import RECOMPUTE_SPELLINGS
from commbench.core.units import parse_rank_counts, parse_rate
from commbench.prediction.cluster import VALIDATED, load_cluster
from commbench.prediction.forecast import Forecast, forecast
from commbench.prediction.layouts import MAX_GPUS, RECOMPUTES, LayoutChoice, Training
from commbench.prediction.network import DescribedNetwork

if TYPE_CHECKING:
    from commbench.core.results import Run
    from commbench.prediction.fit import Fit

MAX_VALUES = 64
_NEEDED = ("layers", "hidden", "heads", "gpus", "global_batch")


@dataclass(frozen=True)
class PredictOptions:
    """Field names are the flags' names."""

    layers: int | None = None
    hidden: int | None = None
    heads: int | None = None
    seq: int = Training.seq
    vocab: int = Training.vocab
    global_batch: int | None = None
    gpus: str | int | list[int] | None = None
    tp: int | None = None
    pp: int | None = None
    microbatch_size: int | None = None
    interleave: str | int | list[int] = 1
    recompute: str = Training.recompute
    sequence_parallel: bool = False
    zero: int = 0
    cluster: str | Path = VALIDATED
    inter_node: str | None = None


def fits_of(runs: list[Run]) -> list[Fit]:
    from commbench.prediction.fit import fit_collectives

    if not (fits := fit_collectives(runs)):
        raise UsageError(
            "Nothing to fit: these results have no collective on whole messages, on 2 ranks or "
            "more and with no compute."
        )
    return fits


def make_forecast(options: PredictOptions, load: Callable[[], list[Run]] | None) -> Forecast:
    """`load` gives the results of --from. It is slow, so the options are checked first."""
    if missing := [flag_of(name) for name in _NEEDED if getattr(options, name) is None]:
        raise UsageError(
            f"predict needs {', '.join(missing)}. With --from and nothing else, it shows the "
            "fitted costs of collectives."
        )
    settings = {one.name: getattr(options, one.name) for one in fields(Training)}
    settings["recompute"] = choose(
        "--recompute", options.recompute, RECOMPUTES, RECOMPUTE_SPELLINGS
    )
    training = Training(**settings)
    counts = parse_rank_counts(options.gpus or 0, "--gpus")
    for count in (counts[0], counts[-1]):
        check_range("--gpus", count, 1, MAX_GPUS)
    interleaves = parse_rank_counts(options.interleave, "--interleave")
    if max(len(counts), len(interleaves)) > MAX_VALUES:
        raise UsageError(f"--gpus and --interleave each take at most {MAX_VALUES} values.")
    choice = LayoutChoice(options.tp, options.pp, options.microbatch_size, interleaves)
    cluster = load_cluster(options.cluster)
    if options.inter_node is not None:
        cluster = replace(cluster, inter_node=parse_rate("--inter-node", options.inter_node) / 8)
    if load is None:
        return forecast(training, choice, counts, cluster, None)
    from commbench.prediction.measured_network import MeasuredNetwork

    measured = MeasuredNetwork(DescribedNetwork(cluster), fits_of(load()))
    across = [fit for fit in measured.fits if fit.scope == "inter-node"]
    if options.inter_node and not all(map(measured.is_of_part, across)):
        raise UsageError(
            "--from has results of whole nodes, which take --inter-node's place. Give one."
        )
    return forecast(training, choice, counts, cluster, measured)
