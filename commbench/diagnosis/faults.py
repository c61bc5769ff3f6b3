"""Finds what is wrong with a cluster, from all results on it."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from commbench.analysis.findings import (
    Finding,
    benchmarks_own_findings,
    busy_hosts,
    failed_run,
    late_ranks,
    mismatch,
    mismatch_findings,
    run_name,
    single_ranks,
    wrong_results,
)
from commbench.analysis.nccl_setup import setup_findings
from commbench.benchmarks.pairs.analysis import (
    Pair,
    PairSet,
    Share,
    clusters,
    pair_sets,
    pairs_of,
    rates_differ,
    repeats_all_of,
)
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.diagnosis.advice import advice
from commbench.diagnosis.expectations import BELOW_EXPECTED, Judgment, judgments
from commbench.diagnosis.suspects import SUSPECT_HOST, Ends, likely_causes
from commbench.text.numbers import significant
from commbench.text.wording import counted, few

SLOW_PAIR, FAILED_PAIR = "slow-pair", "failed-pair"
_DISAGREEING = "The tests disagree, and the logs do not say which is later."
# A host that has run since may have been upgraded.
STALE_AFTER = timedelta(hours=12)


@dataclass(frozen=True)
class Diagnosis:
    runs: Sequence[Run]
    sets: Sequence[PairSet]
    # Faults first.
    findings: Sequence[Finding]
    # Of runs' bandwidths, by an expected rate or a published figure.
    judgments: Sequence[Judgment]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]

    def recurring(self, kind: str) -> list[tuple[str, int]]:
        """Counts the hosts that are in several findings of this kind with no suspect."""
        suspects = {one.hosts[0] for one in self.findings if one.kind == SUSPECT_HOST}
        of_kind = (one for one in self.findings if one.kind == kind and len(one.hosts) > 1)
        between_hosts = (one for one in of_kind if not suspects & set(one.hosts))
        counts = Counter(host for one in between_hosts for host in one.hosts)
        return [(host, count) for host, count in counts.most_common() if count > 1]


def diagnose(runs: Sequence[Run]) -> Diagnosis:
    sets = pair_sets(runs)
    pairs = [pair for one in sets for pair in one.pairs]
    slow: dict[Ends, tuple[Pair, Share]] = {}
    shortfalls = (item for one in sets for item in one.shortfalls.items())
    # A pair that is slow in several tests is named once, for the worst.
    for pair, shortfall in sorted(shortfalls, key=lambda item: item[1].share):
        slow.setdefault(pair.ends, (pair, shortfall))
    failed = {pair.ends: pair for pair in pairs if pair.failure and _failed_alone(pair)}
    # The runs of a pair that was tested again are outdated.
    latest = {run for pair in pairs for run in (pair.run, *pair.repeats)}
    current = [run for run in runs if run in latest or not (run.is_imported and pairs_of(run))]
    bad = {*slow, *failed, *(pair.ends for pair in pairs if pair.is_wrong and _failed_alone(pair))}
    explained = {run for pair in pairs if pair.ends in bad for run in (pair.run, *pair.repeats)}
    judged = [one for run in current for one in judgments(run)]
    causes, explaining = _setup_causes(current, sets, judged)
    findings = [
        *_merged(causes),
        *likely_causes({pair.ends for pair in pairs}, bad),
        *filter(None, (one.finding for one in judged)),
        *single_ranks(current),
        *(finding for run in current for finding in wrong_results(run)),
        *map(_failed_pair, failed.values()),
        *_failed_runs(current, failed),
        *(_slow_pair(*slow[ends]) for ends in sorted(slow, key=lambda e: (e[0].order, e[1].order))),
        *(finding for run in _latest(current) for finding in busy_hosts(run)),
        *(finding for run in current for finding in late_ranks(run)),
        *(finding for run in current for finding in benchmarks_own_findings(run)),
        *(finding for run in current for finding in mismatch_findings(run)),
        *_version_mismatches(pairs),
        *filter(None, map(_changed, pairs)),
        *advice([run for run in current if run not in explained]),
    ]
    findings = _pointing_to(explaining, findings)
    return Diagnosis(runs, sets, sorted(findings, key=lambda one: not one.fault), judged)


def _setup_causes(
    runs: Sequence[Run], sets: Sequence[PairSet], judged: Sequence[Judgment]
) -> tuple[list[Finding], list[Finding]]:
    """What stands out in NCCL's setup, and the part of it that can explain a slow result."""
    by_run = {run: list(setup_findings(run)) for run in runs}
    shares = [item for one in sets for item in one.shares.items()]
    slow_pair_runs = {pair.run for pair, share in shares if share.is_slow}
    # What healthy pairs have too does not explain why another pair is slower.
    in_healthy_pairs = {
        one.kind
        for pair, share in shares
        for one in by_run.get(pair.run, ())
        if not share.is_slow and set(one.hosts) & set(pair.hosts)
    }
    faults = (one.finding for one in judged if one.finding and one.finding.fault)
    below_expected = {run_id for one in faults for run_id in one.run_ids}
    causes, explaining = [], []
    for run, findings in by_run.items():
        for one in findings:
            is_below = run.run_id in below_expected
            if is_below or one.kind not in in_healthy_pairs:
                # What may be intended is a fault if the run is slower than it should be.
                one = replace(one, fault=one.fault or is_below or run in slow_pair_runs)
                explaining.append(one)
            causes.append(one)
    return causes, explaining


