"""Names and sentences that tables, progress and plots share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from commbench.analysis.choice import Choice, median_s
from commbench.analysis.statistics import MIN_PAIRS
from commbench.spec.plan import Case
from commbench.spec.results import CaseResult, Run
from commbench.spec.units import counted, format_bytes, format_seconds

# An unproven gain of this share is mentioned, so that noise does not pass for "no difference".
GAIN_WORTH_A_LOOK = 0.1


def link_name(case: Case) -> str:
    return f"emulated {case.link} link" if case.emulated else "native link"


def chunk_name(case: Case) -> str:
    if case.chunking == "default":
        return "default"
    if case.chunk_bytes is None:
        return "single" if case.is_step else "whole"
    return format_bytes(case.chunk_bytes) if case.chunk_bytes else "0"


def batch_name(case: Case) -> str:
    shape = f"{case.batch} x {case.seq} tokens" if case.seq else f"batch {case.batch}"
    return f"{shape} a rank"


def group_name(cases: Sequence[Case]) -> str:
    first = cases[0]
    subject = first.model or format_bytes(first.size_bytes)
    sweep = f", {counted(len(cases), 'cap' if first.is_step else 'chunk size')}"
    return subject + (sweep if len(cases) > 1 else "") + f", {first.link}" * first.emulated


def run_header(run: Run) -> list[str]:
    ranks, hosts = run.ranks, run.hosts
    label = f' "{run.label}"' if run.label else ""
    interfaces = _few([rank.interface or "unknown" for rank in ranks])
    return [
        f"Run {run.run_id}{label}, {run.started_at:%Y-%m-%d %H:%M} UTC",
        f"{counted(len(ranks), 'rank')} on {counted(len(hosts), 'host')} ({_few(hosts)}), "
        f"backend {run.world.backend}, interface {interfaces}, "
        f"torch {_few([rank.versions.get('torch', 'unknown') for rank in ranks])}",
        f"Device {run.world.device} ({_few([rank.device_name for rank in ranks])}), "
        f"{counted(run.world.threads, 'thread')} a rank, {_placement(run)}",
    ]


def _few(names: Sequence[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (", ..." if len(distinct) > most else "")


def _placement(run: Run) -> str:
    if not run.world.pin:
        return "not pinned"
    shares = [rank.cores or () for rank in run.ranks]
    policy = _few([rank.scheduler or "unknown policy" for rank in run.ranks])
    if len({core for share in shares for core in share}) < sum(map(len, shares)):
        return f"cores shared, {policy}"
    if all(len(share) == 1 for share in shares):
        return f"pinned to cores {_few([str(share[0]) for share in shares], 8)}, {policy}"
    return f"pinned to {len(shares[0])} cores each, {policy}"


def run_troubles(run: Run) -> list[str]:
    """What a reader must not miss: wrong, failed and missing cases."""
    counts = Counter(result.status for result in run.results)
    troubles = []
    if counts["wrong"]:
        troubles.append(f"{counted(counts['wrong'], 'case')} gave a WRONG result.")
    if counts["failed"]:
        troubles.append(f"{counted(counts['failed'], 'case')} failed.")
    if counts["skipped"]:
        troubles.append(f"{counted(counts['skipped'], 'case')} skipped.")
    if run.outcome != "complete":
        ending = {
            "failed": "failed",
            "interrupted": "was interrupted",
            "unfinished": "is still going or was killed,",
        }[run.outcome]
        finished = len(run.results) - counts["failed"]
        troubles.append(f"It {ending} after {finished} of {counted(run.planned_cases, 'case')}.")
    return [f"Run {run.run_id}: {' '.join(troubles)}"] if troubles else []


def verdict(choice: Choice) -> str:
    """One plain sentence on which chunk size to use."""
    case = choice.best.case
    if case.is_step:
        return f"On the {link_name(case)}, {_finding(choice, 'the default', _cap_argument(case))}."
    finding = _finding(choice, "the whole message", f"a chunk size of {chunk_name(case)}")
    return f"For {format_bytes(case.size_bytes)} on the {link_name(case)}, {finding}."


def _cap_argument(case: Case) -> str:
    value = np.format_float_positional(case.bucket_cap_mb or 0, trim="-")
    return f"bucket_cap_mb={value}" + " (one bucket per tensor)" * (case.chunk_bytes == 0)


def _finding(choice: Choice, untuned: str, pick: str) -> str:
    best, baseline, gain = choice.best, choice.baseline, choice.gain
    time = _median_time(best)
    if len(choice.candidates) == 1:
        return f"only {untuned if baseline else pick} has a result ({time})"
    if baseline is None:
        tied = f", in a tie with {counted(len(choice.ties), 'other')}" if choice.ties else ""
        return f"{pick} is best at {time}{tied}; there is no result for {untuned} to compare"
    if baseline.group != best.group and baseline not in choice.ties:
        return (
            f"{pick} exposes the least communication, but did not take turns with {untuned}; "
            "run just those two to measure its gain"
        )
    if gain and choice.beats_baseline:
        return (
            f"{pick} is best: it takes {gain.value:.1%} less time than {untuned} "
            f"(95% interval {gain.lo:.1%} to {gain.hi:.1%})"
        )
    rounds = best.samples["time_s"].shape[1]
    doubt = ""
    if rounds < MIN_PAIRS:
        doubt = f", but it takes {MIN_PAIRS} rounds or more to tell"
    elif gain and gain.value >= GAIN_WORTH_A_LOOK:
        doubt = f"; {pick} looked {gain.value:.0%} quicker, and more --iters would settle that"
    return f"nothing measurably beats {untuned} ({counted(rounds, 'round')}){doubt}"


def _median_time(result: CaseResult) -> str:
    time = format_seconds(median_s(result))
    return f"{time} a step" if result.case.is_step else time
