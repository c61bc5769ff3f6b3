"""A job's causes as rows, and as the list that its answer begins with."""

from collections.abc import Iterator, Sequence

from commbench.core.caching import derived
from commbench.core.metric import Metric
from commbench.core.results import PREDICTED
from commbench.diagnosis.causes import RankedCause, causes_of
from commbench.diagnosis.kinds.network import NETWORK
from commbench.jobs.conclusions import may_lack_communication
from commbench.jobs.record import Job
from commbench.jobs.rows import JobRow
from commbench.jobs.simulation.model import step_model
from commbench.jobs.simulation.savings import knows_transfers, noise_s
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_seconds, percent


class CauseRow(JobRow):
    scope = "cause"
    is_listed = False

    def __init__(self, job: Job, found: RankedCause) -> None:
        self.run, self.found = job, found

    source = Metric()(lambda row: PREDICTED)
    variant = Metric().of("cause")

    #: What would shorten the step, and the ranks that it concerns. The largest saving is first.
    cause = Metric().of("found.kind.name")
    ranks = Metric()(lambda row: list(row.found.change.ranks))
    #: The predicted seconds per step. If only an upper bound is known, the second has that.
    saving_s = Metric().of("found.saving_s")
    most_saving_s = Metric().of("found.most_saving_s")
    #: What shows it, and what to do.
    evidence = Metric().of("found.change.evidence")
    remedy = Metric().of("found.remedy_with_code")
    #: What the remedy costs in memory per rank, and whether it changes the numbers.
    extra_memory_bytes = Metric().of("found.change.memory_bytes")
    changes_numerics = Metric().of("found.change.changes_numerics")


@derived
def cause_rows(job: Job) -> Sequence[CauseRow]:
    return [CauseRow(job, one) for one in causes_of(job)]


def saving_label(cause: RankedCause) -> str:
    if cause.saving_s is not None:
        return f"{'-' if cause.saving_s else ''}{format_seconds(cause.saving_s)}"
    return "?" if cause.most_saving_s is None else f"<{format_seconds(cause.most_saving_s)}"


def cause_verdicts(job: Job) -> Iterator[Verdict]:
    causes, model = causes_of(job), step_model(job)
    if causes:
        yield Verdict("What would shorten it (predicted; the savings overlap)")
    for one in causes:
        text = one.change.evidence if one.kind is NETWORK else f"{one.change.evidence} {one.remedy}"
        yield Verdict(text, one.change.code, label=saving_label(one))
    if not model:
        yield Verdict("This result has only sums. Import its traces again to get predictions.")
    elif not model.is_valid:
        miss = f"misses it by {percent(model.error)}" if model.error < 10 else "finds no order"
        yield Verdict(
            f"The simulation cannot reproduce the recorded step (it {miss}), so it predicts "
            "nothing. The traces may have lost events, or be of different runs."
        )
    elif not knows_transfers(job):
        yield Verdict(
            "< marks an upper bound, because these traces cannot tell a transfer from the wait "
            "for other ranks. Other savings assume that all ranks are alike."
        )
    elif job.steps == 1:
        yield Verdict("A single step does not show which delays recur. Trace more steps.")
    elif all(one.kind is NETWORK for one in causes) and not may_lack_communication(job):
        noise = format_seconds(noise_s(job))
        yield Verdict(f"The job looks healthy: no other known cause costs more than {noise}.")
