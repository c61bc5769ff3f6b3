"""Corrects predictions by one measured run, which removes most of their systematic error."""

from dataclasses import dataclass, replace
from typing import Any

from commbench.prediction.cluster import Cluster
from commbench.prediction.frameworks import Framework
from commbench.prediction.iteration import Iteration
from commbench.prediction.ranges import Range, beyond_evidence_s

# Nine in ten published runs were predicted within this from another run on the same GPUs.
ERROR = 0.12
# The error of the communication that the measured run did not have.
UNMEASURED_COMM_ERROR = 0.5
# Less communication than this share of a step says nothing about its speed.
TELLING_SHARE = 0.05
# A larger correction probably means that the run was described wrongly.
PLAUSIBLE_FACTORS = 0.7, 2.0


@dataclass(frozen=True)
class Anchor:
    # The measured run, as it is predicted without correction.
    predicted: Iteration
    cluster: Cluster
    step_s: float
    # What communication added to the step, if a trace shows it.
    comm_s: float | None

    @property
    def framework(self) -> Framework:
        return self.predicted.training.framework

    @property
    def factor(self) -> float:
        return self.step_s / self.predicted.predicted_s

    @property
    def is_plausible(self) -> bool:
        return PLAUSIBLE_FACTORS[0] <= self.factor <= PLAUSIBLE_FACTORS[1]

    @property
    def factors(self) -> tuple[float, float]:
        """For compute, and for communication."""
        one = self.predicted
        if self.comm_s is None or one.comm_s < TELLING_SHARE * one.predicted_s / 5:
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
