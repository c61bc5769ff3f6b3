"""`tune -- COMMAND`: picks caps from the job's traces, and tells its ranks which to time."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from commbench.analysis.stopping import Precision, precision
from commbench.core.case import Chunk
from commbench.core.errors import RunError
from commbench.core.plan import MIN_ROUNDS, Sampling
from commbench.core.redaction import redacted_text
from commbench.core.results import CaseResult, RankInfo, Run, new_id
from commbench.core.settings import validator
from commbench.core.units import MIB
from commbench.core.world import World
from commbench.jobs.buckets import simulation
from commbench.jobs.conclusions import NOTABLE_SHARE
from commbench.jobs.rank_rows import rank_rows
from commbench.jobs.record import Job
from commbench.jobs.running.profiling import saving, traced_job
from commbench.jobs.running.supervisor import (
    EndedEarlyError,
    JobRequest,
    Message,
    Supervisor,
    supervised,
)
from commbench.jobs.straggler import straggler_of
from commbench.jobs.tune.spec import JobCapCase, JobCapFacts
from commbench.store.parquet import write_run
from commbench.text.wording import counted, rank_list
from commbench.tuning.caps import cap_order, given_caps
from commbench.tuning.search import rounded_cap

DEFAULT_BUDGET_S, MAX_ROUNDS = 180.0, 200
# Without a simulation, the caps to try are these fractions of the gradients.
FALLBACK_SHARES = (1 / 32, 1 / 6, 1.1)
# A turn is the steps in which DDP settles its buckets, and those that are timed.
STEPS_PER_TURN = 5


def tune(request: JobRequest, show: Callable[[Run], None]) -> Run | None:
    """None unless this command started rank 0."""
    caps = given_caps(request.options)
    with supervised(request, keeps_traces=False) as supervisor:
        tuning = _Tuning(request, supervisor, caps)
        try:
            supervisor.follow({"profiled": tuning.begin, "timed": tuning.add_round})
        except EndedEarlyError:
            if not tuning.cases and 0 in supervisor.ranks:
                raise
            tuning.end_early()
        except (RunError, KeyboardInterrupt) as error:
            tuning.save(error)
            raise
        if run := tuning.save(None):
            show(run)
        return run


class _Tuning:
    def __init__(self, request: JobRequest, supervisor: Supervisor, caps: list[Chunk]) -> None:
        self._given_caps = caps
        self._request, self._options, self._supervisor = request, request.options, supervisor
        self._started_at, self._started_s = datetime.now(UTC), time.monotonic()
        self.cases: list[JobCapCase] = []
        # For each case, a list of the ranks' times per round, and the buckets that DDP built.
        self._times_s: dict[JobCapCase, list[list[float]]] = {}
        self._buckets: dict[JobCapCase, tuple[int, ...]] = {}

    @property
    def _rounds(self) -> int:
        return min(map(len, self._times_s.values()), default=0)

    def begin(self, message: Message) -> list[dict[str, Any]]:
        self._job, own = traced_job(self._supervisor.trace_folder), message["parts"][0]
        self._simulation = simulation(self._job)
        self._ranks = tuple(validator(RankInfo)(part["rank"]) for part in message["parts"])
        self._caveats = list(_caveats(self._job, own["is_compiled"]))
        link, in_use = self._options["link"], _cap_of(own["cap_mb"])
        template = JobCapCase(benchmark="tune", link=link, size_bytes=own["size_bytes"])
        caps = [in_use, *self._given_caps]
        if self._simulation:
            caps += self._simulation.search.picks(caps, uneven=False)
        else:
            caps += (rounded_cap(share * template.size_bytes) for share in FALLBACK_SHARES)
        for cap in sorted(set(caps), key=cap_order):
            self.cases.append(replace(template.chunked(cap), in_use=cap == in_use))
        names = ", ".join(case.variant for case in self.cases)
        print(f"Timing these caps in turns: {names}", file=sys.stderr)
        self._sampling_since_s = time.monotonic()
        return self._turns()

    def _order(self) -> list[JobCapCase]:
        """Rotates, so that no case always follows the pause between rounds."""
        first = self._rounds % len(self.cases)
        return self.cases[first:] + self.cases[:first]

    def _turns(self) -> list[dict[str, Any]]:
        return list(map(_changes, self._order()))

    def add_round(self, message: Message) -> list[dict[str, Any]]:
        for case, by_rank in zip(self._order(), zip(*message["parts"], strict=True), strict=True):
            self._times_s.setdefault(case, []).append([one["time_s"] for one in by_rank])
            self._buckets[case] = tuple(by_rank[0]["bucket_bytes"])
        if self._rounds % MIN_ROUNDS == 0:
            print(f"{counted(self._rounds, 'round')} timed", file=sys.stderr)
        return [] if self._is_done() else self._turns()

    def _is_done(self) -> bool:
        rounds, now_s = self._rounds, time.monotonic()
        if self._options["iters"] and rounds >= self._options["iters"]:
            return True
        sampled_s = now_s - self._sampling_since_s
        if limit_s := self._options["time"]:
            if now_s + sampled_s / rounds > self._started_s + limit_s:
                return True
        elif rounds >= MIN_ROUNDS and sampled_s > DEFAULT_BUDGET_S and not self._options["iters"]:
            return True
        if self._options["iters"] or rounds < MIN_ROUNDS:
            return False
        return rounds >= MAX_ROUNDS or precision(self._results()) == Precision.PRECISE

    def end_early(self) -> None:
        if not self.cases:
            return
        needed = sum(self._options[name] for name in ("skip", "steps"))
        needed += STEPS_PER_TURN * len(self.cases) * MIN_ROUNDS
        text = f"The script ended after {counted(self._supervisor.steps, 'step')}"
        advice = f"A clear answer needs about {needed} steps or more."
        if not self._rounds:
            raise RunError(f"{text}, before every cap had a turn. {advice}")
        text += f", which allowed {counted(self._rounds, 'round')}."
        self._caveats.insert(0, f"{text} {advice}" if self._rounds < MIN_ROUNDS else text)

    def _results(self) -> list[CaseResult]:
        def facts(case: JobCapCase) -> JobCapFacts:
            search, buckets = self._simulation and self._simulation.search, self._buckets[case]
            # A prediction is valid only if the simulated buckets are those that DDP built.
            is_valid = search and search.bucket_bytes(case.chunk) == buckets
            predicted_s = search.predicted_s(case.chunk) if search and is_valid else None
            caveats = tuple(self._caveats) or None
            return JobCapFacts(bucket_bytes=buckets, predicted_s=predicted_s, caveats=caveats)

        return [
            CaseResult(
                case, 0, "ok", None, {"time_s": np.array(self._times_s[case]).T}, (), facts(case)
            )
            for case in self.cases
        ]

    def save(self, cause: BaseException | None) -> Run | None:
        if not self._rounds:
            return None
        options, job = self._options, self._job
        run = Run(
            run_id=new_id(self._started_at),
            started_at=self._started_at,
            label=options["label"],
            command=job.command,
            world=World(**vars(job.world), pin=bool(job.pin), threads=job.threads or 1),
            sampling=Sampling(options["iters"], None, options["timeout"], 1, options["time"]),
            planned_cases=len(self.cases),
            ranks=self._ranks,
            results=tuple(self._results()),
            outcome="complete",
            elapsed_s=time.monotonic() - self._started_s,
        )
        if cause:
            run = replace(run, outcome_reason=redacted_text(str(cause)) or None)
            run = replace(run, outcome="failed" if isinstance(cause, RunError) else "interrupted")
        with saving(path := self._request.out / f"tune-{run.run_id}.parquet"):
            write_run(run, path)
        return replace(run, path=path)


def _cap_of(cap_mb: float | Sequence[float] | None) -> Chunk:
    if cap_mb is None:
        return "default"
    return (
        tuple(int(one * MIB) for one in cap_mb)
        if isinstance(cap_mb, Sequence)
        else int(cap_mb * MIB)
    )


def _changes(case: JobCapCase) -> dict[str, Any]:
    if case.in_use:
        return {}
    if isinstance(cap_mb := case.bucket_cap_mb, tuple):
        return {"bucket_cap_mb": None, "bucket_cap_mb_list": cap_mb}
    return {"bucket_cap_mb": cap_mb}


def _caveats(job: Job, is_compiled: bool) -> Iterator[str]:
    if straggler := straggler_of(job):
        yield (
            f"The job waits for {rank_list(straggler.ranks)}, which no bucket size changes; "
            "commbench profile says why."
        )
    if any(row.loader_s > NOTABLE_SHARE * row.time_s for row in rank_rows(job)):
        yield (
            "The job waits for its data loader. Workers that prefetch catch up between turns, so "
            "a whole run may gain less."
        )
    if is_compiled:
        yield (
            "torch.compile splits its graphs at the script's own buckets and keeps them, so "
            "editing the script may give another gain."
        )
    if not simulation(job):
        yield "The job's buckets could not be simulated, so the caps were spread over all sizes."
