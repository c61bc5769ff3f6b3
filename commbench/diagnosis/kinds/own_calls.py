"""Collectives that the script calls itself: many small ones, or large ones that it waits for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from commbench.core.grouping import group_by
from commbench.core.units import KIB
from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.record import SENDRECV, Call, Job
from commbench.jobs.roles import call_roles
from commbench.jobs.selection import Selection, select
from commbench.jobs.simulation.model import Edit, step_model
from commbench.jobs.stalls import backward_compute_s
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted, few, printable

SMALL_COLLECTIVES = Kind(
    "small-collectives",
    "Many small collectives",
    86,
    "Stack the tensors of calls that do not depend on each other, and send them in one call.",
    fault=False,
)
BLOCKING_COLLECTIVES = Kind(
    "blocking-collectives",
    "Blocking collectives",
    87,
    "Start each with async_op=True as soon as its data is ready, and wait only where its result is "
    "needed. For gradients, DistributedDataParallel does that.",
    fault=False,
)
# Latency determines the time of a call up to this size.
SMALL_BYTES = 64 * KIB
LEAST_SMALL_CALLS = 4


def _is_own(job: Job, call: Call) -> bool:
    """The calls of tensor, expert and context parallelism are needed where they are."""
    is_plain = call.library is None and call.operation not in (SENDRECV, "alltoall")
    return is_plain and call_roles(job)[call] in (None, "dp", "fsdp")


def _is_small(job: Job, call: Call) -> bool:
    size_bytes = call.size_bytes(call.group.size or job.world.world_size)
    return call.operation == "barrier" or (size_bytes is not None and size_bytes <= SMALL_BYTES)


def _sites(found: Selection) -> str:
    counts = Counter(call.call_site for call in found.calls if call.call_site)
    return f", at {printable(few(site for site, _ in counts.most_common()))}" if counts else ""


def _all_but_last(job: Job, calls: Sequence[Call]) -> list[Call]:
    """Of each rank's calls in one pass and process group."""
    wanted = set(calls)
    return [
        call
        for record in job.records.values()
        for own in group_by(
            (one for one in record.calls if one in wanted),
            lambda one: (one.step, one.phase, one.passes_before, id(one.group)),
        ).values()
        for call in own[:-1]
    ]


@SMALL_COLLECTIVES.in_jobs
def _many_small(job: Job) -> Changes:
    found = select(job, lambda call: _is_own(job, call) and _is_small(job, call))
    if found.count >= LEAST_SMALL_CALLS:
        evidence = (
            f"The job makes {found.count:.0f} small calls per step, of "
            f"{format_bytes(found.size_bytes)} in all{_sites(found)}."
        )
        yield Change(evidence, Edit(dropped=_all_but_last(job, found.calls)))


@BLOCKING_COLLECTIVES.in_jobs
def _blocking(job: Job) -> Changes:
    if not (
        (model := step_model(job)) and (backward_s := float(np.median(backward_compute_s(job))))
    ):
        return

    def is_blocking(call: Call) -> bool:
        is_large = call.elements and not _is_small(job, call)
        return bool(is_large and not call.phase and call in model.blocking and _is_own(job, call))

    if found := select(job, is_blocking):
        times_s = list(map(model.transfer_s, found.calls))
        per_step_s = max(sum(times_s) / len(times_s) * found.count, 1e-9)
        # They can hide behind the backward pass. Of several, the last cannot.
        left = max(1 - backward_s / per_step_s, 1 / found.count if found.count > 1 else 0)
        evidence = (
            f"The job waits for {counted(max(round(found.count), 1), 'call')} per step, of "
            f"{format_bytes(found.size_bytes)} in all{_sites(found)}. No compute runs meanwhile."
        )
        # That is how all_gather_object and its kin send their pickles.
        is_pickled = all(call.dtype == "uint8" for call in found.calls)
        remedy = (
            "Exchange Python objects less often, or send only what is needed."
            if is_pickled
            else None
        )
        edit = Edit(transfers=dict.fromkeys(found.calls, left), dropped=_small_beside(job, found))
        yield Change(evidence, edit, remedy=remedy)


def _small_beside(job: Job, large: Selection) -> Sequence[Call]:
    """Changing a line changes its small calls too, and the large ones then hide their latency."""
    sites = {call.call_site for call in large.calls if call.call_site}
    return select(
        job, lambda call: call.call_site in sites and not call.phase and _is_small(job, call)
    ).calls
