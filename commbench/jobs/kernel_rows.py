"""The kernels that count as communication, and the evidence for each."""

from collections.abc import Iterator, Sequence

from commbench.analysis.row import seconds
from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.core.metric import Metric
from commbench.jobs.record import Call, CommKernel, Job
from commbench.jobs.rows import JobRow
from commbench.jobs.traces.known_kernels import NCCL
from commbench.render.table_row import Columns
from commbench.text.table import Column
from commbench.text.wording import printable


class KernelRow(JobRow):
    scope = "kernel"

    def __init__(self, job: Job, found: CommKernel, calls: Sequence[Call], is_shown: bool) -> None:
        self.run, self.found, self._is_shown = job, found, is_shown
        self.times_s, self.count = [call.time_s for call in calls], len(job.records) * job.steps

    variant = Metric().of("kernel")

    #: A kernel that counts as communication, and why.
    kernel = Metric().of("found.name")
    evidence = Metric().of("found.evidence")
    #: Whether its name shows that it also computes, as a fused all-reduce and norm does.
    also_computes = Metric().of("found.also_computes")
    #: Means per rank and step.
    calls_per_step = Metric("calls", 6, "{:.0f}".format)(lambda row: len(row.times_s) / row.count)
    comm_s = seconds("time")(lambda row: sum(row.times_s) / row.count)

    @property
    def is_listed(self) -> bool:
        return self._is_shown

    def naming_columns(self) -> Columns:
        return [Column("kernel", 62, lambda row: printable(row.kernel)[-62:], left=True)]

    def tables(self) -> Sequence[Columns]:
        return [(KernelRow.calls_per_step, KernelRow.comm_s)]

    def heading(self) -> list[str]:
        return ["Kernels that count as communication, per step"]

    def row_notes(self) -> Iterator[str]:
        if not NCCL.matches(self.kernel):
            also = "; it also computes, and that time is included" if self.also_computes else ""
            yield f"because {printable(self.evidence)}{also}"


@derived
def kernel_rows(job: Job) -> Sequence[KernelRow]:
    """They get a table only if some are not NCCL's."""
    calls = (one for record in job.records.values() for one in record.calls if one.step < job.steps)
    by_name = group_by(calls, lambda call: call.kernel)
    used = [one for one in job.comm_kernels if one.name in by_name]
    is_shown = not all(NCCL.matches(one.name) for one in used)
    rows = (KernelRow(job, one, by_name[one.name], is_shown) for one in used)
    return sorted(rows, key=lambda row: -row.comm_s)
