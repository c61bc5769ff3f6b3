"""`tune -- COMMAND`: tells the job's ranks which settings to time, and collects their times."""

import sys
import time
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from commbench.analysis.stopping import Precision, precision
from commbench.core.case import Chunk
from commbench.core.errors import RunError
from commbench.core.plan import MIN_ROUNDS, Sampling
from commbench.core.redaction import redacted_text
from commbench.core.results import CaseResult, RankInfo, Run, new_id
from commbench.core.settings import validator
from commbench.core.world import World
from commbench.jobs.running.profiling import saving, traced_job
from commbench.jobs.running.supervisor import (
    EndedEarlyError,
    JobRequest,
    Message,
    Supervisor,
    supervised,
)
from commbench.jobs.tune.candidates import DdpCandidates, FsdpCandidates, Report
from commbench.jobs.tune.spec import JobCapCase, JobCapFacts
from commbench.store.parquet import write_run
from commbench.text.wording import counted
from commbench.tuning.caps import given_caps

DEFAULT_BUDGET_S, MAX_ROUNDS = 180.0, 200
# A turn is the steps in which DDP settles its buckets, and those that are timed.
STEPS_PER_TURN = 5


def tune(request: JobRequest) -> Run | None:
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
            request.show(run)
        return run


class _Tuning:
    def __init__(self, request: JobRequest, supervisor: Supervisor, caps: list[Chunk]) -> None:
        self._given_caps = caps
        self._request, self._options, self._supervisor = request, request.options, supervisor
        self._started_at, self._started_s = datetime.now(UTC), time.monotonic()
        self.cases: list[JobCapCase] = []
        # For each case, a list of the ranks' times per round, and rank 0's last report.
        self._times_s: dict[JobCapCase, list[list[float]]] = {}
        self._reports: dict[JobCapCase, Report] = {}

    @property
    def _rounds(self) -> int:
        return min(map(len, self._times_s.values()), default=0)

    def begin(self, message: Message) -> list[object]:
        self._job, reports = traced_job(self._supervisor.trace_folder), message["parts"]
        self._ranks = tuple(validator(RankInfo)(one["rank"]) for one in reports)
        kind = FsdpCandidates if "extra_bytes" in reports[0] else DdpCandidates
        self._candidates = kind(self._job, reports, self._given_caps)
        self.cases, self._caveats = self._candidates.cases, self._candidates.caveats
        names = "; ".join(case.variant for case in self.cases)
        print(f"Timing these settings in turns: {names}", file=sys.stderr)
        self._sampling_since_s = time.monotonic()
        return self._turns()

    def _order(self) -> list[JobCapCase]:
        """Rotates, so that no case always follows the pause between rounds."""
        first = self._rounds % len(self.cases)
        return self.cases[first:] + self.cases[:first]

    def _turns(self) -> list[object]:
        return [case.changes_in_job for case in self._order()]

    def add_round(self, message: Message) -> list[object]:
        for case, by_rank in zip(self._order(), zip(*message["parts"], strict=True), strict=True):
            self._times_s.setdefault(case, []).append([one["time_s"] for one in by_rank])
            self._reports[case] = by_rank[0]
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
            raise RunError(f"{text}, before every setting had a turn. {advice}")
        text += f", which allowed {counted(self._rounds, 'round')}."
        self._caveats.insert(0, f"{text} {advice}" if self._rounds < MIN_ROUNDS else text)

    def _results(self) -> list[CaseResult]:
        def facts(case: JobCapCase) -> JobCapFacts:
            found = self._candidates.facts(case, self._reports[case])
            return replace(found, caveats=tuple(self._caveats) or None)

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