def _merged(findings: Sequence[Finding]) -> Iterator[Finding]:
    """A cluster's logs repeat what is wrong with its setup."""
    for first, *more in group_by(findings, lambda one: (one.kind, one.fault)).values():
        hosts = tuple(dict.fromkeys(host for one in (first, *more) for host in one.hosts))
        rest = f" It shows in {counted(len(more), 'more run')}, in all on {few(hosts, 12)}."
        run_ids = tuple(run_id for one in (first, *more) for run_id in one.run_ids)
        yield replace(
            first, hosts=hosts, message=first.message + (rest if more else ""), run_ids=run_ids
        )


def _pointing_to(causes: Sequence[Finding], findings: Sequence[Finding]) -> list[Finding]:
    """Where NCCL's setup explains a slow result, checking cables would waste time."""
    of_run = {run_id: one.kind for one in causes for run_id in one.run_ids}
    of_host = {host: one.kind for one in causes if one.fault for host in one.hosts}

    def cause_of(finding: Finding) -> str | None:
        if finding.kind == SUSPECT_HOST:
            return of_host.get(finding.hosts[0])
        return (
            of_run.get(finding.run_ids[0]) if finding.kind in (SLOW_PAIR, BELOW_EXPECTED) else None
        )

    return [
        replace(one, remedy=f"Fix NCCL's setup first ({kind}), and measure again.")
        if (kind := cause_of(one))
        else one
        for one in findings
    ]


def _failed_alone(pair: Pair) -> bool:
    """When a round of `pairs` fails, all its pairs end, whichever was the cause."""
    return not pair.between or len(pair.run.hosts) == len(pair.hosts) == 2


def _repeats(runs: Sequence[Run]) -> Iterable[list[Run]]:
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


def _latest(runs: Sequence[Run]) -> list[Run]:
    """Those that were not repeated since. A run that was interrupted repeats nothing."""
    return [
        run
        for own in _repeats(runs)
        for ended in [[one for one in reversed(own) if one.outcome in ("complete", "failed")]]
        for run in own
        if not any(one.is_known_after(run) and _repeats_log(one, run) for one in ended)
    ]


def _repeats_log(new: Run, old: Run) -> bool:
    """A log does not give all of its command, so its rows must tell."""
    cases = ([one.case for one in run.results] for run in (new, old))
    return new.outcome == "failed" or not old.is_imported or repeats_all_of(*cases)


