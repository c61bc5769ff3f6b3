"""Which paths NCCL used in a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.device import CUDA_DRIVER
from commbench.core.grouping import group_by
from commbench.core.nccl_debug import (
    ACROSS_HOSTS,
    NETWORK,
    PEER_TO_PEER,
    SHARED_MEMORY,
    SOCKET,
    DebugLine,
)
from commbench.core.results import Result
from commbench.text.wording import few, joined

_TCP_PROVIDERS = {"tcp", "sockets"}


@dataclass(frozen=True)
class HostSetup:
    host: str
    lines: Sequence[DebugLine]

    def facts(self, kind: str) -> dict[str, DebugLine]:
        return {one.fact[1]: one for one in self.lines if one.fact and one.fact[0] == kind}

    def channels(self, transport: str) -> dict[str, DebugLine]:
        found = self.facts("channel").items()
        return {name: line for name, line in found if name.startswith(transport)}

    @property
    def settings(self) -> dict[str, str]:
        parts = (text.partition(" set by environment to ") for text in self.facts("setting"))
        return {name: value for name, _, value in parts}

    @property
    def cards(self) -> set[str]:
        return {name for names in self.facts("cards") for name in names.split(",")}

    @property
    def tcp_line(self) -> DebugLine | None:
        """The line that shows that its data crosses TCP."""
        has_nvlink_peers = self.channels(ACROSS_HOSTS) or self.facts("nvlink domain")
        if has_nvlink_peers and not self.channels(NETWORK):
            return None
        providers = (one for name, one in self.facts("provider").items() if name in _TCP_PROVIDERS)
        sockets = self.channels(f"{NETWORK}/{SOCKET}").values()
        return next(iter([*providers, *sockets]), self.facts("network").get(SOCKET))

    @property
    def has_gpudirect(self) -> bool | None:
        """By the channels alone, because NCCL logs both Enabled and Disabled while it probes."""
        channels = self.channels(NETWORK)
        if self.tcp_line or not channels:
            return None
        return any(name.endswith("GDRDMA") for name in channels)

    @property
    def sends_without_gpudirect(self) -> list[DebugLine]:
        """Where its other sends have it. NCCL can use it for receives alone."""
        sends = [(one.fact[1], one) for one in self.lines if one.fact and one.sends]
        if not any(name.endswith("GDRDMA") for name, _ in sends):
            return []
        return [one for name, one in sends if name.startswith(NETWORK) and "GDRDMA" not in name]

    @property
    def properties(self) -> dict[str, str | None]:
        """As `compare` lists them."""
        local = (name for name in (PEER_TO_PEER, SHARED_MEMORY) if self.channels(name))
        networks = self.facts("network") or [n.split("/")[1] for n in self.channels(f"{NETWORK}/")]
        return {
            "NCCL's network": few(
                [*networks, *(["NVLink"] if self.channels(ACROSS_HOSTS) else [])]
            ),
            "NCCL's plugin": few([*self.facts("plugin"), *self.facts("provider")]),
            "GPUDirect RDMA": {True: "on", False: "off", None: None}[self.has_gpudirect],
            "network cards per host": str(len(self.cards) or ""),
            "NCCL within a host": " and ".join(local),
            CUDA_DRIVER: few(self.facts("driver")),
        }


def host_setups(run: Result) -> list[HostSetup]:
    lines = (line for line in run.debug_lines if line.host and line.fact)
    return [HostSetup(*item) for item in group_by(lines, lambda line: line.host).items()]


def setup_line(run: Result) -> str | None:
    hosts = host_setups(run)
    texts = (
        "network {}",
        "plugin {}",
        "GPUDirect RDMA {}",
        "cards per host {}",
        "{} within a host",
        "driver for CUDA {}",
    )
    values = zip(*(host.properties.values() for host in hosts), strict=True)
    parts = [
        text.format(shown)
        for text, own in zip(texts, values, strict=False)
        if (shown := few(filter(None, own), separator=" or "))
    ]
    settings = few((f"{name}={text}" for one in hosts for name, text in one.settings.items()), 4)
    return f"NCCL: {joined(*parts, settings)}" if parts or settings else None


def crosses_hosts(run: Result) -> bool:
    hosts = host_setups(run)
    return len(run.hosts) > 1 or len(hosts) > 1 or any(one.channels(NETWORK) for one in hosts)
