"""Reads NCCL's warnings, and the lines of NCCL_DEBUG=INFO that say which paths it uses."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from commbench.core.device import cuda_version
from commbench.core.redaction import HIDDEN, redacted_text
from commbench.core.variables import performance_variables

SOCKET, PEER_TO_PEER, SHARED_MEMORY, NETWORK = "Socket", "P2P", "SHM", "NET"
# NVLink between hosts.
ACROSS_HOSTS = "P2P/MNNVL"
MAX_LINES_PER_HOST, MAX_WARNINGS_PER_HOST, MAX_QUOTED = 64, 24, 240
# Launchers put their own text before this. A warning also has its time and its source.
_PREFIX = re.compile(
    r"(?:\[(?P<time>[0-9-]{10} [0-9:.]{8,18})\] )?(?<![\w.-])(?P<host>[\w.-]{0,100}):"
    r"(?P<pid>[0-9]{1,10})"
    r":[0-9]+ \[(?P<device>-?[0-9]{1,10})\] (?:NCCL INFO |(?P<source>(?:"
    r"(?!NCCL ).){0,200}?) ?NCCL (?:WARN|ATTN) )"
    r"|(?:(?P<bare>\S{1,200}:[0-9]+) |^\s*)NCCL WARN "
)
# Each must show that its line is whole, since other output can cut a line anywhere.
_FACTS = {
    "network": re.compile(r"Using network (.+)"),
    "interfaces": re.compile(r"NET/Socket ?: Using ((?:\[[0-9]+\]\S+ ?)+)"),
    "provider": re.compile(r"NET/OFI Selected [Pp]rovider is (\w+)"),
    "plugin": re.compile(r"NET/Plugin ?: Loaded net plugin (.+?)(?: \(v[0-9]+\))?$"),
    "cards": re.compile(r"NET/IB ?: Using ((?:\[[0-9]+\]\S+ ?)+)(?:\[RO\](?:;|$)|; OOB)"),
    "no cards": re.compile(r"(NET/IB ?: No device found|Failed to open libibverbs)"),
    "channel": re.compile(
        r"(?:Channel|Ring) [0-9/]+ ?: .* via ((?:P2P|SHM)(?:/.*?)?|direct shared memory"
        r"|(?:COLL)?NET/[^/]+/[0-9]+(?:\([0-9]+\))?(?:/GDRDMA.*?|/Shared.*?)?)(?: comm 0x.*)?$"
    ),
    "setting": re.compile(r"(\w+ set by environment to .*?)\.?$"),
    "version": re.compile(r"[NR]CCL version ([0-9]+\.[0-9]+\.[0-9]+)[+-]"),
    "nvlink domain": re.compile(r"comm 0x\w+ rank [0-9]+ nRanks [0-9]+ nNodes (1) .* MNNVL 1$"),
    "driver": re.compile(r"cudaDriverVersion ([0-9]{5})$"),
    "bootstrap": re.compile(r"Bootstrap ?: Using (?:\[0\])?(\S+?)<[0-9]+>"),
}


@dataclass(frozen=True)
class DebugLine:
    # Empty if the log does not say.
    host: str
    # What follows "NCCL INFO" or "NCCL WARN".
    text: str
    device: int | None = None
    # Only a warning has these: its line's number, NCCL's source file, and its time.
    number: int | None = None
    source: str | None = None
    time: str | None = None
    # Of a warning that PyTorch quotes.
    rank: int | None = None

    @property
    def is_warning(self) -> bool:
        return self.number is not None

    @cached_property
    def fact(self) -> tuple[str, str] | None:
        """Its kind and value. Lines with equal facts say the same."""
        for kind, pattern in _FACTS.items():
            if found := pattern.match(self.text):
                return kind, _VALUES.get(kind, str)(found[1].strip())
        return None

    @property
    def sends(self) -> bool:
        return "[send]" in self.text

    @property
    def quoted(self) -> str:
        return f'"{self.text[: MAX_QUOTED if self.is_warning else 120]}"'


class PrintedLine(NamedTuple):
    line: DebugLine
    pid: str | None
    # What stands before it on its line.
    lead: str = ""


def _transport(text: str) -> str:
    """As in P2P, P2P/MNNVL, SHM, NET/IB or NET/IB/GDRDMA."""
    kind, *parts = (
        text.removeprefix("COLL").replace("direct shared memory", SHARED_MEMORY).split("/")
    )
    if text.startswith(ACROSS_HOSTS):
        return ACROSS_HOSTS
    details = [*parts[:1], *(["GDRDMA"] if "/GDRDMA" in text else [])] if kind == NETWORK else []
    return "/".join([kind, *details])


def _names(listed: str) -> str:
    return ",".join(re.findall(r"[\]+]([\w.-]+)", listed))


_VALUES = {"channel": _transport, "cards": _names, "interfaces": _names, "driver": cuda_version}


def printed_lines(line: str, number: int) -> Iterator[PrintedLine]:
    """Of NCCL's. A line that another has cut is left out, unless it is a warning."""
    prefixes = list(_PREFIX.finditer(line)) if "NCCL " in line else []
    for index, prefix in enumerate(prefixes, start=1):
        is_cut = index < len(prefixes)
        text = line[prefix.end() : prefixes[index].start() if is_cut else None].strip()
        found = DebugLine(
            prefix["host"] or "", text, int(prefix["device"]) if prefix["pid"] else None
        )
        if not prefix[0].endswith("INFO "):
            source = "/".join((prefix["source"] or prefix["bare"] or "").split("/")[-2:])
            found = replace(found, number=number, source=source, time=prefix["time"])
        if found.is_warning or not is_cut:
            yield PrintedLine(found, prefix["pid"], line[: prefix.start()][-80:])


def _key(line: DebugLine) -> object:
    if line.is_warning:
        # Addresses, sizes and the names of files differ between repeats of one warning.
        return re.sub(r"0x\w+|nccl-\w+|[0-9]{3,}", "", line.text)
    if line.fact and line.fact[1].startswith(f"{NETWORK}/") and line.fact[0] == "channel":
        is_odd = not line.fact[1].endswith(("GDRDMA", SOCKET))
        return line.fact, line.sends, line.device if is_odd else None
    return line.fact


def _is_kept(line: DebugLine) -> bool:
    if line.is_warning or not line.fact:
        return line.is_warning
    name, is_setting, value = line.fact[1].partition(" set by environment to ")
    return not is_setting or performance_variables({name: value}).get(name, HIDDEN) != HIDDEN


def distinct(lines: Iterable[DebugLine]) -> tuple[DebugLine, ...]:
    """The first line for each fact about each host, and its first warnings, with no secret."""
    by_host: dict[tuple[str, bool], dict[object, DebugLine]] = {}
    for line in lines:
        own = by_host.setdefault((line.host, line.is_warning), {})
        limit = MAX_WARNINGS_PER_HOST if line.is_warning else MAX_LINES_PER_HOST
        if len(own) < limit and (key := _key(line)) not in own and _is_kept(line):
            source = line.source and redacted_text(line.source)
            own[key] = replace(line, text=redacted_text(line.text), source=source)
    return tuple(line for own in by_host.values() for line in own.values())
