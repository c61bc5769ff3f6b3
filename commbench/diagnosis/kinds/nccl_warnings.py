"""The failures that a log explains, and the other warnings of NCCL."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commbench.core.grouping import group_by
from commbench.core.nccl_debug import DebugLine
from commbench.core.results import Result, Run
from commbench.diagnosis.evidence import Evidence, latest
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.known_errors import Warned, first_errors, warnings_of
from commbench.diagnosis.nccl_errors import CANNOT_CONNECT
from commbench.diagnosis.nccl_setup import crosses_hosts, host_setups
from commbench.jobs.hangs.explanation import explain
from commbench.jobs.hangs.record import Snapshot
from commbench.text.wording import counted, few, joined

NCCL_ERROR = Kind(
    "nccl-error",
    "NCCL's errors and warnings",
    1,
    "commbench does not know this warning. Search NCCL's source and issues for it.",
    explains_failure=True,
)
_CARD = re.compile(r"(?:hca |on dev |NET/IB ?: )(\w+_\w+|(?:mlx|rocep|ibp|rdmap)\w+)")
_PEER = re.compile(r"(?:peer|[Cc]onnect to) \[?([\w.:-]+?)\]?(?:%\S+?)?<[0-9]+>")
_OWN_ADDRESS = re.compile(r"(?:Bootstrap ?: Using (?:\[0\])?|OOB )([^\s:]+):(\S+?)(?:%\S+?)?<")
_ENDED_FROM_OUTSIDE = re.compile("TIME LIMIT|Test timeout")


@dataclass(frozen=True)
class _Problem:
    result: Result
    # Problems with the same one become one finding.
    key: object
    text: str
    remedy: str | None
    fault: bool
    hosts: Sequence[str]
    ranks: Sequence[int] = ()


@NCCL_ERROR.in_cluster
def _warnings(evidence: Evidence) -> Findings:
    results = [*latest(evidence.runs), *evidence.snapshots]
    problems = (one for result in results for one in _problems(result))
    for first, *more in group_by(problems, lambda one: (one.key, one.fault)).values():
        hosts = [host for one in (first, *more) for host in one.hosts if host]
        text = f"In {first.result.name}: {first.text}"
        if more:
            text += f" It shows in {counted(len(more), 'more run')}"
            text += f", in all on {few(hosts, 12)}." if hosts else "."
        yield NCCL_ERROR.finding(
            text,
            *(one.result for one in (first, *more)),
            hosts=hosts,
            ranks=() if more else first.ranks,
            remedy=first.remedy,
            fault=first.fault,
        )


def _problems(result: Result) -> Iterator[_Problem]:
    errors, warnings = first_errors(result), warnings_of(result)
    has_cause = bool(
        errors
        or (isinstance(result, Snapshot) and (cause := explain(result)) and cause.kind != "hang")
    )
    if errors:
        yield _known(result, errors, fault=True, after=_what_followed(result, errors))
    setups = {one.host: one for one in host_setups(result)}
    for known, alike in group_by(warnings, lambda one: one.known).items():
        level = alike[0].level
        if level == "fallback":
            told = [one for one in alike if one.line.host in setups]
            if slow := [
                one for one in told if setups[one.line.host].tcp_line and crosses_hosts(result)
            ]:
                yield _known(result, slow, fault=True)
            elif not told:
                yield _known(result, alike, fault=False)
        elif level == "advice" or (known and level in ("error", "link") and not has_cause):
            yield _known(result, alike, fault=False)
    if errors:
        return
    if unknown := [one for one in warnings if one.level == "unknown"]:
        yield _unknown(result, unknown)
    elif hang := _hang_before_first_row(result):
        yield hang
    elif not (has_cause or _has_passed(result)):
        following = [one for one in warnings if one.level == "consequence"]
        yield from [_without_cause(result, following)] if following else []


def _has_passed(result: Result) -> bool:
    return isinstance(result, Run) and result.outcome == "complete"


def _owners(result: Result, line: DebugLine) -> dict[str, str]:
    """The other hosts that have the address of the line's peer, each with its interface."""
    peer, found = _PEER.search(line.text), {}
    for one in result.debug_lines if peer else ():
        own = _OWN_ADDRESS.search(one.text)
        if own and peer and own[2] == peer[1] and one.host != line.host:
            found[one.host] = own[1]
    return found


