"""Formats a diagnosis as text."""

from collections.abc import Iterator
from dataclasses import dataclass

from commbench.core.grouping import group_by
from commbench.core.text import counted, few, wrapped
from commbench.diagnosis.faults import FAILED_PAIR, SLOW_PAIR, Diagnosis

MAX_ADVICE_LISTED = 8
_CAUSES = {"suspect-host", "split-network"}
_TITLES = {
    "split-network": "Groups of hosts",
    "changed-pair": "Pairs whose tests disagree",
    "suspect-host": "Suspect hosts",
    "wrong-result": "Wrong results",
    FAILED_PAIR: "Failed pairs",
    "failed-run": "Failed runs",
    SLOW_PAIR: "Slow pairs",
    "busy-host": "Busy hosts",
    "late-rank": "Stragglers",
    "mismatch": "Hosts that differ",
    "bucket-size": "Bucket sizes",
    "accumulation-syncs": "Gradient accumulation without no_sync",
    "bandwidth-dip": "Dips in bandwidth",
    "slow-collective": "Collectives slower than all-reduce",
    "chunking-gain": "Chunks that beat the whole message",
}


@dataclass(frozen=True)
class Section:
    title: str
    fault: bool
    messages: list[str]
    remarks: list[str]


def sections(diagnosis: Diagnosis) -> Iterator[Section]:
    by_kind = group_by(diagnosis.findings, lambda finding: (finding.kind, finding.fault))
    for (kind, fault), findings in by_kind.items():
        messages = [one.message for one in findings]
        if not fault and (more := len(messages) - MAX_ADVICE_LISTED) > 0:
            messages[MAX_ADVICE_LISTED:] = [f"And {more} more, which --format json lists."]
        remarks = [f"To try: {remedy}" for remedy in dict.fromkeys(one.remedy for one in findings)]
        if kind in (SLOW_PAIR, FAILED_PAIR) and (recurring := diagnosis.recurring(kind)):
            hosts = ", ".join(f"{host} ({count})" for host, count in recurring)
            remarks.insert(0, f"Hosts that recur among the {_TITLES[kind].lower()}: {hosts}.")
        yield Section(f"{_TITLES[kind]} ({len(findings)})", fault, messages, remarks)


def conclusion(diagnosis: Diagnosis) -> str:
    """Also says what was checked, so that "no fault found" is not overinterpreted."""
    runs, faults = diagnosis.runs, len(diagnosis.faults)
    hosts = len({host for run in runs for host in run.hosts})
    tested = {pair.ends: pair for one in diagnosis.sets for pair in one.pairs if pair.largest}
    compared = {pair.ends for one in diagnosis.sets for pair in one.shares}
    sentences = [
        f"{counted(faults, 'fault') if faults else 'No fault'} found in {counted(len(runs), 'run')}"
        + (f" on {counted(hosts, 'host')}." if hosts else ".")
    ]
    if compared:
        sentences.append(f"The bandwidth of {counted(len(compared), 'pair')} was checked.")
        if left := [pair.name for ends, pair in tested.items() if ends not in compared]:
            sentences.append(f"Not enough comparable pairs for: {few(left, 4, '; ')}.")
    else:
        sentences.append(
            "No link was checked: that needs commbench pairs on 3 hosts or more, logs of several "
            "pairs of hosts, or one pair and --expect."
        )
    kinds = {one.kind for one in diagnosis.faults}
    if len(compared) > 1 and kinds & {SLOW_PAIR, FAILED_PAIR} and not kinds & _CAUSES:
        sentences.append("No single host explains the bad pairs.")
    if unfinished := sum(run.outcome in ("interrupted", "unfinished") for run in runs):
        sentences.append(f"{counted(unfinished, 'run')} did not finish, so cases may be missing.")
    return " ".join(sentences)


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines = []
    for section in sections(diagnosis):
        lines.append(section.title if section.fault else f"Advice: {section.title}")
        lines += [line for text in section.messages for line in wrapped(f"  - {text}", "    ")]
        lines += [line for text in section.remarks for line in wrapped(f"  {text}", "  ")]
        lines.append("")
    return lines + wrapped(conclusion(diagnosis))
