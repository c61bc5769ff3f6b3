"""The settings that `tune -- COMMAND` times, for a job with DDP and for one with FSDP2."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from commbench.core.case import Chunk
from commbench.core.errors import UsageError
from commbench.core.units import MIB
from commbench.jobs.buckets import simulation
from commbench.jobs.conclusions import NOTABLE_SHARE
from commbench.jobs.rank_rows import rank_rows
from commbench.jobs.record import Job
from commbench.jobs.straggler import straggler_of
from commbench.jobs.tune.fsdp.spec import JobFsdpCase
from commbench.jobs.tune.spec import JobCapCase, JobCapFacts
from commbench.text.numbers import format_bytes
from commbench.text.wording import rank_list
from commbench.tuning.caps import cap_order
from commbench.tuning.search import rounded_cap

# What a rank has said of its model, or of a turn.
Report = Mapping[str, Any]
# Without a simulation, the caps to try are these fractions of the gradients.
FALLBACK_SHARES = (1 / 32, 1 / 6, 1.1)
# A setting is tried only if this many times its memory is free, since an allocator needs room.
MEMORY_MARGIN = 1.5


class DdpCandidates:
    def __init__(self, job: Job, reports: Sequence[Report], given: Sequence[Chunk]) -> None:
        own, self._simulation = reports[0], simulation(job)
        template = JobCapCase(benchmark="tune", link=job.link, size_bytes=own["size_bytes"])
        caps = [in_use := _cap_of(own["cap_mb"]), *given]
        self.caveats = list(_caveats(job))
        if own["is_compiled"]:
            self.caveats.append(
                "torch.compile splits its graphs at the script's own buckets and keeps them, so "
                "editing the script may give another gain."
            )
        if self._simulation:
            caps += self._simulation.search.picks(caps, uneven=False)
        else:
            caps += (rounded_cap(share * template.size_bytes) for share in FALLBACK_SHARES)
            self.caveats.append(
                "The job's buckets could not be simulated, so the caps were spread over all sizes."
            )
        ordered = sorted(set(caps), key=cap_order)
        self.cases = [replace(template.chunked(cap), in_use=cap == in_use) for cap in ordered]

    def facts(self, case: JobCapCase, turn: Report) -> JobCapFacts:
        search, buckets = self._simulation and self._simulation.search, tuple(turn["bucket_bytes"])
        # A prediction is valid only if the simulated buckets are those that DDP built.
        is_valid = search and search.bucket_bytes(case.chunk) == buckets
        predicted_s = search.predicted_s(case.chunk) if search and is_valid else None
        return JobCapFacts(bucket_bytes=buckets, predicted_s=predicted_s)


class FsdpCandidates:
    def __init__(self, job: Job, reports: Sequence[Report], given: Sequence[Chunk]) -> None:
        if given:
            raise UsageError("--chunks gives DDP's bucket caps, but the script uses FSDP. Omit it.")
        names = list(dict.fromkeys(name for one in reports for name in one["extra_bytes"]))
        self.caveats, self.cases = list(_caveats(job)), list[JobCapCase]()
        for changes in (two for count in range(3) for two in combinations(names, count)):
            needs = [sum(one["extra_bytes"].get(name, 0) for name in changes) for one in reports]
            spare = (one["spare_bytes"] for one in reports)
            case = JobFsdpCase(
                benchmark="tune",
                link=job.link,
                in_use=not changes,
                changes=changes,
                extra_memory_bytes=max(needs),
            )
            if not changes or all(
                MEMORY_MARGIN * a <= b for a, b in zip(needs, spare, strict=True)
            ):
                self.cases.append(case)
            else:
                self.caveats.append(
                    f"{case.variant} was not tried: it needs {format_bytes(max(needs))} more "
                    "memory per rank, which is too close to what is free."
                )
        if len(self.cases) == 1:
            reason = " ".join(self.caveats[-1:]) if names else "The script already has the fastest."
            raise UsageError(f"tune has no other FSDP setting to try. {reason}")

    def facts(self, case: JobCapCase, turn: Report) -> JobCapFacts:
        return JobCapFacts()


def _cap_of(cap_mb: float | Sequence[float] | None) -> Chunk:
    if cap_mb is None:
        return "default"
    return (
        tuple(int(one * MIB) for one in cap_mb)
        if isinstance(cap_mb, Sequence)
        else int(cap_mb * MIB)
    )


def _caveats(job: Job) -> Iterator[str]:
    if straggler := straggler_of(job):
        yield (
            f"The job waits for {rank_list(straggler.ranks)}, which no setting here changes; "
            "commbench profile says why."
        )
    if any(row.loader_s > NOTABLE_SHARE * row.time_s for row in rank_rows(job)):
        yield (
            "The job waits for its data loader. Workers that prefetch catch up between turns, so "
            "a whole run may gain less."
        )
