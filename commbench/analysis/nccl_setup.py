"""Which paths NCCL used in a run, and what is wrong with them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from commbench.analysis.findings import Finding, run_name
from commbench.core.grouping import group_by
from commbench.core.nccl_debug import NETWORK, PEER_TO_PEER, SHARED_MEMORY, SOCKET, DebugLine
from commbench.core.results import Run
from commbench.text.wording import counted, few, joined

SOCKET_FALLBACK, GPUDIRECT_OFF, P2P_OFF = "socket-fallback", "gpudirect-off", "p2p-off"
MISSING_NICS = "missing-nics"
_TCP_PROVIDERS = {"tcp", "sockets"}
# GPUs that are sold with NVLink or its like, and with GPUDirect RDMA.
_TRAINING_GPU = re.compile(
    r"(?!.*PCIe).*\b(?:[AH][18]00|G?[HB][1-3]00|H20|V100|MI[2-4][0-9]{2}X?)\b", re.I
)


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
        """The line that shows that its network is TCP."""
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
    def properties(self) -> dict[str, str | None]:
        """As `compare` lists them."""
        local = (name for name in (PEER_TO_PEER, SHARED_MEMORY) if self.channels(name))
        networks = self.facts("network") or [n.split("/")[1] for n in self.channels(f"{NETWORK}/")]
        return {
            "NCCL's network": few(networks),
            "NCCL's plugin": few([*self.facts("plugin"), *self.facts("provider")]),
            "GPUDirect RDMA": {True: "on", False: "off", None: None}[self.has_gpudirect],
            "network cards per host": str(len(self.cards) or ""),
            "NCCL within a host": " and ".join(local),
        }


def host_setups(run: Run) -> list[HostSetup]:
    lines = (line for rank in run.ranks for line in rank.nccl_lines or ())
    return [HostSetup(*item) for item in group_by(lines, lambda line: line.host).items()]


def setup_line(run: Run) -> str | None:
    hosts = host_setups(run)
    texts = (
        "network {}",
        "plugin {}",
        "GPUDirect RDMA {}",
        "cards per host {}",
        "{} within a host",
    )
    values = zip(*(host.properties.values() for host in hosts), strict=True)
    parts = [
        text.format(shown)
        for text, own in zip(texts, values, strict=False)
        if (shown := few(filter(None, own), separator=" or "))
    ]
    settings = few((f"{name}={text}" for one in hosts for name, text in one.settings.items()), 4)
    return f"NCCL: {joined(*parts, settings)}" if parts or settings else None


def setup_findings(run: Run) -> Iterator[Finding]:
    if not (hosts := host_setups(run)):
        return
    checks = [_p2p_off]
    if len(run.hosts) > 1 or len(hosts) > 1 or any(one.channels(NETWORK) for one in hosts):
        checks += [_socket_fallback, _gpudirect_off, _missing_nics]
    yield from filter(None, (check(run, hosts) for check in checks))


def _finding(
    kind: str, run: Run, hosts: Sequence[HostSetup], text: str, remedy: str, fault: bool
) -> Finding:
    names = tuple(one.host for one in hosts)
    return Finding(kind, names, f"In {run_name(run)}, {text}.", remedy, fault, (run.run_id,))


def _where(hosts: Sequence[HostSetup]) -> str:
    return few(one.host for one in hosts)


def _set(hosts: Sequence[HostSetup], pattern: str) -> str:
    """Names the settings that can explain a finding."""
    settings = (item for one in hosts for item in one.settings.items())
    named = few(f"{name}={value}" for name, value in settings if re.fullmatch(pattern, name))
    return named and f", with {named}"


def _is_for_training(run: Run) -> bool:
    return _TRAINING_GPU.match(run.ranks[0].device_model) is not None


def _socket_fallback(run: Run, hosts: Sequence[HostSetup]) -> Finding | None:
    on_tcp = {line: one for one in hosts if (line := one.tcp_line)}
    if not on_tcp or (run.world.launcher is None and not run.is_imported):
        return None
    line, first = next(iter(on_tcp.items()))
    slow = list(on_tcp.values())
    interfaces = few(first.facts("interfaces"))
    text = f"NCCL uses TCP{interfaces and f' on {interfaces}'} on {_where(slow)}"
    text += f"{_set(slow, 'NCCL_(IB_DISABLE|IB_HCA|NET|NET_PLUGIN)')}: {line.quoted}"
    if missing := next(iter(first.facts("no cards").values()), None):
        text += f". It found no InfiniBand or RoCE device: {missing.quoted}"
    # The AWS plugin is installed only where there should be an EFA.
    has_better = any(one.cards or one.facts("provider") for one in hosts)
    remedy = (
        "Check that ibv_devinfo or fi_info lists the cards inside the job's container, that "
        "/dev/infiniband and libibverbs are there, and NCCL_IB_DISABLE and NCCL_IB_HCA."
    )
    if not has_better:
        remedy = f"On a cluster with only Ethernet, this is expected. Otherwise: {remedy}"
    return _finding(SOCKET_FALLBACK, run, slow, text, remedy, has_better)


def _gpudirect_off(run: Run, hosts: Sequence[HostSetup]) -> Finding | None:
    if not (off := [one for one in hosts if one.has_gpudirect is False]):
        return None
    line, chosen = next(iter(off[0].channels(NETWORK).values())), _set(off, r"NCCL_NET_GDR_LEVEL")
    return _finding(
        GPUDIRECT_OFF,
        run,
        off,
        f"GPUDirect RDMA is off on {_where(off)}{chosen}, so data goes through main memory: "
        f"{line.quoted} lacks /GDRDMA",
        "Load nvidia-peermem or enable DMA-BUF, check NCCL_NET_GDR_LEVEL, and see in nvidia-smi "
        "topo -m whether each GPU shares a PCIe switch with its card. Consumer GPUs lack it.",
        any(one.has_gpudirect for one in hosts) or _is_for_training(run),
    )


def _p2p_off(run: Run, hosts: Sequence[HostSetup]) -> Finding | None:
    def evidence(host: HostSetup) -> DebugLine | None:
        disabled = host.facts("setting").get("NCCL_P2P_DISABLE set by environment to 1")
        # Hosts with several PCIe roots normally use both.
        if host.channels(PEER_TO_PEER):
            return None
        has_local_peer = sum(rank.host == host.host for rank in run.ranks) > 1
        shared = host.channels(SHARED_MEMORY).values()
        return next(iter(shared), disabled if has_local_peer else None)

    if not (found := {line: one for one in hosts if (line := evidence(one))}):
        return None
    off = list(found.values())
    return _finding(
        P2P_OFF,
        run,
        off,
        f"the GPUs of {_where(off)} do not reach each other directly"
        f"{_set(off, 'NCCL_P2P_(DISABLE|LEVEL)')}: {next(iter(found)).quoted}",
        "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, let each rank see all GPUs of its host, and "
        "check nvidia-smi topo -m. Without NVLink, shared memory can be the intended path.",
        any(one.channels(PEER_TO_PEER) for one in hosts) or _is_for_training(run),
    )


def _missing_nics(run: Run, hosts: Sequence[HostSetup]) -> Finding | None:
    most = max(hosts, key=lambda one: len(one.cards))
    if not (short := [one for one in hosts if 0 < len(one.cards) < len(most.cards)]):
        return None
    counts = few(f"{one.host} uses {counted(len(one.cards), 'network card')}" for one in short)
    line = next(iter(short[0].facts("cards").values()))
    return _finding(
        MISSING_NICS,
        run,
        short,
        f"{counts}, and {most.host} uses {len(most.cards)}{_set(short, 'NCCL_IB_HCA')}: "
        f"{line.quoted}",
        "Compare ibstat on the hosts: NCCL skips a port that is down. Check NCCL_IB_HCA too.",
        True,
    )
