"""One call of `predict`: from its options to a forecast, or to the fits alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from commbench.core.errors import UsageError, check_range, flag_of
from commbench.core.settings import parse_options
from commbench.prediction.cluster import load_cluster
from commbench.prediction.forecast import Forecast, forecast
from commbench.prediction.layouts import LayoutChoice, Training
from commbench.prediction.network import DescribedNetwork
from commbench.prediction.options import MAX_GPUS, OPTIONS

if TYPE_CHECKING:
    from commbench.core.results import Run

MAX_VALUES = 64
_NEEDED = ("layers", "hidden", "heads", "gpus", "global_batch")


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
            "--from has results of whole nodes, which take --inter-node's place. Give one."
        )
    return forecast(training, choice, counts, cluster, measured)
