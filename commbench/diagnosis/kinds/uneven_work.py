"""Work that differs between a job's ranks or steps, with no single rank at fault."""

import numpy as np

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.call_totals import call_totals_by_purpose
from commbench.jobs.record import COMPUTE, GARBAGE, LOADER, Job
from commbench.jobs.roles import call_roles
from commbench.jobs.selection import select
from commbench.jobs.simulation.model import Edit, step_model
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.simulation.savings import noise_s, stages, usual_s
from commbench.jobs.stalls import backward_compute_s, is_work_varying, stalls_of
from commbench.jobs.step_times import step_numbers, step_times
from commbench.jobs.straggler import straggler_of
from commbench.jobs.totals import Imbalance
from commbench.text.numbers import format_seconds, percent
from commbench.text.wording import capitalized, few, rank_list

UNEVEN_WORK = Kind(
    "uneven-work",
    "Ranks that are late in turn",
    73,
    "Find what a rank does in some steps only, and do it on all ranks in the same step.",
    fault=False,
)
GARBAGE_COLLECTION = Kind(
    "garbage-collection",
    "Garbage collection",
    74,
    "Freeze the objects that exist after setup, and collect rarely, on all ranks in the same step.",
    fault=False,
)
PERIODIC_STALL = Kind(
    "periodic-stall",
    "Stalls",
    75,
    "If that is a checkpoint, save it asynchronously. If it is an evaluation, share it among all "
    "ranks.",
    fault=False,
)
EXPERT_IMBALANCE = Kind(
    "expert-imbalance",
    "Uneven experts",
    76,
    "Add a load-balancing loss or a capacity limit, or spread the busy experts over the ranks.",
    fault=False,
)
NOTABLE_IMBALANCE = 1.15
# CPU cores differ by themselves: ranks must differ by this fraction of their own time.
UNEVEN_ON_CPU = 0.4


def expert_load(job: Job) -> Imbalance | None:
    """Of the most costly all-to-all of experts, if that is uneven.

    One with no role counts if the rank that gets most data also computes most.
    """
    slowest = job.ranks[int(step_times(job)["compute_s"].sum(axis=1).argmax())].rank
    for total in call_totals_by_purpose(job):
        found, role = total.imbalance, total.purpose.role
        if found and (role == "ep" or (not role and job.has_all_ranks and found.rank == slowest)):
            return found if found.ratio > NOTABLE_IMBALANCE else None
    return None


@EXPERT_IMBALANCE.in_jobs
def _busy_experts(job: Job) -> Changes:
    if load := expert_load(job):
        evidence = (
            f"{percent(load.share)} of the tokens go to the experts of one rank, mostly rank "
            f"{load.rank}. That is {load.ratio:.1f} times the mean."
        )
        exchanges = select(
            job, lambda one: one.sent_splits and call_roles(job)[one] in ("ep", None)
        )
        transfers = dict.fromkeys(exchanges.calls, 1 / load.ratio)
        # One rank's trace shows the routing, but not what the others compute.
        edit = Edit(transfers=transfers, balanced=stages(job)) if job.has_all_ranks else None
        yield Change(evidence, edit, ranks=(load.rank,), changes_numerics=True)


