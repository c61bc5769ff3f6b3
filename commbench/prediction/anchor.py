"""Corrects predictions by one measured run, which removes most of their systematic error."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from commbench.core.errors import UsageError
from commbench.core.units import GIB
from commbench.prediction.cluster import Cluster
from commbench.prediction.frameworks import Framework
from commbench.prediction.iteration import Iteration
from commbench.prediction.memory import TOO_LARGE
from commbench.prediction.ranges import Range, beyond_evidence_s
from commbench.text.numbers import format_seconds

# Nine in ten published runs were predicted within this from another run on the same GPUs.
ERROR = 0.12
# The error of the communication that the measured run did not have.
UNMEASURED_COMM_ERROR = 0.5
# Less communication than this share of a step says nothing about its speed.
TELLING_SHARE = 0.05
# A larger correction probably means that the run was described wrongly.
PLAUSIBLE_FACTORS = 0.7, 2.0
# No run is this much faster than predicted, or has this many times its GPU's memory offloaded.
LEAST_FACTOR, MOST_MEMORY = 0.5, 3
_CHECK = (
    "Check its --global-batch, which counts the sequences of all GPUs, its --microbatch-size, its "
    "layout and its --cluster."
)


@dataclass(frozen=True)
class Anchor:
    # The measured run, as it is predicted without correction.
    predicted: Iteration
    cluster: Cluster
    step_s: float
    # What its transfers added to the step, if a trace shows it.
    comm_s: float | None

    @property
    def framework(self) -> Framework:
        return self.predicted.training.framework

    @property
    def factor(self) -> float:
        return self.step_s / self.predicted.predicted_s

    def check(self) -> None:
        if self.predicted.memory_bytes > MOST_MEMORY * self.cluster.memory_gib * GIB:
            raise UsageError(
                f"--measured: {self._memory}. Give its --tp, --pp, --zero or --recompute."
            )
        if self.factor < LEAST_FACTOR:
            expected = format_seconds(self.predicted.predicted_s)
            raise UsageError(
                f"--measured: such a run takes about {expected} on {self.cluster.name}. {_CHECK}"
            )

    def doubts(self) -> Iterator[str]:
        if not PLAUSIBLE_FACTORS[0] <= self.factor <= PLAUSIBLE_FACTORS[1]:
            yield f"Your run took {self.factor:.2g} times as long as predicted. {_CHECK}"
        if self.predicted.memory_verdict == TOO_LARGE:
            yield f"Unless it offloads, {self._memory}. Check its layout."

    @property
    def _memory(self) -> str:
        return f"that run would need {self.predicted.memory_bytes / GIB:.0f} GiB per GPU"

    @property
    def factors(self) -> tuple[float, float]:
        """For compute, and for communication."""
        one = self.predicted
        if self.comm_s is None or not one.comm_s:
            return self.factor, self.factor
        compute = (self.step_s - self.comm_s) / (one.predicted_s - one.comm_s)
        if max(self.comm_s / self.step_s, one.comm_s / one.predicted_s) < TELLING_SHARE:
            return (self.step_s - one.comm_s) / (one.predicted_s - one.comm_s), 1.0
        return compute, self.comm_s / one.comm_s

    def corrected(self, one: Iteration) -> Iteration:
        """Communication beyond that of a traced run stays as predicted."""
        compute, comm = self.factors
        if self.comm_s is not None and (new_s := self._unmeasured_comm_s(one)):
            comm += (1 - comm) * new_s / one.comm_s
        parts = dict.fromkeys(("compute_s", "bubble_s"), compute) | dict.fromkeys(
            ("tensor_s", "context_s", "pipeline_s", "data_s", "straggler_s"), comm
        )
        changes: dict[str, Any] = {name: by * getattr(one, name) for name, by in parts.items()}
        return replace(one, **changes)

    def _unmeasured_comm_s(self, one: Iteration) -> float:
        """Of each kind, the part beyond its share of the measured run."""
        scale = one.compute_s / self.predicted.compute_s
        kinds = ("tensor_s", "pipeline_s", "data_s")
        return sum(max(getattr(one, k) - scale * getattr(self.predicted, k), 0.0) for k in kinds)

    def range_of(self, one: Iteration, cluster: Cluster) -> Range:
        """`one` has been corrected."""
        most_gpus = max(self.predicted.layout.gpus, self.framework.most_gpus)
        more_s = UNMEASURED_COMM_ERROR * self._unmeasured_comm_s(one)
        if not self.predicted.layout.has_tp_across(self.cluster):
            more_s += beyond_evidence_s(one, cluster, most_gpus)
        return Range(one.predicted_s / (1 + ERROR), one.predicted_s / (1 - ERROR) + more_s)
