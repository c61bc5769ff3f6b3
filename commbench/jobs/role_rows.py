"""A job's communication by kind of parallelism."""

from collections.abc import Iterator, Sequence

from commbench.analysis.row import case_key, seconds
from commbench.core.caching import derived
from commbench.core.metric import Metric
from commbench.jobs.record import Job
from commbench.jobs.role_totals import RoleTotal, role_totals
from commbench.jobs.rows import JobRow
from commbench.render.table_row import Columns
from commbench.text.numbers import bandwidth, format_bytes
from commbench.text.table import Column


def role_name(role: str | None, on_host: bool = False) -> str:
    return "Gloo on host" if on_host else role.upper() if role else "other"


class RoleRow(JobRow):
    scope = "role"

    def __init__(self, job: Job, total: RoleTotal) -> None:
        self.run, self.total = job, total

    variant = Metric()(lambda row: role_name(row.role, row.on_host))
    size_bytes = Metric()(lambda row: 0)
    time_s = Metric().of("comm_s")

    #: `dp`, `fsdp`, `tp`, `pp`, `ep` or `cp`. It is null where the evidence does not say.
    role = case_key().of("total.role")
    #: Whether these are Gloo's calls in a GPU job. They are not part of a rank's `comm_s`.
    on_host = case_key().of("total.on_host")
    #: The calls per rank and step, and the sum of their sizes.
    calls_per_step = Metric("calls", 6, lambda count: f"{round(count, 1):g}").of("total.calls")
    bytes_per_step = Metric("size", 9, format_bytes).of("total.size_bytes")
    #: Means per step over all ranks. Roles can overlap each other, so they need not add up.
    comm_s = seconds("comm")(lambda row: float(row.total.comm_s.mean()))
    exposed_s = seconds("exposed")(lambda row: float(row.total.exposed_s.mean()))
    wait_s = seconds("waiting")(lambda row: row.mean_wait_s)
    transfer_s = seconds("transfer")(
        lambda row: None if row.wait_s is None else row.comm_s - row.wait_s
    )
    #: The bus bandwidth of all its transfers together.
    busbw_gb_s = Metric("busbw GB/s", show=bandwidth).of("total.busbw_gb_s")

    @property
    def mean_wait_s(self) -> float | None:
        return None if self.total.wait_s is None else float(self.total.wait_s.mean())

    def naming_columns(self) -> Columns:
        return [Column("parallelism", 12, lambda row: row.variant, left=True)]

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        times = cls.comm_s, cls.transfer_s, cls.wait_s, cls.exposed_s
        return [(cls.calls_per_step, cls.bytes_per_step, *times, cls.busbw_gb_s)]

    def heading(self) -> list[str]:
        return [f"Communication per step{self.on_link}, the mean over ranks"]

    def footnotes(self) -> Iterator[str]:
        if self.on_host:
            yield "Gloo's calls block the host. They are exposed where the GPU runs no compute."
        elif not self.role:
            yield "other = calls whose kind of parallelism the trace does not show."


@derived
def role_rows(job: Job) -> Sequence[RoleRow]:
    return [RoleRow(job, total) for total in role_totals(job)]
