"""Formats a diagnosis as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commbench.analysis.findings import Finding, run_name
from commbench.analysis.summary import Summary, summarize_run
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.diagnosis.faults import FAILED_PAIR, SLOW_PAIR, Diagnosis
from commbench.diagnosis.suspects import SPLIT_NETWORK, SUSPECT_HOST
from commbench.text.wording import counted, few, listed, wrapped

MAX_FAULTS_LISTED, MAX_ADVICE_LISTED = 16, 8
_CAUSES = {SUSPECT_HOST, SPLIT_NETWORK}
_TITLES = {
    "socket-fallback": "NCCL uses TCP",
    "gpudirect-off": "GPUDirect RDMA is off",
    "p2p-off": "GPU peer-to-peer is off",
    "missing-nics": "Missing network cards",
    "ranks-alone": "Ranks that ran alone",
    "below-expected": "Less bandwidth than expected",
    "known-figure": "Published figures for these GPUs",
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
class FindingList:
    title: str
    fault: bool
    messages: list[str]
    remarks: list[str]


def sections(diagnosis: Diagnosis) -> Iterator[FindingList]:
    by_kind = group_by(diagnosis.findings, lambda finding: (finding.kind, finding.fault))
    for (kind, fault), findings in by_kind.items():
        messages = _messages(findings, diagnosis)
        remarks = [f"To try: {remedy}" for remedy in dict.fromkeys(one.remedy for one in findings)]
        if kind in (SLOW_PAIR, FAILED_PAIR) and (recurring := diagnosis.recurring(kind)):
            hosts = ", ".join(f"{host} ({count})" for host, count in recurring[:MAX_ADVICE_LISTED])
            remarks.insert(0, f"Hosts that recur among the {_TITLES[kind].lower()}: {hosts}.")
        yield FindingList(f"{_TITLES[kind]} ({len(findings)})", fault, messages, remarks)


def _messages(findings: Sequence[Finding], diagnosis: Diagnosis) -> list[str]:
    kind, rest = findings[0].kind, []
    most = MAX_FAULTS_LISTED if findings[0].fault else MAX_ADVICE_LISTED
    if len(findings) > most and kind == SUSPECT_HOST:
        hosts = ", ".join(one.hosts[0] for one in findings)
        return [f"These are the likely causes, each with most of its pairs bad: {hosts}."]
    if len(findings) > most and kind in (SLOW_PAIR, FAILED_PAIR):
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
    runs, faults = diagnosis.runs, len(diagnosis.faults)
    hosts = len({host for run in runs for host in run.hosts})
    tested = {pair.ends: pair for one in diagnosis.sets for pair in one.pairs if pair.largest}
    compared = {pair.ends for one in diagnosis.sets for pair in one.shares}
    is_judged = compared or any(one.is_conclusive for one in diagnosis.judgments)
    where = counted(len(runs), "run") + (f" on {counted(hosts, 'host')}" if hosts else "")
    sentences = [f"{counted(faults, 'fault') if faults else 'No fault'} found in {where}."]
    if not (faults or is_judged):
        sentences = [f"There is no baseline to judge the speed of {where}.", _checked(runs)]
    doubts = (one.finding for one in diagnosis.judgments if one.finding and one.is_doubtful)
    if not faults and (doubted := {one.run_ids[0] for one in doubts}):
        names = few(run_name(run) for run in runs if run.run_id in doubted)
        sentences = [
            f"{counted(len(doubted), 'run')} fell short of a published figure for the same GPUs: "
            f"{names}. Whether that is a fault depends on your platform.",
            _checked(runs),
        ]
    remarks = (one.remark for one in diagnosis.judgments if one.remark and not one.finding)
    sentences += list(dict.fromkeys(remarks))[:MAX_ADVICE_LISTED]
    if compared:
        sentences.append(f"The bandwidth of {counted(len(compared), 'pair')} was checked.")
        if left := [pair.name for ends, pair in tested.items() if ends not in compared]:
            sentences.append(f"Not enough comparable pairs for: {few(left, 4, '; ')}.")
    elif not is_judged:
        sentences.append(
            "No link was checked: that needs --expect with a rate or a platform, commbench pairs "
            "on 3 hosts or more, or logs of several pairs of hosts."
        )
    on_gpus = [run for run in runs if run.world.backend in ("nccl", "rccl") and run.log]
    if on_gpus and not any(rank.nccl_lines for run in on_gpus for rank in run.ranks):
        sentences.append("A log with NCCL_DEBUG=INFO would also show which paths NCCL uses.")
    kinds = {one.kind for one in diagnosis.faults}
    if len(compared) > 1 and kinds & {SLOW_PAIR, FAILED_PAIR} and not kinds & _CAUSES:
        sentences.append("No single host explains the bad pairs.")
    if unfinished := sum(run.outcome in ("interrupted", "unfinished") for run in runs):
        sentences.append(f"{counted(unfinished, 'run')} did not finish, so cases may be missing.")
    return " ".join(sentences)


def _checked(runs: Sequence[Run]) -> str:
    rows = [row for run in runs for row in summarize_run(run)]
    checks = {
        "failed tests": True,
        "wrong results": any(row.checked for row in rows),
        "stragglers": any(map(_can_show_straggler, rows)),
        "busy hosts": any(row.busy_share is not None for row in rows),
        "differences between hosts": any(len(run.hosts) > 1 for run in runs),
        "NCCL's paths": any(rank.nccl_lines for run in runs for rank in run.ranks),
    }
    return f"The results were checked for {listed(list(filter(checks.get, checks)))}."


def _can_show_straggler(row: Summary) -> bool:
    shows_waiting = row.value("wait_s") is not None and (row.value("steps") or 0) > 1
    return row.skew_s is not None or shows_waiting


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines = []
    for section in sections(diagnosis):
        lines.append(section.title if section.fault else f"Advice: {section.title}")
        lines += [line for text in section.messages for line in wrapped(f"  - {text}", "    ")]
        lines += [line for text in section.remarks for line in wrapped(f"  {text}", "  ")]
        lines.append("")
    return lines + wrapped(conclusion(diagnosis))
