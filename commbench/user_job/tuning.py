"""`tune -- COMMAND`: picks caps from the job's traces, and tells its ranks which to time."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from commbench.analysis.choice import choose_best
from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.ddp.spec import cap_order
from commbench.benchmarks.job_buckets.spec import TIMED_SCOPE, TUNE, JobCapCase, JobCapFacts
from commbench.benchmarks.job_steps.summary import NOTABLE_SHARE, JobStepsSummary, straggler_of
from commbench.benchmarks.tune.search import rounded_cap
from commbench.core.case import Chunk
from commbench.core.errors import RunError, UsageError
from commbench.core.plan import MIN_ROUNDS, Sampling
from commbench.core.redaction import redacted_text
from commbench.core.results import CaseResult, RankInfo, Run, new_id
from commbench.core.settings import validator
from commbench.core.units import MIB
from commbench.importers.traces.simulating import Simulation
from commbench.text.wording import counted, rank_list
from commbench.user_job.profiling import analyze, saved
from commbench.user_job.supervisor import (
    EndedEarlyError,
    JobRequest,
    Message,
    Supervisor,
    supervised,
)

DEFAULT_BUDGET_S, MAX_ROUNDS = 180.0, 200
# Sampling ends once the best case's gain, or the bound on any gain, is known this well.
WANTED_MARGIN = 0.015
# Without a simulation, the caps to try are these fractions of the gradients.
FALLBACK_SHARES = (1 / 32, 1 / 6, 1.1)
# A turn is the steps in which DDP settles its buckets, and those that are timed.
STEPS_PER_TURN = 5


def tune(request: JobRequest, show: Callable[[Run], None]) -> Run | None:
    """None unless this command started rank 0."""
    if request.options["chunks"] and request.options["bucket_cap_mb"]:
        raise UsageError("Give --chunks or --bucket-cap-mb, not both.")
    with supervised(request, keeps_traces=False) as supervisor:
        tuning = _Tuning(request, supervisor)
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
    def __init__(self, request: JobRequest, supervisor: Supervisor) -> None:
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
        analysis, own = analyze(self._supervisor.trace_folder), message["parts"][0]
        self._profile, self._simulation = analysis.run(self._started_at), analysis.simulation
        self._ranks = tuple(validator(RankInfo)(part["rank"]) for part in message["parts"])
        self._caveats = list(_caveats(self._profile, own["is_compiled"], self._simulation))
        link, in_use = self._options["link"], _cap_of(own["cap_mb"])
        template = JobCapCase(
            benchmark=TUNE, scope=TIMED_SCOPE, link=link, size_bytes=own["size_bytes"]
        )
        caps = [in_use, *(self._options["chunks"] or self._options["bucket_cap_mb"] or ())]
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
        return rounds >= MAX_ROUNDS or self._margin() <= WANTED_MARGIN

    def _margin(self) -> float:
        choice = choose_best(self._results())
        assert choice
        if gain := choice.gain:
            return np.inf if gain.lo is None else gain.value - gain.lo
        return max((-(one.lo or -np.inf) for one in choice.slowdowns.values()), default=0.0)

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
        options = self._options
        run = replace(
            self._profile,
            run_id=new_id(self._started_at),
            started_at=self._started_at,
            label=options["label"],
            sampling=Sampling(options["iters"], None, options["timeout"], 1, options["time"]),
            planned_cases=len(self.cases),
            ranks=self._ranks,
            stored_ranks=None,
            source_files=None,
            results=tuple(self._results()),
            statistic=Run.statistic,
            elapsed_s=time.monotonic() - self._started_s,
        )
        if cause:
            run = replace(run, outcome_reason=redacted_text(str(cause)) or None)
            run = replace(run, outcome="failed" if isinstance(cause, RunError) else "interrupted")
        return saved(run, self._request.out / f"{TUNE}-{run.run_id}.parquet")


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


def _caveats(profile: Run, is_compiled: bool, simulation: Simulation | None) -> Iterator[str]:
    rows = rows_of_kind(profile, JobStepsSummary)
    if straggler := straggler_of(profile):
        yield (
            f"The job waits for {rank_list(straggler.ranks)}, which no bucket size changes; "
            "commbench profile says why."
        )
    if any(row.loader_s > NOTABLE_SHARE * row.time_s for row in rows):
        yield (
            "The job waits for its data loader. Workers that prefetch catch up between turns, so "
            "a whole run may gain less."
        )
    if is_compiled:
        yield (
            "torch.compile splits its graphs at the script's own buckets and keeps them, so "
            "editing the script may give another gain."
        )
    if not simulation:
        yield "The job's buckets could not be simulated, so the caps were spread over all sizes."
