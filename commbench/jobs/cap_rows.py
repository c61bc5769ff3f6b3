"""A DDP job's predicted step with each bucket cap. These rows are plotted, and in no table."""

from collections.abc import Mapping, Sequence
from typing import Any

from commbench.analysis.row import case_key
from commbench.core.case import chunk_settings
from commbench.core.metric import Metric
from commbench.core.results import PREDICTED
from commbench.jobs.buckets import predicted_caps
from commbench.jobs.record import Job
from commbench.jobs.rows import JobRow
from commbench.jobs.totals import PredictedCap
from commbench.tuning.caps import bucket_cap_mb, cap_name


class CapRow(JobRow):
    scope = "bucket"
    is_listed = False

    def __init__(self, job: Job, predicted: PredictedCap) -> None:
        self.run, self.predicted, self.cap = job, predicted, predicted.cap

    @property
    def settings(self) -> Mapping[str, Any]:
        return {**super().settings, **chunk_settings(self.cap)}

    source = Metric()(lambda row: PREDICTED)
    variant = Metric()(lambda row: cap_name(row.cap))
    recommended = Metric()(lambda row: False)
    #: A simulated cap.
    bucket_cap_mb = case_key()(lambda row: bucket_cap_mb(row.cap, row.size_bytes))
    #: Whether it gives the job's own buckets.
    in_use = Metric().of("predicted.in_use")
    #: Its buckets, and their total size.
    bucket_bytes = Metric().of("predicted.bucket_bytes")
    buckets = Metric()(lambda row: len(row.bucket_bytes))
    size_bytes = Metric()(lambda row: sum(row.bucket_bytes))
    #: The simulated step.
    predicted_s = Metric().of("predicted.step_s")
    predicted_overlap = Metric().of("predicted.overlap")


def cap_rows(job: Job) -> Sequence[CapRow]:
    return [CapRow(job, one) for one in predicted_caps(job)]