def _failed_runs(runs: Sequence[Run], failed: dict[Ends, Pair]) -> Iterator[Finding]:
    """Those that are not reported as a failed pair."""
    told = {pair.hosts for pair in failed.values()}
    for own in _repeats(_latest(runs)):
        passed = next((run for run in own if run.outcome == "complete"), None)
        for run in own:
            if run.outcome == "failed" and not told & {tuple(run.hosts), tuple(run.hosts[::-1])}:
                finding = failed_run(run)
                more = f" It passed in {run_name(passed)}. {_DISAGREEING}" if passed else ""
                yield replace(finding, message=finding.message + more)


def _slow_pair(pair: Pair, shortfall: Share) -> Finding:
    whose = "expected" if shortfall.is_expected else "that other pairs reach"
    test = "" if pair.between else f" in {pair.rows[0].case.benchmark}"
    return Finding(
        SLOW_PAIR,
        pair.hosts,
        f"{pair.name} reach {significant(pair.busbw_gb_s or 0)} GB/s"
        f"{test}: {shortfall.share:.0%} of the "
        f"{significant(shortfall.usual_gb_s)} GB/s {whose}.",
        "Test each again while nothing else runs. If it stays slow, check the cables, port rates "
        "and error counters on its path, and which network card each end used.",
        run_ids=(pair.run.run_id,),
    )


def _failed_pair(pair: Pair) -> Finding:
    return Finding(
        FAILED_PAIR,
        pair.hosts,
        f"{pair.name} failed in {pair.rows[0].case.benchmark}: {str(pair.failure).rstrip('.')} "
        f"({run_name(pair.run)}).",
        "Test each again, with NCCL_DEBUG=INFO where NCCL is used, and read both hosts' kernel "
        "logs for link and device errors. A log is also truncated when its job runs out of time.",
        run_ids=(pair.run.run_id,),
    )


def _changed(pair: Pair) -> Finding | None:
    """Reports a test that disagrees with the one that counts: the link may be intermittent."""

    def state(one: Pair) -> str:
        if one.failure or one.is_wrong:
            return "failed" if one.failure else "gave a wrong result"
        return f"reached {significant(one.busbw_gb_s)} GB/s" if one.busbw_gb_s else "passed"

    def differs(old: Pair) -> bool:
        if (bool(old.failure), old.is_wrong) != (bool(pair.failure), pair.is_wrong):
            return True
        return rates_differ(old, pair)

    if (old := next(filter(differs, reversed(pair.earlier)), None)) is None:
        return None
    message = (
        f"{pair.name} {state(old)} in {run_name(old.run)}, and {state(pair)} in "
        f"{run_name(pair.run)}"
    )
    remedy = "If nothing was repaired between them, the link is intermittent."
    if pair.run.is_known_after(old.run):
        message += ", which is the later result."
    else:
        message += f". {_DISAGREEING} The worse counts."
        remedy += (
            " Otherwise, delete the outdated result. Run date before each test to date its log."
        )
    return Finding(
        "changed-pair",
        pair.hosts,
        message,
        remedy,
        fault=False,
        run_ids=(old.run.run_id, pair.run.run_id),
    )


def _version_mismatches(pairs: Sequence[Pair]) -> Iterator[Finding]:
    """Compares logs, each of which gives the library version on its first host."""
    for cluster in clusters([pair for pair in pairs if pair.run.is_imported]):
        runs = sorted({pair.run for pair in cluster}, key=lambda run: run.order)
        for library in ("nccl", "rccl"):
            told = (run for run in runs if library in run.ranks[0].versions)
            latest = {run.ranks[0].host: run for run in told if run.ranks[0].host}
            by_version = defaultdict(list)
            last_seen = {host: run.started_at for run in runs for host in run.hosts}
            for host, run in latest.items():
                if run.undated or last_seen[host] - run.started_at < STALE_AFTER:
                    by_version[run.ranks[0].versions[library]].append(host)
            if len(by_version) > 1:
                run_ids = tuple(run.run_id for run in latest.values())
                which = "" if any(run.undated for run in runs) else "latest "
                yield mismatch(library, by_version, f"by their {which}logs", run_ids)
