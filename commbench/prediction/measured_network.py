"""A cluster's network with measured curves in place of its description, where there are any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.collectives import COLLECTIVES
from commbench.core.errors import UsageError
from commbench.core.units import MIB
from commbench.prediction.fit import Fit
from commbench.prediction.network import DescribedNetwork, Spread

# A curve that ends below this size measures only latency.
LEAST_LARGEST_BYTES = MIB
# For each collective, those whose curves can substitute for it, best first.
_SERVED_BY = {
    "allreduce": ("allreduce", "allgather", "reduce-scatter", "sendrecv", "alltoall"),
    "allgather": ("allgather", "reduce-scatter", "allreduce", "sendrecv", "alltoall"),
    "reduce-scatter": ("reduce-scatter", "allgather", "allreduce", "sendrecv", "alltoall"),
    "sendrecv": ("sendrecv", "allreduce", "allgather", "reduce-scatter", "alltoall"),
}


@dataclass(frozen=True)
class Use:
    """One transfer in a prediction, and the curve and size that it was looked up at."""

    collective: str
    spread: Spread
    fit: Fit | None
    size_bytes: float
    # Whether it crosses nodes on a curve of only some of a node's GPUs.
    is_of_part: bool = False


class MeasuredNetwork:
    def __init__(self, described: DescribedNetwork, fits: Sequence[Fit]) -> None:
        self._described = described
        # With more than two ranks, all-to-all's traffic pattern differs from the others'.
        self.fits = [
            fit
            for fit in fits
            if fit.hosts
            and fit.sizes[-1] >= LEAST_LARGEST_BYTES
            and fit.collective in _SERVED_BY["allreduce"]
            and (fit.collective != "alltoall" or fit.ranks == 2)
        ]
        if not self.fits:
            raise UsageError(
                "--from: no usable result. It needs all-reduce, all-gather, reduce-scatter, "
                "send/receive or pairs, on hosts that are named, and up to 1 MiB at least."
            )
        self._chosen: dict[tuple[str, Spread], Fit | None] = {}
        self.uses: list[Use] = []

    def time_s(self, collective: str, size_bytes: float, spread: Spread) -> float:
        if spread.ranks == 1:
            return 0.0
        if (collective, spread) not in self._chosen:
            self._chosen[collective, spread] = self._choose(collective, spread)
        if (fit := self._chosen[collective, spread]) is None:
            self.uses.append(Use(collective, spread, None, size_bytes))
            return self._described.time_s(collective, size_bytes, spread)
        # The size at which the measured collective put as many bytes on each link.
        wire_bytes = size_bytes * COLLECTIVES[collective].bus_factor(spread.ranks)
        like_bytes = wire_bytes / fit.bus_factor
        if spread.crosses_nodes:
            like_bytes *= self._shares(fit) / spread.per_node
        is_of_part = spread.crosses_nodes and self.is_of_part(fit)
        self.uses.append(Use(collective, spread, fit, like_bytes, is_of_part))
        time_s = fit.curve.time_s(like_bytes)
        if is_of_part:
            # Together, a node's GPUs get its described total, or what was measured if that is more.
            senders = self._described.cluster.gpus_per_node * spread.busy
            shared_s = fit.curve.time_s(like_bytes * senders / self._shares(fit))
            time_s = max(time_s, min(shared_s, wire_bytes / self._described.crossing_rate(spread)))
        if spread.crosses_nodes and spread.per_node > self._shares(fit):
            # Even with more NICs than were measured, the links within a node limit the rate.
            within = Spread(spread.ranks, spread.ranks)
            return max(time_s, self._described.time_s(collective, size_bytes, within))
        return time_s

    def is_of_part(self, fit: Fit) -> bool:
        """Whether only some of a node's GPUs sent to other nodes."""
        return self._shares(fit) < self._described.cluster.gpus_per_node

    def _shares(self, fit: Fit) -> float:
        """How many GPUs' share of a node's network the measured group had."""
        if fit.collective == "sendrecv":
            return 1
        return min(fit.ranks / (fit.hosts or 1), self._described.cluster.gpus_per_node)

    def _choose(self, collective: str, spread: Spread) -> Fit | None:
        def distance(fit: Fit) -> tuple[object, ...]:
            is_usual = (
                not fit.row.emulated
                and fit.row.world.device != "cpu"
                and fit.row.case.algo == "native"
            )
            hosts = spread.ranks / spread.per_node
            return (
                not is_usual,
                len(fit.sizes) == 1,
                _SERVED_BY[collective].index(fit.collective),
                abs(math.log(hosts / (fit.hosts or 1))),
                abs(math.log(spread.ranks / fit.ranks)),
                -fit.sizes[-1] / fit.sizes[0],
            )

        scope = "inter-node" if spread.crosses_nodes else "intra-node"
        latest_first = sorted(self.fits, key=lambda fit: fit.run.order, reverse=True)
        return min((fit for fit in latest_first if fit.scope == scope), key=distance, default=None)