@UNEVEN_WORK.in_jobs
def _late_in_turn(job: Job) -> Changes:
    model, stalls = step_model(job), stalls_of(job)
    if not model or len(job.ranks) < 2 or straggler_of(job) or expert_load(job):
        return
    steps = [
        n
        for n, number in enumerate(step_numbers(job))
        if not stalls or number not in stalls.numbers
    ]
    if len(steps) < 2:
        return
    own_s, least = model.own_s, UNEVEN_ON_CPU if job.world.on_cpu else 0.0
    total_s = sum(own_s.values(), np.zeros(1))[:, steps].mean()

    def gap_s(*kinds: str) -> float:
        """By how much the slowest rank of a step exceeds the usual one."""
        excess_s = sum(own_s[kind] - usual_s(job, model, kind) for kind in kinds)
        return float(np.max(excess_s, axis=0)[steps].mean())

    if is_work_varying(job):
        backward_s = backward_compute_s(job)
        evidence = (
            "The ranks get unequal work: the slowest of a step computes "
            f"{format_seconds(gap_s(COMPUTE))} longer than the others. The backward passes differ "
            f"up to {backward_s.max() / backward_s.min():.1f}-fold."
        )
        remedy = "Group or pack the samples by length, so that all ranks get equally many tokens."
        yield Change(
            evidence, Edit(balanced=stages(job)), steps=steps, remedy=remedy, changes_numerics=True
        )
    elif gap_s(COMPUTE, HOST, LOADER) > least * total_s:
        kind = max((COMPUTE, HOST, LOADER), key=gap_s)
        work_s = {one: np.minimum(own_s[one], usual_s(job, model, one)) for one in (HOST, LOADER)}
        where = {COMPUTE: "compute", HOST: "host code", LOADER: "the data loader"}[kind]
        evidence = (
            f"The ranks are late in turn: the last of a step spends {format_seconds(gap_s(kind))} "
            f"longer in {where} than the others."
        )
        remedy = None
        slowest = np.bincount(own_s[kind][:, steps].argmax(axis=0))
        if slowest.max() == len(steps) and gap_s(kind) >= noise_s(job):
            evidence = f"Rank {job.ranks[int(slowest.argmax())].rank} spends "
            evidence += f"{format_seconds(gap_s(kind))} per step longer in {where} than the others."
            remedy = "Check that all ranks get equal work, and that its device is as fast."
        elif gap_s(kind) < noise_s(job):
            evidence = (
                "The ranks compute equally much, but another is the slowest before each call."
            )
            remedy = "Balance each layer's work, such as the tokens that go to each rank's experts."
        yield Change(evidence, Edit(work_s, balanced=stages(job)), steps=steps, remedy=remedy)


@GARBAGE_COLLECTION.in_jobs
def _collections(job: Job) -> Changes:
    if (model := step_model(job)) and (own_s := model.own_s[GARBAGE]).max() > noise_s(job):
        ranks = tuple(
            info.rank
            for info, one in zip(job.ranks, own_s, strict=True)
            if one.max() > noise_s(job)
        )
        evidence = (
            f"Python's garbage collector stops {rank_list(ranks)} for up to "
            f"{format_seconds(own_s.max())} in a step, and the other ranks wait."
        )
        edit, code = Edit({GARBAGE: 0 * own_s}), "gc.collect(); gc.freeze(); gc.disable()"
        yield Change(evidence, edit, steps=range(job.steps), ranks=ranks, code=code)


@PERIODIC_STALL.in_jobs
def _stalls(job: Job) -> Changes:
    if not ((stalls := stalls_of(job)) and (model := step_model(job))):
        return
    added, steps = format_seconds(stalls.added_s), few(map(str, stalls.numbers), 4)
    evidence = f"Step {steps} took {added} longer than the others. "
    evidence += f"The saving assumes one such step in {stalls.period:.0f}."
    if len(stalls.numbers) > 1:
        evidence = f"One step in {stalls.period:.0f} takes {added} longer (steps {steps})."
    ranks: tuple[int, ...] = ()
    if traced := [n for n, number in enumerate(step_numbers(job)) if number in stalls.numbers]:
        excess_s = {
            kind: one[:, traced].mean(axis=1) - np.median(one, axis=1)
            for kind, one in model.own_s.items()
        }
        kind = max(excess_s, key=lambda one: excess_s[one].max())
        is_stalled = excess_s[kind] > stalls.added_s / 2
        ranks = tuple(info.rank for info, flag in zip(job.ranks, is_stalled, strict=True) if flag)
        where = "host code" if kind == HOST else kind
        evidence += f" {capitalized(rank_list(ranks))} spent that time in {where}." if ranks else ""
    yield Change(evidence, saving_s=stalls.added_s / stalls.period, ranks=ranks)
