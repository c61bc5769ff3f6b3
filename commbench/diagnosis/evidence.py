"""What the rules of `diagnose` share: the results that count, and the pairs that are bad."""

import re
from collections.abc import Hashable, Iterable, Sequence

from commbench.core.grouping import group_by
from commbench.core.results import Result, Run, runs_among
from commbench.diagnosis.expectations import judgments
from commbench.diagnosis.pairs import Ends, Pair, Share, pair_sets, pairs_of, repeats_all_of
from commbench.diagnosis.scatter import Tolerance
from commbench.jobs.hangs.record import Snapshot
from commbench.jobs.record import Job

DISAGREEING = "The tests disagree, and the logs do not say which is later."


class Evidence:
    def __init__(self, results: Sequence[Result], tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.results, runs = results, runs_among(results)
        self.jobs = [one for one in results if isinstance(one, Job)]
        # A later profile of the same command shows that the job no longer hangs.
        self.snapshots = [
            one
            for one in results
            if isinstance(one, Snapshot) and not any(_is_rerun(job, one) for job in self.jobs)
        ]
        self.sets = pair_sets(runs, tolerance)
        self.pairs = pairs = [pair for one in self.sets for pair in one.pairs]
        # The runs of a pair that was tested again are outdated.
        counting = {run for pair in pairs for run in (pair.run, *pair.repeats)}
        self.runs = [
            run for run in runs if run in counting or not (run.is_imported and pairs_of(run))
        ]
        self.judgments = [one for run in self.runs for one in judgments(run, tolerance)]
        self.slow: dict[Ends, tuple[Pair, Share]] = {}
        shortfalls = (item for one in self.sets for item in one.shortfalls.items())
        # A pair that is slow in several tests is named once, for the worst.
        for pair, shortfall in sorted(shortfalls, key=lambda item: item[1].share):
            self.slow.setdefault(pair.ends, (pair, shortfall))
        alone = list(filter(_failed_alone, pairs))
        self.failed = {pair.ends: pair for pair in alone if pair.failure}
        self.bad = {*self.slow, *self.failed, *(pair.ends for pair in alone if pair.is_wrong)}
        explained = {
            run for one in pairs if one.ends in self.bad for run in (one.run, *one.repeats)
        }
        # Advice on a bad pair's runs would only repeat that it is bad.
        self.healthy_runs = [run for run in self.runs if run not in explained]


def _is_rerun(job: Job, snapshot: Snapshot) -> bool:
    """It must have got as far as the step in which the job hung."""
    steps = len(job.untraced_s) + job.steps + len(job.later_s) + 1
    reached = max((one.step or 0 for one in snapshot.states), default=0)
    is_same = job.command == snapshot.command and job.world == snapshot.world
    return is_same and job.is_known_after(snapshot) and steps > reached


def _failed_alone(pair: Pair) -> bool:
    """When a round of `pairs` fails, all its pairs end, whichever was the cause."""
    return not pair.between or bool(pair.broken) or len(pair.run.hosts) == len(pair.hosts) == 2


def repeats(runs: Sequence[Run]) -> Iterable[list[Run]]:
    """The runs of each command on each set of hosts."""

    def key(run: Run) -> Hashable:
        # Releases order a command's flags differently. Each flag keeps its value.
        flags = frozenset(re.split(" (?=--?[A-Za-z])", run.command))
        return (
            tuple(run.hosts),
            len(run.ranks),
            run.world.backend,
            run.world.device,
            flags,
            run.label,
        )

    return group_by(runs, key).values()


def latest(runs: Sequence[Run]) -> list[Run]:
    """Those that were not repeated since. A run that was interrupted repeats nothing."""
    return [
        run
        for own in repeats(runs)
        for ended in [[one for one in reversed(own) if one.outcome in ("complete", "failed")]]
        for run in own
        if not any(one.is_known_after(run) and _repeats_log(one, run) for one in ended)
    ]


def _repeats_log(new: Run, old: Run) -> bool:
    """A log does not give all of its command, so its rows must tell."""
    cases = ([one.case for one in run.results] for run in (new, old))
    return new.outcome == "failed" or not old.is_imported or repeats_all_of(*cases)
