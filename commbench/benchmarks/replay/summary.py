"""Each collective's time in the job beside its time alone, and what explains the difference."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

from commbench.analysis.row import case_key, seconds
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.benchmarks.replay.spec import InJob, ReplayCase
from commbench.core.device import DEVICES
from commbench.core.grouping import group_by
from commbench.core.metric import Metric, recorded
from commbench.core.units import NATIVE
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_bytes, format_seconds
from commbench.text.table import Column
from commbench.text.wording import counted, listed

NETWORK, LATE_RANK, CONTENTION, UNKNOWN = "network", "late rank", "contention", "unknown"
# A call that takes up to this many times as long as alone is explained by the network.
SAME_RATIO = 1.3
_CONCLUSIONS = {
    NETWORK: "They run about as fast in the job as alone, so the network sets their time.",
    LATE_RANK: "Most of the difference is waiting for a late rank, not the network.",
    CONTENTION: "The transfers themselves are slower in the job, where they contend with compute "
    "or other traffic.",
    UNKNOWN: "The traces cannot tell whether the difference is waiting or contention.",
}


class ReplaySummary(CollectiveSummary):
    case: ReplayCase

    #: The operation.
    collective = case_key().of("case.operation")
    #: What was taken from the job, as an object and as separate keys.
    in_job = Metric(timed=False)(lambda row: vars(row.case.in_job))
    job_run_id = recorded("case.in_job.run_id")
    calls_per_step = recorded("case.in_job.calls_per_step")
    job_time_s = seconds("in job", timed=False).of("case.in_job.time_s")
    job_wait_s = seconds("waiting", timed=False).of("case.in_job.wait_s")
    job_transfer_s = seconds("transfer", timed=False).of("case.in_job.transfer_s")

    @cached_property
    def _job(self) -> InJob:
        assert self.case.in_job
        return self.case.in_job

    #: How this run's setup differs from the job's.
    @Metric(timed=False)
    def differences(self) -> tuple[str, ...] | None:
        """Between the job and the ranks at hand."""
        job, run = self._job, self.run
        device = run.ranks[0].device_model if job.device_model not in DEVICES else self.world.device
        sides = {
            "{}": (job.device_model, device),
            "backend {}": (job.backend, self.world.backend),
            "{} ranks": (job.world_size, self.world.world_size),
            "{} hosts": (job.hosts or len(run.hosts), len(run.hosts)),
            "link {}": (job.link, self.case.link),
        }
        differing = ((text, *pair) for text, pair in sides.items() if pair[0] != pair[1])
        return tuple(f"{text.format(then)} (here {now})" for text, then, now in differing) or None

    #: The [verdict](your-job.md#replay).
    @Metric()
    def limited_by(self) -> str | None:
        job = self._job
        if self.differences:
            return None
        if job.time_s <= SAME_RATIO * self.time_s:
            return NETWORK
        if job.wait_s is None:
            return UNKNOWN
        slower_s = (job.transfer_s or job.time_s - job.wait_s) - self.time_s
        if job.wait_s > max(slower_s, (SAME_RATIO - 1) * self.time_s):
            return LATE_RANK
        return CONTENTION if slower_s > (SAME_RATIO - 1) * self.time_s else NETWORK

    def naming_columns(self, width: int = 14) -> Columns:
        return (
            Column("collective", width, lambda row: row.marked(row.collective), left=True),
            Column("size", 9, lambda row: row.case.requested_bytes, format_bytes),
        )

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        in_job = cls.job_time_s, cls.job_wait_s, cls.job_transfer_s
        cause: Column[ReplaySummary] = Column(
            " limited by", 0, lambda row: row.limited_by, " {}".format, True
        )
        more = [cls.expect_share] if self.expect_bit_s else [cls.time_interval]
        return [
            (*in_job, cls.time_s.titled("alone"), *more, *([] if self.differences else [cause]))
        ]

    @property
    def section(self) -> ReplayCase:
        return self.case.of_any_collective()

    def heading(self) -> list[str]:
        return [f"Time per call in job {self.job_run_id}, and alone on the {self.case.link_name}"]

    def row_notes(self) -> Iterator[str]:
        if self.case.group_size:
            yield f"in groups of {self.case.group_size}, {self.case.group_stride} apart"
        yield from super().row_notes()

    def footnotes(self) -> Iterator[str]:
        yield (
            "Reductions are replayed as sums, rooted collectives from rank 0, an all-to-all with "
            "equal parts, and sends as a ring."
        )

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        by_link = group_by((rows[0] for rows in sweeps), lambda row: row.case.link)
        return [Verdict(" ".join(_sentences(rows))) for rows in by_link.values()]


def _sentences(rows: Sequence[ReplaySummary]) -> Iterator[str]:
    first = rows[0]
    if first.differences:
        yield (
            f"These ranks are not the job's, which had {listed(first.differences)}. The times "
            "alone describe this setup, and do not explain the job's."
        )
    alone_s = sum(row.calls_per_step * row.time_s for row in rows)
    in_job_s = sum(row.calls_per_step * row.job_time_s for row in rows)
    where = "" if first.case.link == NATIVE else f" on the {first.case.link_name}"
    yield (
        f"Per step, the calls of {counted(len(rows), 'collective')} add up to "
        f"{format_seconds(in_job_s)} in the job, and to {format_seconds(alone_s)} alone{where}."
    )
    if not first.differences:
        costs_s: Counter[str] = Counter()
        for row in rows:
            costs_s[row.limited_by] += row.calls_per_step * row.job_time_s
        yield _CONCLUSIONS[costs_s.most_common(1)[0][0]]


SUMMARY = ReplaySummary
