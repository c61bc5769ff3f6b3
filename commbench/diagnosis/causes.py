"""What would shorten a job's step, ranked by the saving that the simulation predicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from commbench.core.caching import derived
from commbench.diagnosis.kind import Change, Finding, Kind, all_kinds
from commbench.jobs.record import Job
from commbench.jobs.simulation.savings import (
    knows_transfers,
    noise_s,
    savings_s,
    typical_steps,
    valid_model,
)
from commbench.text.numbers import format_bytes, format_seconds
from commbench.text.wording import capitalized

_HOST_LIMIT = "The hosts' own work then limits the saving."


@dataclass(frozen=True)
class RankedCause:
    kind: Kind
    change: Change
    # Per step. None if it cannot be predicted.
    saving_s: float | None
    # In its place, where a transfer's time includes the wait for other ranks.
    most_saving_s: float | None = None

    @property
    def size_s(self) -> float:
        return self.saving_s or self.most_saving_s or 0.0

    @property
    def remedy(self) -> str:
        """With what it costs, and without the line to paste."""
        change, costs = self.change, []
        if change.memory_bytes:
            costs.append(f"needs {format_bytes(change.memory_bytes)} more memory per rank")
        if change.changes_numerics:
            costs.append("changes the numbers slightly")
        cost = f" That {' and '.join(costs)}." if costs else ""
        return f"{change.remedy or self.kind.remedy}{cost}"

    @property
    def remedy_with_code(self) -> str:
        return f"{self.remedy} Code: {self.change.code}" if self.change.code else self.remedy

    def finding(self, job: Job) -> Finding:
        ranks, message = self.change.ranks, self.change.evidence
        hosts = [info.host for info in job.ranks if info.host and info.rank in ranks]
        if self.size_s:
            amount = f"{'' if self.saving_s else 'at most '}{format_seconds(self.size_s)}"
            message += f" The predicted saving is {amount} per step."
        found = self.kind.finding(
            f"{capitalized(job.name) if not job.log else job.name}: {message}",
            job,
            hosts=hosts if ranks else None,
            ranks=ranks,
            remedy=self.remedy_with_code,
            # A single step may be a transient disturbance.
            fault=self.kind.fault and job.steps > 1,
        )
        return replace(found, saving_s=self.saving_s)


@derived
def causes_of(job: Job) -> Sequence[RankedCause]:
    """The largest saving first. Nothing below the job's noise is listed."""
    rules = ((kind, rule) for kind in all_kinds().values() for rule in kind.job_rules)
    changes = {change: kind for kind, rule in rules for change in rule(job)}
    causes = {
        change: RankedCause(kind, change, change.saving_s) for change, kind in changes.items()
    }
    if model := valid_model(job):
        edits = {change: change.edit for change in changes if change.edit}
        by_step_s = savings_s(model, list(edits.values()))
        for (change, edit), saved_s in zip(edits.items(), by_step_s, strict=True):
            steps = change.steps or typical_steps(job)
            most_s = model.unchanged_s[steps].mean() - model.host_limit_s(edit, steps)
            mean_s = max(round(float(min(saved_s[steps].mean(), most_s)), 9), 0.0)
            is_bound = (edit.transfers or edit.dropped) and not knows_transfers(job)
            figures = (None, mean_s) if is_bound else (mean_s, None)
            shown = change
            if saved_s[steps].mean() - mean_s > noise_s(job):
                shown = replace(change, evidence=f"{change.evidence} {_HOST_LIMIT}")
            causes[change] = RankedCause(changes[change], shown, *figures)
    listed = (
        one
        for one in causes.values()
        if one.change.is_always_listed
        or one.size_s >= noise_s(job)
        or (one.saving_s is None and one.most_saving_s is None and not one.change.edit)
    )
    return sorted(listed, key=lambda one: -one.size_s)
