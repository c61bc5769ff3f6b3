"""A DDP step's buckets, tables and conclusion."""

from collections.abc import Iterator, Sequence

from commbench.analysis.choice import Choice
from commbench.analysis.overlap import timeline_overlap
from commbench.analysis.summary import Columns, case_key
from commbench.analysis.verdict import Verdict, versus_baseline
from commbench.benchmarks.ddp.spec import DdpCase, DdpFacts, awaits_each_bucket, megabytes
from commbench.benchmarks.steps.summary import StepSummary
from commbench.core.case import Case
from commbench.core.metric import Metric, Shown, recorded
from commbench.core.units import format_seconds


class DdpSummary(StepSummary):
    case: DdpCase
    facts: DdpFacts
    baseline_name = "the default"

    bucket_cap_mb = case_key().of("case.bucket_cap_mb")
    buckets = Metric("buckets", shown=Shown.MARKDOWN, timed=False)(
        lambda row: len(row.facts.transfer_bytes) or None
    )
    bucket_bytes = recorded("facts.bucket_bytes")
    wire_bytes = recorded("facts.wire_bytes")
    broadcast_s = Metric()(lambda row: row.median_of("broadcast_s"))

    @Metric("timeline", 8, "{:.0%}".format, Shown.MARKDOWN)
    def timeline_overlap(self) -> float | None:
        # If the backward pass waits for each bucket, its spans only look like overlap.
        if self.overlap is None or awaits_each_bucket(self.case.compress, self.backend):
            return None
        return timeline_overlap(self.result.timelines)

    @property
    def message(self) -> tuple[int, float] | None:
        return (self.wire_bytes or self.size_bytes, self.comm_s) if self.comm_s else None

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        step = cls.time_s.titled("step"), cls.time_interval, cls.samples_per_s
        overlap = cls.exposed_s, cls.marked_overlap, cls.overlap_interval, cls.timeline_overlap
        phases = cls.forward_s, cls.backward_s, cls.optimizer_s
        expected = [cls.expect_share] if self.expect_bit_s else []
        return (
            (cls.buckets, *step, cls.samples, cls.ranking),
            (cls.compute_s, cls.comm_s, *overlap),
            (*phases, cls.sent_bytes, cls.peak_memory_bytes, *expected),
        )

    def row_notes(self) -> Iterator[str]:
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
        if awaits_each_bucket(case.compress, self.backend):
            yield (
                "On Gloo, PowerSGD's hook deadlocks unless it waits for each bucket, so here it "
                "does, and no transfer overlaps with compute."
            )

    @classmethod
    def verdict(cls, choice: Choice) -> Verdict:
        pick = cap_argument(choice.best.case)
        if choice.best.case.chunk_bytes == 0:
            pick += " (one bucket per tensor)"
        return Verdict(f"{versus_baseline(choice, cls.baseline_name, pick, ' per step')}.")

    @property
    def highlight(self) -> tuple[str, str] | None:
        if self.case.is_baseline:
            return "PyTorch's default", "o"
        if self.case.uneven_bytes:
            return "uneven caps, at their largest", "D"
        return ("single bucket", "s") if self.buckets == 1 else None


def cap_argument(case: Case) -> str:
    assert isinstance(case, DdpCase)
    if isinstance(cap := case.bucket_cap_mb, tuple):
        return f"bucket_cap_mb_list=[{', '.join(map(megabytes, cap))}]"
    return f"bucket_cap_mb={megabytes(cap or 0)}"


SUMMARY = DdpSummary
