"""The bubble of a pipeline, from the time that each rank worked and waited."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from commbench.analysis.statistics import Estimate, median
from commbench.benchmarks.strategies.summary import StrategySummary
from commbench.benchmarks.three_d.spec import PIPELINE_PHASES, ThreeDCase
from commbench.core.case import NO_COMM
from commbench.core.metric import Metric
from commbench.core.results import Floats
from commbench.render.table_row import Columns
from commbench.text.table import Column


def _bubble_interval(row: "ThreeDSummary") -> str | None:
    return None if row.bubble_lo is None else f"{row.bubble_lo:.2f}..{row.bubble_hi:.2f}"


class ThreeDSummary(StrategySummary):
    case: ThreeDCase

    def _busy_and_idle_s(self, prefix: str = "") -> tuple[Floats, Floats]:
        """The ranks' means per round. A rank that finishes early waits for the last one."""
        forward, backward, idle = (self.result.samples[prefix + name] for name in PIPELINE_PHASES)
        busy_s = (forward + backward).mean(axis=0)
        return busy_s, (forward + backward + idle).max(axis=0) - busy_s

    @cached_property
    def idle_ratio(self) -> Estimate | None:
        if not self.case.is_pipelined:
            return None
        busy_s, idle_s = self._busy_and_idle_s()
        return median(idle_s / busy_s)

    #: A pipeline's idle time divided by its busy time: measured, and in theory.
    bubble = Metric("bubble", 7, "{:.2f}".format).of("idle_ratio.value")
    bubble_lo = Metric().of("idle_ratio.lo")
    bubble_hi = Metric().of("idle_ratio.hi")
    bubble_theory = Metric("theory", 7, "{:.2f}".format, timed=False).of("case.ideal_bubble")

    #: The idle part of `compute_s`.
    @Metric()
    def bubble_s(self) -> float | None:
        """With communication off, so that no wait counts both here and in exposed_s."""
        return float(np.median(self._busy_and_idle_s(NO_COMM)[1])) if self.idle_ratio else None

    def absence_reasons(self) -> dict[str, str]:
        reason = (
            "a pipeline's stages send in turn, so no single rank's transfers can be timed alone"
        )
        keys = ("comm_s", "overlap") if self.case.is_pipelined else ()
        return super().absence_reasons() | dict.fromkeys(keys, reason)

    def breakdown_columns(self) -> Columns:
        if not self.case.is_pipelined:
            return super().breakdown_columns()
        cls, interval = type(self), Column("95% CI", 11, _bubble_interval)
        return cls.compute_s, cls.bubble, interval, cls.bubble_theory

    def exposure(self, whole: str) -> str:
        text = super().exposure(whole)
        if self.bubble is None:
            return text
        return f"{text}. The pipeline's bubble is {self.bubble:.0%} of its busy time"

    def footnotes(self) -> Iterator[str]:
        yield from super().footnotes()
        if self.bubble is not None:
            yield (
                "bubble = idle time / busy time; theory = (p-1)/(v m), for equal stages and "
                "instant transfers. compute includes the bubble, and exposed is what sending adds."
            )


SUMMARY = ThreeDSummary