def _logged(result: Result, line: DebugLine) -> str:
    """Who printed it, about which card and peer."""
    who = joined(line.rank is not None and f"rank {line.rank}", line.host).replace(", ", " on ")
    card, peer = _CARD.search(line.text), _PEER.search(line.text)
    owners = few(_owners(result, line))
    details = joined(
        card and f"card {card[1]}", peer and f"peer {f'{owners} at ' if owners else ''}{peer[1]}"
    )
    return f"{who or 'a rank'}{details and f' ({details})'} logged {line.quoted}"


def _known(result: Result, alike: Sequence[Warned], fault: bool, after: str = "") -> _Problem:
    (known, line), hosts = (alike[0].known, alike[0].line), [one.line.host for one in alike]
    assert known
    text = f"{known.meaning}: {_logged(result, line)}."
    if others := [host for host in hosts if host and host != line.host]:
        text += f" So did {few(others, 8)}."
    if known is CANNOT_CONNECT and (owners := _owners(result, line)):
        text += f" That address is {few(f'{name} on {host}' for host, name in owners.items())}."
        hosts = [*owners, *hosts]
    elif common := _common_peer(result, alike):
        text += f" Most of them name the same peer, {common}, so start there."
    ranks = sorted({one.line.rank for one in alike if one.line.rank is not None})
    return _Problem(result, known, text + after, known.remedy, fault, hosts, ranks)


def _common_peer(result: Result, alike: Sequence[Warned]) -> str | None:
    peers = {
        (one.line.host, peer[1]): one.line for one in alike if (peer := _PEER.search(one.line.text))
    }
    for address, keys in group_by(peers, lambda key: key[1]).items():
        if len(keys) > max(1, len(peers) / 2):
            owners = few(_owners(result, peers[keys[0]]))
            return f"{owners} at {address}" if owners else address
    return None


def _what_followed(result: Result, errors: Sequence[Warned]) -> str:
    """A link that went down is named together with the transfer that it broke."""
    later = next((one for one in warnings_of(result) if one.level == "error"), None)
    if errors[0].level == "link" and later and later.known:
        return f" {later.known.meaning}: {_logged(result, later.line)}."
    return ""


def _unknown(result: Result, warnings: Sequence[Warned]) -> _Problem:
    """It may be harmless, so it is no fault by itself."""
    first = warnings[0].line
    key = re.sub(r"0x\w+|[0-9]+", "", first.text)
    alike = [one.line for one in warnings if re.sub(r"0x\w+|[0-9]+", "", one.line.text) == key]
    more = len(warnings) - len(alike)
    text = f"{_logged(result, first)}." + (
        f" {counted(more, 'other warning')} followed." if more else ""
    )
    return _Problem(result, key, text, None, False, [line.host for line in alike])


def _without_cause(result: Result, warnings: Sequence[Warned]) -> _Problem:
    line, known = warnings[0].line, warnings[0].known
    text = f"{known and known.meaning}: {_logged(result, line)}. The cause is not in this log."
    # NCCL can warn of this while a healthy job shuts down. An exception has no source file.
    fault = line.source is None
    return _Problem(result, known, text, "Read the output of the other hosts.", fault, [line.host])


def _hang_before_first_row(result: Result) -> _Problem | None:
    if not (isinstance(result, Run) and _ENDED_FROM_OUTSIDE.search(result.outcome_reason or "")):
        return None
    if any(one.case.size_bytes for one in result.results):
        return None
    remedy = (
        "Check NCCL_SOCKET_IFNAME, the firewall and NCCL_IB_GID_INDEX, and then each host alone."
    )
    if len(result.hosts) == 1:
        remedy = (
            "Try NCCL_P2P_DISABLE=1. If that helps, turn off PCIe ACS, and turn the IOMMU off or "
            "to passthrough."
        )
    text = (
        "The test printed no row until it was ended, so it probably hung in its first collective: "
        f'"{result.outcome_reason}".'
    )
    return _Problem(result, remedy, text, remedy, True, result.hosts)
