"""Each of a job's collectives: its transfer, apart from the wait for its last rank."""

from collections.abc import Iterator, Sequence

from commbench.analysis.row import case_key, seconds
from commbench.core.caching import derived
from commbench.core.collectives import COLLECTIVES
from commbench.core.metric import Metric
from commbench.jobs.call_totals import call_totals_by_purpose
from commbench.jobs.matching import ROOTED
from commbench.jobs.record import Job
from commbench.jobs.rows import JobRow
from commbench.jobs.totals import CallTotal
from commbench.render.table_row import Columns
from commbench.text.numbers import bandwidth, format_bytes
from commbench.text.table import Column
from commbench.text.wording import few, joined, printable, rank_list

MAX_LISTED, NOTABLE_IMBALANCE = 10, 1.05


class CollectiveRow(JobRow):
    scope = "collective"

    def __init__(self, job: Job, total: CallTotal, place: int) -> None:
        self.run, self.total, self.kind, self._place = job, total, total.kind, place

    #: One kind of call.
    collective = case_key().of("kind.operation")
    operation = Metric().of("collective")
    variant = Metric().of("kind.name")
    dtype = Metric("type", 8).of("kind.dtype")
    size_bytes = Metric("size", 9, format_bytes).of("kind.size_bytes")
    requested_bytes = Metric().of("size_bytes")
    #: Its kind of parallelism, as in the rows with the scope `role`.
    role = case_key().of("total.purpose.role")
    on_host = case_key().of("total.purpose.on_host")
    #: `forward`, `backward`, `optimizer` or null.
    phase = Metric().of("total.purpose.phase")
    #: The script's file and line, from `profile`.
    call_site = Metric().of("total.purpose.call_site")
    #: The FSDP modules that make the call.
    modules = Metric()(lambda row: row.total.modules or None)
    #: Its kernel, unless that is NCCL's.
    kernel = Metric().of("total.purpose.kernel")
    #: For an all-to-all, the busiest rank's data divided by the ranks' mean, and that rank.
    imbalance = Metric().of("total.imbalance.ratio")
    busiest_rank = Metric().of("total.imbalance.rank")
    #: Its process group. The ranks are null if they are all of the job's.
    group_size = Metric("ranks").of("kind.group_size")
    participants = Metric().of("group_size")
    group_ranks = Metric().of("kind.members")
    members = case_key().of("group_ranks")
    #: The number of traced steps, and of calls per rank in them.
    steps = Metric().of("run.steps")
    calls = Metric("calls").of("total.calls")
    #: Means per call.
    time_s = seconds("time").of("total.time_s")
    wait_s = seconds("waiting").of("total.wait_s")
    transfer_s = seconds("transfer").of("total.transfer_s")
    #: The fraction of the transfer during which compute ran.
    timeline_overlap = Metric().of("total.concurrent_share")

    #: The bandwidth of the transfer.
    @Metric("algbw", 7, bandwidth)
    def algbw_gb_s(self) -> float | None:
        is_known = self.size_bytes and self.transfer_s and self.collective in COLLECTIVES
        return self.size_bytes / self.transfer_s / 1e9 if is_known else None

    @Metric("busbw GB/s", show=bandwidth)
    def busbw_gb_s(self) -> float | None:
        ranks = self.group_size or self.run.world.world_size
        algbw: float | None = self.algbw_gb_s
        return algbw and algbw * COLLECTIVES[self.collective].bus_factor(ranks)

    @Metric("expected", 8, "{:.1%}".format)
    def expect_share(self) -> float | None:
        is_known = self.expect_bit_s and self.busbw_gb_s
        return 8e9 * self.busbw_gb_s / self.expect_bit_s if is_known else None

    @property
    def is_listed(self) -> bool:
        return self._place < MAX_LISTED

    def naming_columns(self) -> Columns:
        name: Column[CollectiveRow] = Column(
            "collective", 14, lambda row: row.collective, left=True
        )
        return name, CollectiveRow.size_bytes

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        rate = cls.expect_share if self.expect_bit_s else cls.busbw_gb_s
        return [
            (cls.dtype, cls.group_size, cls.calls, cls.time_s, cls.wait_s, cls.transfer_s, rate)
        ]

    def heading(self) -> list[str]:
        return ["Time per call of each collective, the most costly first"]

    def row_notes(self) -> Iterator[str]:
        imbalance = self.total.imbalance
        details = joined(
            self.role and self.role.upper(),
            self.phase,
            self.on_host and "Gloo on host",
            self.kernel,
            self.group_ranks and rank_list(self.group_ranks),
            self.modules and few(self.modules, 2),
            self.call_site,
            imbalance
            and imbalance.ratio > NOTABLE_IMBALANCE
            and f"uneven: the busiest rank has {imbalance.ratio:.2f} times the mean",
        )
        if details:
            yield printable(details)

    def warnings(self) -> Iterator[str]:
        if not self.is_listed:
            yield f"The table has the {MAX_LISTED} most costly collectives; --format json has all."

    def footnotes(self) -> Iterator[str]:
        yield (
            "transfer = the shortest of the ranks' calls, or its share of that time if several ran "
            "at once in one group; waiting = the rest of a call."
        )
        if self.collective in ROOTED:
            yield "The ranks of a call with a root need not end together, so it has no transfer."


@derived
def collective_rows(job: Job) -> Sequence[CollectiveRow]:
    totals = call_totals_by_purpose(job)
    return [CollectiveRow(job, total, place) for place, total in enumerate(totals)]
