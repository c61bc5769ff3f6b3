"""A DDP step's buckets, tables and conclusion."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from commbench.analysis.overlap import timeline_overlap
from commbench.analysis.row import case_key
from commbench.benchmarks.ddp.spec import DdpCase, DdpFacts, awaits_each_bucket
from commbench.benchmarks.steps.summary import StepSummary
from commbench.core.case import Case
from commbench.core.metric import Metric, recorded
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_seconds
from commbench.text.wording import joined
from commbench.tuning.verdict import constructor_call

_SWITCH_ARGUMENTS = {
    "find_unused": "find_unused_parameters",
    "bucket_view": "gradient_as_bucket_view",
    "static_graph": "static_graph",
}


class DdpSummary(StepSummary):
    case: DdpCase
    facts: DdpFacts
    baseline_name = "the default"

    #: DDP's argument: null for its default, and a list for `bucket_cap_mb_list`.
    bucket_cap_mb = case_key().of("case.bucket_cap_mb")
    #: The buckets that DDP used. In a predicted row, they are simulated.
    buckets = Metric("buckets", timed=False)(lambda row: len(row.facts.transfer_bytes) or None)
    bucket_bytes = recorded("facts.bucket_bytes")
    #: What a step passes to all-reduce, after compression.
    wire_bytes = recorded("facts.wire_bytes")
    #: The initial broadcast of the parameters.
    broadcast_s = Metric()(lambda row: row.median_of("broadcast_s"))

    #: The overlap that a profiler would report.
    @Metric("timeline", 8, "{:.0%}".format)
    def timeline_overlap(self) -> float | None:
        # If the backward pass waits for each bucket, its spans only look like overlap.
        if self.overlap is None or awaits_each_bucket(self.case.compress):
            return None
        return timeline_overlap(self.result.timelines)

    @property
    def message(self) -> tuple[int, float] | None:
        return (self.wire_bytes or self.case.size_bytes, self.comm_s) if self.comm_s else None

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        step = cls.time_s.titled("step"), cls.exposed_s, cls.exposed_share
        parts = cls.compute_s, cls.comm_s, cls.timeline_overlap
        phases = cls.forward_s, cls.backward_s, cls.optimizer_s
        # To fit 80 characters, the expected rate replaces the number of buckets.
        first = cls.expect_share if self.expect_bit_s else cls.buckets
        return (
            (first, *step, cls.marked_overlap, cls.overlap_interval, cls.ranking_column),
            (cls.time_interval.titled("step 95% CI"), cls.samples_per_s, *parts, cls.samples),
            (*phases, cls.sent_bytes, cls.peak_memory_bytes),
        )

    @cached_property
    def _sweeps_settings(self) -> bool:
        return len({frozenset(one.case.sweep_key().labels.items()) for one in self.run.results}) > 1

    @property
    def section(self) -> Case:
        """The combinations of listed settings share their link's table."""
        case = self.case.sweep_key()
        defaults = {name: getattr(DdpCase, name) for name in case.labels}
        return replace(case, **defaults) if self._sweeps_settings else case

    @property
    def swept_settings(self) -> str | None:
        labels = joined(*self.case.sweep_key().labels.values()) or "the default settings"
        return labels if self._sweeps_settings else None

    def row_notes(self) -> Iterator[str]:
        yield from super().row_notes()
        if self.case.uneven_bytes:
            yield self.case.variant_name

    @property
    def sweep_note(self) -> str | None:
        time_s = self.broadcast_s
        return None if time_s is None else f"Initial parameter broadcast: {format_seconds(time_s)}"

    def footnotes(self) -> Iterator[str]:
        case = self.case
        yield from super().footnotes()
        if self.timeline_overlap is not None:
            yield (
                "timeline = the fraction of transfer time during which compute also ran, as "
                "profilers report it. Only overlap says how much time was saved."
            )
        if self.overlap is not None and case.compressed:
            yield "comm is only the compressed transfers; the time to compress counts as exposed."
        if case.bucket_view or case.find_unused:
            yield "With bucket views or find_unused_parameters, gradients are zeroed in place."
        if case.static_graph and case.accumulate > 1:
            yield "With static_graph, DDP fails if its first pass is under no_sync: sync that one."

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if awaits_each_bucket(self.case.compress):
            cause = "synchronizes the GPU at each bucket"
            if self.world.backend == "gloo":
                cause = "deadlocks unless it waits for each bucket"
            yield f"PowerSGD's hook {cause}, so here no transfer overlaps with compute."

    @classmethod
    def name_of(cls, case: Case) -> str:
        if case.is_baseline:
            return cls.baseline_name
        if case.nominal_chunk_bytes >= case.size_bytes and not case.uneven_bytes:
            return "a single bucket"
        if case.uneven_bytes:
            return case.variant_name
        return f"bucket size {case.variant}" if case.chunk_bytes else "one bucket per tensor"

    @classmethod
    def verdict(cls, rows: Sequence[Self]) -> Verdict:
        verdict, choice = super().verdict(rows), rows[0].choice
        if choice and choice.beats_baseline:
            return replace(verdict, code=ddp_call(choice.best.case))
        return verdict

    @property
    def highlight(self) -> tuple[str, str] | None:
        if self.case.is_baseline:
            return "PyTorch's default", "o"
        if self.case.uneven_bytes:
            return "uneven caps, at their largest", "D"
        return ("single bucket", "s") if self.buckets == 1 else None


def ddp_call(case: Case) -> str:
    assert isinstance(case, DdpCase)
    switches = (f"{name}=True" for key, name in _SWITCH_ARGUMENTS.items() if getattr(case, key))
    return constructor_call(case, *switches)


SUMMARY = DdpSummary
