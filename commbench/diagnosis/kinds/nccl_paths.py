"""What is wrong with the paths that NCCL chose."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.core.nccl_debug import NETWORK, PEER_TO_PEER, SHARED_MEMORY, DebugLine
from commbench.core.results import Result, Run
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.expectations import largest_rows
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.nccl_setup import HostSetup, crosses_hosts, host_setups
from commbench.text.wording import counted, few

# GPUs that are sold with NVLink or its like, and with GPUDirect RDMA.
_TRAINING_GPU = re.compile(
    r"(?!.*PCIe).*\b(?:[AH][18]00|G?[HB][1-3]00|H20|V100|MI[2-4][0-9]{2}X?)\b", re.I
)
# Hosts with these GPUs come with an RDMA network. Older ones are also rented with only Ethernet.
_RDMA_GPU = re.compile(
    r"(?!.*(?:PCIe|NVL\b)).*\b(?:H[18]00|G?B[1-3]00|H200|H20|MI[34][0-9]{2}X?)\b", re.I
)
# A faster test used NVLink between its hosts, whatever network NCCL chose.
MOST_TCP_GB_S = 100
SOCKET_FALLBACK = Kind(
    "socket-fallback",
    "NCCL uses TCP",
    11,
    "Check that ibv_devinfo or fi_info lists the cards inside the job's container, that "
    "/dev/infiniband and libibverbs are there, and NCCL_IB_DISABLE and NCCL_IB_HCA.",
)
GPUDIRECT_OFF = Kind(
    "gpudirect-off",
    "GPUDirect RDMA is off",
    12,
    "Load nvidia-peermem or enable DMA-BUF, check NCCL_NET_GDR_LEVEL, and see in nvidia-smi "
    "topo -m whether each GPU shares a PCIe switch with its card. Consumer GPUs lack it.",
)
P2P_OFF = Kind(
    "p2p-off",
    "GPU peer-to-peer is off",
    10,
    "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, let each rank see all GPUs of its host, and "
    "check nvidia-smi topo -m. Without NVLink, shared memory can be the intended path.",
)
MISSING_NICS = Kind(
    "missing-nics",
    "Missing network cards",
    13,
    "Compare ibstat on the hosts: NCCL skips a port that is down. Check NCCL_IB_HCA too.",
)


@dataclass(frozen=True)
class Problem:
    hosts: Sequence[HostSetup]
    text: str
    # False if the setup may be intended.
    is_certain: bool = True
    remedy: str | None = None


@dataclass(frozen=True)
class Cause:
    kind: Kind
    run: Result
    problem: Problem
    fault: bool
    # Whether it can explain why its run is slower than others.
    explains: bool


Check = Callable[[Result, Sequence[HostSetup]], Problem | None]
_CHECKS: dict[Kind, Check] = {}


def _check(kind: Kind) -> Callable[[Check], None]:
    kind.in_cluster(partial(_findings, kind))
    return partial(_CHECKS.__setitem__, kind)


@derived
def _causes(evidence: Evidence) -> list[Cause]:
    def problems(run: Result) -> list[tuple[Kind, Problem]]:
        hosts = host_setups(run)
        checks = sorted(_CHECKS.items(), key=lambda item: item[0].position) if hosts else []
        return [(kind, found) for kind, check in checks if (found := check(run, hosts))]

    by_run = {run: problems(run) for run in [*evidence.runs, *evidence.snapshots]}
    shares = [item for one in evidence.sets for item in one.shares.items()]
    slow = {pair.run for pair, share in shares if share.is_slow}
    below = {one.run for one in evidence.judgments if one.is_fault}
    # What healthy pairs have too does not explain why another pair is slower.
    in_healthy_pairs = {
        kind
        for pair, share in shares
        for kind, problem in by_run.get(pair.run, ())
        if not share.is_slow and any(one.host in pair.hosts for one in problem.hosts)
    }
    causes = []
    for run, found in by_run.items():
        for kind, problem in found:
            explains = run in below or kind not in in_healthy_pairs
            # What may be intended is a fault if the run is slower than it should be.
            fault = problem.is_certain or run in below or (explains and run in slow)
            causes.append(Cause(kind, run, problem, fault, explains))
    return causes


def _findings(kind: Kind, evidence: Evidence) -> Findings:
    """A cluster's logs repeat what is wrong with its setup, so one finding covers them all."""
    own = (one for one in _causes(evidence) if one.kind is kind)
    for fault, alike in group_by(own, lambda one: one.fault).items():
        (first, *more), runs = alike, (one.run for one in alike)
        hosts = [setup.host for one in alike for setup in one.problem.hosts]
        message = f"In {first.run.name}, {first.problem.text}."
        if more:
            message += f" It shows in {counted(len(more), 'more run')}, in all on {few(hosts, 12)}."
        yield kind.finding(message, *runs, hosts=hosts, remedy=first.problem.remedy, fault=fault)


