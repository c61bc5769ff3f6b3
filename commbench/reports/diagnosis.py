"""Formats a diagnosis as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commbench.analysis.summary import summarize_run
from commbench.core.grouping import group_by
from commbench.core.results import runs_among
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.findings import Diagnosis, explained_ids
from commbench.diagnosis.kind import Finding, all_kinds
from commbench.diagnosis.kinds.bad_pairs import FAILED_PAIR, SLOW_PAIR
from commbench.diagnosis.kinds.slow_hosts import compared_hosts
from commbench.diagnosis.kinds.suspects import SPLIT_NETWORK, SUSPECT_HOST
from commbench.jobs.hangs.record import Snapshot
from commbench.jobs.step_times import step_times
from commbench.text.wording import counted, few, listed, wrapped

MAX_FAULTS_LISTED, MAX_ADVICE_LISTED = 16, 8
_CAUSES, _BAD_PAIRS = {SUSPECT_HOST.name, SPLIT_NETWORK.name}, {SLOW_PAIR.name, FAILED_PAIR.name}


@dataclass(frozen=True)
class FindingList:
    title: str
    fault: bool
    messages: list[str]
    remarks: list[str]


def sections(diagnosis: Diagnosis) -> Iterator[FindingList]:
    by_kind = group_by(diagnosis.findings, lambda finding: (finding.kind, finding.fault))
    for (kind, fault), findings in by_kind.items():
        title, messages = all_kinds()[kind].title, _messages(findings, diagnosis)
        remarks = [f"To try: {remedy}" for remedy in dict.fromkeys(one.remedy for one in findings)]
        if kind in _BAD_PAIRS and (recurring := _recurring(findings, diagnosis)):
            hosts = ", ".join(f"{host} ({count})" for host, count in recurring[:MAX_ADVICE_LISTED])
            remarks.insert(0, f"Hosts that recur among the {title.lower()}: {hosts}.")
        yield FindingList(f"{title} ({len(findings)})", fault, messages, remarks)


def _recurring(findings: Sequence[Finding], diagnosis: Diagnosis) -> list[tuple[str, int]]:
    """Counts the hosts that are in several of the pairs that have no suspect."""
    suspects = {one.hosts[0] for one in diagnosis.findings if one.kind == SUSPECT_HOST.name}
    pairs = (one.hosts for one in findings if len(one.hosts) > 1 and suspects.isdisjoint(one.hosts))
    counts = Counter(host for hosts in pairs for host in hosts)
    return [(host, count) for host, count in counts.most_common() if count > 1]


def _messages(findings: Sequence[Finding], diagnosis: Diagnosis) -> list[str]:
    kind, rest = findings[0].kind, []
    most = MAX_FAULTS_LISTED if findings[0].fault else MAX_ADVICE_LISTED
    if len(findings) > most and kind == SUSPECT_HOST.name:
        hosts = ", ".join(one.hosts[0] for one in findings)
        return [f"These are the likely causes, each with most of its pairs bad: {hosts}."]
    if len(findings) > most and kind in _BAD_PAIRS:
        named = {host for one in diagnosis.findings if one.kind in _CAUSES for host in one.hosts}
        others = [one for one in findings if named.isdisjoint(one.hosts)]
        if explained := len(findings) - len(others):
            rest = [f"{explained:,} involve the hosts named above; --format json lists them."]
        findings = others
    if (more := len(findings) - most) > 0:
        rest.insert(0, f"And {more:,} more, which --format json lists.")
    return [*(one.message for one in findings[:most]), *rest]


def conclusion(diagnosis: Diagnosis) -> str:
    """Says that there is no fault only if some speed could be judged."""
    evidence, faults = diagnosis.evidence, len(diagnosis.faults)
    runs = evidence.results
    hosts = len({host for run in runs for host in run.hosts})
    tested = {pair.ends: pair for one in evidence.sets for pair in one.pairs if pair.largest}
    compared = {pair.ends for one in evidence.sets for pair in one.shares}
    is_judged = compared or any(one.outcome == "met" or one.is_fault for one in evidence.judgments)
    is_judged = is_judged or bool(compared_hosts(evidence))
    where = counted(len(runs), "run") + (f" on {counted(hosts, 'host')}" if hosts else "")
    sentences = [f"{counted(faults, 'fault') if faults else 'No fault'} found in {where}."]
    # More measurements would add nothing to a known cause, or to a job's log.
    settled = explained_ids(diagnosis.findings) | {
        one.run_id for one in runs if isinstance(one, Snapshot)
    }
    if settled.issuperset(run.run_id for run in runs):
        return sentences[0]
    if not (faults or is_judged):
        sentences = [f"There is no baseline to judge the speed of {where}.", _checked(evidence)]
    if not faults and (
        doubted := {one.run for one in evidence.judgments if one.outcome == "below"}
    ):
        names = few(run.name for run in runs if run in doubted)
        sentences = [
            f"{counted(len(doubted), 'run')} fell short of a published figure for the same GPUs: "
            f"{names}. Whether that is a fault depends on your platform.",
            _checked(evidence),
        ]
    remarks = (one.text for one in evidence.judgments if one.is_asked and not one.is_fault)
    sentences += list(dict.fromkeys(remarks))[:MAX_ADVICE_LISTED]
    if compared:
        sentences.append(f"The bandwidth of {counted(len(compared), 'pair')} was checked.")
        if left := [pair.name for ends, pair in tested.items() if ends not in compared]:
            sentences.append(f"Not enough comparable pairs for: {few(left, 4, '; ')}.")
    elif not (is_judged or faults or any(one.is_asked for one in evidence.judgments)):
        sentences.append(
            "No link was checked: that needs --expect with a rate or a platform, commbench pairs "
            "on 3 hosts or more, or logs of several pairs of hosts."
        )
    on_gpus = [run for run in runs if run.world.backend in ("nccl", "rccl") and run.log]
    if on_gpus and not any(run.debug_lines for run in on_gpus):
        sentences.append("A log with NCCL_DEBUG=INFO would also show which paths NCCL uses.")
    kinds = {one.kind for one in diagnosis.faults}
    if len(compared) > 1 and kinds & _BAD_PAIRS and not kinds & _CAUSES:
        sentences.append("No single host explains the bad pairs.")
    if unfinished := sum(run.outcome in ("interrupted", "unfinished") for run in runs_among(runs)):
        sentences.append(f"{counted(unfinished, 'run')} did not finish, so cases may be missing.")
    return " ".join(sentences)


def _checked(evidence: Evidence) -> str:
    runs = evidence.results
    rows = [row for run in runs_among(runs) for row in summarize_run(run)]
    shows_waiting = any(job.steps > 1 and "wait_s" in step_times(job) for job in evidence.jobs)
    checks = {
        "failed tests": True,
        "wrong results": any(row.checked for row in rows),
        "stragglers": shows_waiting or any(row.skew_s is not None for row in rows),
        "busy hosts": any(row.busy_share is not None for row in rows),
        "differences between hosts": any(len(run.hosts) > 1 for run in runs),
        "NCCL's paths": any(run.debug_lines for run in runs),
    }
    return f"The results were checked for {listed(list(filter(checks.get, checks)))}."


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines = []
    for section in sections(diagnosis):
        lines.append(section.title if section.fault else f"Advice: {section.title}")
        lines += [line for text in section.messages for line in wrapped(f"  - {text}", "    ")]
        lines += [line for text in section.remarks for line in wrapped(f"  {text}", "  ")]
        lines.append("")
    return lines + wrapped(conclusion(diagnosis))
