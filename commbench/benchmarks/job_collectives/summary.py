"""Each of a job's collectives: its transfer, apart from the wait for its last rank."""

from collections.abc import Iterator, Sequence
from typing import Self

from commbench.analysis.summary import Columns, Summary, case_key, seconds
from commbench.analysis.verdict import Verdict
from commbench.benchmarks.collectives.summary import bandwidth
from commbench.benchmarks.collectives.table import COLLECTIVES
from commbench.benchmarks.job_collectives.spec import ROOTED, JobCollectiveCase, JobCollectiveFacts
from commbench.core.metric import Metric, recorded
from commbench.text.numbers import format_bytes
from commbench.text.table import Column
from commbench.text.wording import rank_list

MAX_LISTED = 16


class JobCollectiveSummary(Summary):
    case: JobCollectiveCase
    facts: JobCollectiveFacts
    is_benchmark = False

    collective = case_key().of("case.operation")
    group_size = Metric("ranks", timed=False).of("case.participants")
    group_ranks = recorded("case.members")
    group_hosts = Metric(timed=False)(lambda row: None)
    steps = recorded("facts.traced_steps")
    calls = Metric("calls", timed=False).of("facts.calls")
    wait_s = seconds("waiting").of("facts.mean_wait_s")
    transfer_s = seconds("transfer").of("facts.mean_transfer_s")
    timeline_overlap = Metric().of("facts.concurrent_share")
    size_bytes = Metric("size", 9, format_bytes, timed=False)(lambda row: row.case.requested_bytes)

    @Metric("algbw", 7, bandwidth)
    def algbw_gb_s(self) -> float | None:
        return self.size_bytes / self.transfer_s / 1e9 if self.message else None

    @Metric("busbw GB/s", show=bandwidth)
    def busbw_gb_s(self) -> float | None:
        return self.message and self.algbw_gb_s * self.case.bus_factor(self.world.world_size)

    @property
    def message(self) -> tuple[int, float] | None:
        is_known = self.size_bytes and self.transfer_s and self.collective in COLLECTIVES
        return (self.size_bytes, self.transfer_s) if is_known else None

    @property
    def is_listed(self) -> bool:
        """A run has its steps first, and then its collectives, the most costly first."""
        return self.result.group <= MAX_LISTED

    def naming_columns(self, width: int = 14) -> Columns:
        return Column("collective", width, lambda row: row.collective, left=True), type(
            self
        ).size_bytes

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        dtype: Column[Summary] = Column("type", 8, lambda row: row.case.dtype)
        rate = cls.expect_share if self.expect_bit_s else cls.busbw_gb_s
        return [(dtype, cls.group_size, cls.calls, cls.time_s, cls.wait_s, cls.transfer_s, rate)]

    def heading(self) -> list[str]:
        return ["Time per call of each collective, the most costly first"]

    def row_notes(self) -> Iterator[str]:
        if self.case.members:
            yield rank_list(self.case.members)

    def warnings(self) -> Iterator[str]:
        if not self.is_listed:
            yield f"The table has the {MAX_LISTED} most costly collectives; --format json has all."

    def footnotes(self) -> Iterator[str]:
        yield (
            "transfer = the shortest of the ranks' calls, or its share of that time if several ran "
            "at once in one group; waiting = the rest of a call."
        )
        if self.collective in (*ROOTED, "sendrecv"):
            yield "The ranks of a broadcast or a send need not end together, so it has no transfer."

    @classmethod
    def conclusions(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        return []


SUMMARY = JobCollectiveSummary
