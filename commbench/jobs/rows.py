"""What all rows of a traced job have."""

from collections.abc import Mapping
from typing import Any, ClassVar

from commbench.analysis.row import case_key
from commbench.core.case import absent_settings
from commbench.core.metric import Metric
from commbench.core.units import NATIVE
from commbench.jobs.record import PROFILE, Job
from commbench.render.table_row import TableRow


class JobRow(TableRow):
    run: Job
    scope: ClassVar[str]

    @property
    def settings(self) -> Mapping[str, Any]:
        job = self.run
        where = vars(job.world) | {"link": job.link, "pin": job.pin, "threads": job.threads}
        return absent_settings() | where | {"benchmark": PROFILE, "scope": self.scope}

    #: For an inference server, `prefill`, `decode` or `mixed`. Each kind is a run of its own.
    step_kind = case_key().of("run.step_kind")

    run_outcome = Metric()(lambda row: "complete")
    status = Metric()(lambda row: "ok")
    statistic = case_key()(lambda row: "mean-of-trace")
    emulated = case_key()(lambda row: row.run.link != NATIVE)
    samples = Metric()(lambda row: 0)
    expect_bit_s = Metric()(lambda row: row.expected_rate(PROFILE, row.run.world.world_size))

    @property
    def on_link(self) -> str:
        return f" on the emulated {self.run.link} link" if self.emulated else ""
