"""Reads the lines of NCCL_DEBUG=INFO that say which paths NCCL uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from commbench.core.redaction import HIDDEN, redacted_text
from commbench.core.variables import performance_variables

SOCKET, PEER_TO_PEER, SHARED_MEMORY, NETWORK = "Socket", "P2P", "SHM", "NET"
MAX_LINES_PER_HOST = 64
# Host, process, thread and device. Launchers put their own text before it.
_PREFIX = re.compile(r"([A-Za-z0-9][\w.-]{0,80}):[0-9]+:[0-9]+ \[-?[0-9]+\] $")
_FACTS = {
    "network": re.compile(r"Using network (.+)"),
    "interfaces": re.compile(r"NET/Socket ?: Using ((?:\[[0-9]+\]\S+ ?)+)"),
    "provider": re.compile(r"NET/OFI Selected [Pp]rovider is (\w+)"),
    "plugin": re.compile(r"NET/Plugin ?: Loaded net plugin (.+?)(?: \(v[0-9]+\))?$"),
    "cards": re.compile(r"NET/IB ?: Using ((?:\[[0-9]+\]\S+ ?)+)"),
    "no cards": re.compile(r"(NET/IB ?: No device found|Failed to open libibverbs)"),
    "channel": re.compile(r"(?:Channel|Ring) [0-9/]+ ?: .* via (.+?)(?: comm 0x.*)?$"),
    "setting": re.compile(r"(\w+ set by environment to .*?)\.?$"),
}


@dataclass(frozen=True)
class DebugLine:
    host: str
    # What follows "NCCL INFO".
    text: str

    @cached_property
    def fact(self) -> tuple[str, str] | None:
        """Its kind and value. Lines with equal facts say the same."""
        for kind, pattern in _FACTS.items():
            if found := pattern.match(self.text):
                return kind, _VALUES.get(kind, str)(found[1].strip())
        return None

    @property
    def quoted(self) -> str:
        return f'"{self.text[:120]}"'


def _transport(text: str) -> str:
    """As in P2P, SHM, NET/IB or NET/IB/GDRDMA."""
    kind, *parts = (
        text.removeprefix("COLL").replace("direct shared memory", SHARED_MEMORY).split("/")
    )
    details = [*parts[:1], *filter("GDRDMA".__eq__, parts)] if kind == NETWORK else []
    return "/".join([kind, *details])


def _names(listed: str) -> str:
    return ",".join(re.findall(r"[\]+]([\w.-]+)", listed))


_VALUES = {"channel": _transport, "cards": _names, "interfaces": _names}


def debug_line(line: str) -> DebugLine | None:
    before, marker, text = line.partition("NCCL INFO ")
    if not (marker and (prefix := _PREFIX.search(before[-120:]))):
        return None
    found = DebugLine(prefix[1], text.strip())
    if not found.fact:
        return None
    name, is_setting, value = found.fact[1].partition(" set by environment to ")
    if is_setting and performance_variables({name: value}).get(name, HIDDEN) == HIDDEN:
        return None
    return replace(found, text=redacted_text(found.text))


def distinct(lines: Iterable[DebugLine]) -> tuple[DebugLine, ...]:
    """The first line for each fact about each host."""
    by_host: dict[str, dict[object, DebugLine]] = {}
    for line in lines:
        if len(own := by_host.setdefault(line.host, {})) < MAX_LINES_PER_HOST:
            own.setdefault(line.fact, line)
    return tuple(line for own in by_host.values() for line in own.values())