@derived
def setup_remedies(evidence: Evidence) -> dict[Result | str, str]:
    """For the slow runs and hosts that NCCL's setup explains. Checking cables would not help."""
    remedies: dict[Result | str, str] = {}
    for one in (one for one in _causes(evidence) if one.explains):
        hosts = [setup.host for setup in one.problem.hosts if one.fault]
        remedy = f"Fix NCCL's setup first ({one.kind.name}), and measure again."
        remedies |= dict.fromkeys([one.run, *hosts], remedy)
    return remedies


def _where(hosts: Sequence[HostSetup]) -> str:
    return few(one.host for one in hosts)


def _set(hosts: Sequence[HostSetup], pattern: str) -> str:
    """Names the settings that can explain a finding."""
    settings = (item for one in hosts for item in one.settings.items())
    named = few(f"{name}={value}" for name, value in settings if re.fullmatch(pattern, name))
    return named and f", with {named}"


def has_rdma_gpus(run: Result) -> bool:
    return any(_RDMA_GPU.match(rank.device_model) for rank in run.ranks[:1])


def _is_for_training(run: Result) -> bool:
    return any(_TRAINING_GPU.match(rank.device_model) for rank in run.ranks[:1])


@_check(SOCKET_FALLBACK)
def _socket_fallback(run: Result, hosts: Sequence[HostSetup]) -> Problem | None:
    on_tcp = {line: one for one in hosts if (line := one.tcp_line)}
    is_local = isinstance(run, Run) and not (run.world.launcher or run.is_imported)
    if is_local or not (on_tcp and crosses_hosts(run)):
        return None
    rows = largest_rows(run).values() if isinstance(run, Run) else ()
    if not any(one.channels(NETWORK) for one in hosts) and any(
        row.busbw_gb_s > MOST_TCP_GB_S for row in rows
    ):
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
    has_better = has_better or has_rdma_gpus(run)
    remedy = (
        f"On a cluster with only Ethernet, this is expected. Otherwise: {SOCKET_FALLBACK.remedy}"
    )
    return Problem(slow, text, has_better, None if has_better else remedy)


@_check(GPUDIRECT_OFF)
def _gpudirect_off(run: Result, hosts: Sequence[HostSetup]) -> Problem | None:
    if not (off := [one for one in hosts if one.has_gpudirect is False]):
        return _gpudirect_partly_off(hosts)
    line, chosen = next(iter(off[0].channels(NETWORK).values())), _set(off, r"NCCL_NET_GDR_LEVEL")
    return Problem(
        off,
        f"GPUDirect RDMA is off on {_where(off)}{chosen}, so data goes through main memory: "
        f"{line.quoted} lacks /GDRDMA",
        any(one.has_gpudirect for one in hosts) or _is_for_training(run),
    )


def _gpudirect_partly_off(hosts: Sequence[HostSetup]) -> Problem | None:
    if not (lines := [line for one in hosts for line in one.sends_without_gpudirect]):
        return None
    gpus = few((f"GPU {line.device} of {line.host}" for line in lines), 8)
    return Problem(
        [one for one in hosts if one.sends_without_gpudirect],
        f"some channels of {gpus} send without GPUDirect RDMA: {lines[0].quoted} lacks /GDRDMA",
        is_certain=False,
        remedy=(
            "See in nvidia-smi topo -m whether that GPU shares a PCIe switch with a working card."
        ),
    )


@_check(P2P_OFF)
def _p2p_off(run: Result, hosts: Sequence[HostSetup]) -> Problem | None:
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
    return Problem(
        off,
        f"the GPUs of {_where(off)} do not reach each other directly"
        f"{_set(off, 'NCCL_P2P_(DISABLE|LEVEL)')}: {next(iter(found)).quoted}",
        any(one.channels(PEER_TO_PEER) for one in hosts) or _is_for_training(run),
    )


@_check(MISSING_NICS)
def _missing_nics(run: Result, hosts: Sequence[HostSetup]) -> Problem | None:
    most = max(hosts, key=lambda one: len(one.cards))
    if not (short := [one for one in hosts if 0 < len(one.cards) < len(most.cards)]):
        return None
    counts = few(f"{one.host} uses {counted(len(one.cards), 'network card')}" for one in short)
    line = next(iter(short[0].facts("cards").values()))
    return Problem(
        short,
        f"{counts}, and {most.host} uses {len(most.cards)}{_set(short, 'NCCL_IB_HCA')}: "
        f"{line.quoted}",
    )
