"""The ranks of a job: their hosts, and each rank's share of its host."""

import ipaddress
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from commbench.core.errors import UsageError
from commbench.core.grouping import group_by, ranks_by
from commbench.host.gpus import Gpu
from commbench.host.machine import Machine
from commbench.text.wording import counted, few, rank_list

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class Member:
    """What a launcher's rank reports about itself when it joins."""

    host: str
    machine: Machine
    # Containers can differ in network and still share a kernel's cores and memory.
    kernel: str
    network: str
    # The cores and GPUs that the launcher gave this rank.
    cores: tuple[int, ...]
    gpus: tuple[Gpu, ...]
    interfaces: dict[str, tuple[str, ...]]
    # What the host's name resolves to, and the address by which it reached another rank.
    named_address: str | None
    used_address: str
    requested_interface: str | None
    versions: dict[str, str]

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.host, self.kernel, self.network

    def interface_of(self, address: str | None) -> str | None:
        return next((name for name, own in self.interfaces.items() if address in own), None)


@dataclass(frozen=True)
class Placement:
    """A rank's share of its host."""

    host: str
    # Its index among the ranks that may use the same cores, and their number.
    core_index: int = 0
    ranks_on_cores: int = 1
    gpu_index: int = 0
    # The number of ranks that share its main memory, and its GPU.
    ranks_on_host: int = 1
    ranks_on_gpu: int = 1
    # Gloo's interface.
    interface: str | None = None
    # The cores that those ranks share; empty for all that this rank has.
    cores: tuple[int, ...] = ()


def local_placements(
    host: str, interface: str, ranks: int, cores: Sequence[int], gpus: Sequence[Gpu]
) -> list[Placement]:
    """`gpus` is empty for ranks on the CPU."""
    count = max(len(gpus), 1)
    near = [_near(gpus[rank % count] if gpus else None, cores) for rank in range(ranks)]
    return [
        Placement(
            host, index, near.count(own), rank % count, ranks, -(-ranks // count), interface, own
        )
        for rank, (own, index) in enumerate(zip(near, _occurrences(near), strict=True))
    ]


def _near(gpu: Gpu | None, cores: Sequence[int]) -> tuple[int, ...]:
    """Those of `cores` on the GPU's NUMA node, or all if there are none."""
    return tuple(core for core in cores if gpu and core in gpu.cores) or tuple(cores)


@dataclass(frozen=True)
class Topology:
    """The ranks of a launcher's job, in order."""

    launcher: str
    members: tuple[Member, ...]

    @cached_property
    def hosts(self) -> list[str]:
        """Each rank's host. Hosts with the same name get a numeric suffix."""
        identities = dict.fromkeys(member.identity for member in self.members)
        name_counts = Counter(name for name, *_ in identities)
        indices = _occurrences(name for name, *_ in identities)
        names = {
            identity: f"{identity[0]}#{index + 1}" if name_counts[identity[0]] > 1 else identity[0]
            for identity, index in zip(identities, indices, strict=True)
        }
        return [names[member.identity] for member in self.members]

    @property
    def spans_hosts(self) -> bool:
        return len(set(self.hosts)) > 1

    @cached_property
    def gpus(self) -> list[Gpu | None]:
        """Each rank's GPU. Ranks that see the same GPUs are assigned to them round-robin."""
        indices = _occurrences(member.gpus for member in self.members)
        return [
            member.gpus[index % len(member.gpus)] if member.gpus else None
            for member, index in zip(self.members, indices, strict=True)
        ]

    def sharing_a_gpu(self) -> list[int]:
        """The ranks on the first GPU that has several."""
        by_gpu = ranks_by(self.gpus)
        return next((ranks for gpu, ranks in by_gpu.items() if gpu and len(ranks) > 1), [])

    def lacking(self, has: Callable[[Machine], object]) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if not has(member.machine)]

    def most_oversubscribed(self) -> tuple[int, int]:
        """The number of ranks and of cores, on the host with the fewest cores per rank."""
        bindings = group_by(self.members, lambda one: (one.kernel, frozenset(one.cores)))
        kernels = group_by(self.members, lambda one: one.kernel)
        counts = (
            (len(members), len({core for one in members for core in one.cores}))
            for members in (*bindings.values(), *kernels.values())
        )
        return max(counts, key=lambda count: count[0] / count[1])

    def memory_share_bytes(self) -> float:
        sharers = Counter(member.kernel for member in self.members)
        return min(one.machine.memory_bytes / sharers[one.kernel] for one in self.members)

    def with_hidden_gpus(self) -> list[int]:
        """The ranks that cannot see the GPU of another rank on their host."""
        used: dict[str, set[Gpu | None]] = defaultdict(set)
        for host, gpu in zip(self.hosts, self.gpus, strict=True):
            used[host].add(gpu)
        seen = (set(member.gpus) for member in self.members)
        return [rank for rank, own in enumerate(seen) if used[self.hosts[rank]] - own]

    def placements(self, on_cpu: bool) -> list[Placement]:
        bindings = [
            (member.kernel, _near(None if on_cpu else gpu, member.cores))
            for member, gpu in zip(self.members, self.gpus, strict=True)
        ]
        indices, on_cores, on_gpu = _occurrences(bindings), Counter(bindings), Counter(self.gpus)
        on_kernel = Counter(member.kernel for member in self.members)
        return [
            Placement(
                self.hosts[rank],
                indices[rank],
                on_cores[bindings[rank]],
                member.gpus.index(gpu) if gpu else 0,
                on_kernel[member.kernel],
                on_gpu[gpu],
                self._interfaces[rank],
                bindings[rank][1],
            )
            for rank, (member, gpu) in enumerate(zip(self.members, self.gpus, strict=True))
        ]

    def interface_notes(self) -> list[str]:
        """Warns if Gloo would by default listen on an address that other hosts cannot reach."""
        ranks = [
            rank
            for rank, member in enumerate(self.members)
            if not member.requested_interface and not _reachable(member, member.named_address)
        ]
        if not (ranks and self.spans_hosts):
            return []
        member, interface = self.members[ranks[0]], self._interfaces[ranks[0]]
        address = member.named_address
        named = f"loopback ({address})" if is_loopback(address) else "no address of its own"
        if others := len({self.hosts[rank] for rank in ranks}) - 1:
            named += f", as on {counted(others, 'other host')}"
        return [
            f"The host name {member.host} resolves to {named}, so Gloo uses {interface} there, "
            "over which the ranks connected. To choose another interface, and in your own jobs, "
            f"set {INTERFACE_VARIABLE} or correct /etc/hosts."
        ]

    @cached_property
    def _interfaces(self) -> list[str | None]:
        # A rank may have reached rank 0 over loopback, while another on its host used the network.
        routes = {
            member.identity: member.interface_of(member.used_address)
            for member in self.members
            if _reachable(member, member.used_address)
        }
        interfaces: list[str | None] = []
        for member in self.members:
            if member.requested_interface:
                interfaces.append(member.requested_interface)
            elif not self.spans_hosts:
                interfaces.append(member.interface_of("127.0.0.1"))
            elif _reachable(member, member.named_address):
                interfaces.append(member.interface_of(member.named_address))
            else:
                interfaces.append(routes.get(member.identity) or member.interface_of("127.0.0.1"))
        return interfaces

    def check_interfaces(self) -> None:
        for rank, member in enumerate(self.members):
            if member.requested_interface:
                self._check_requested(rank, member.requested_interface.split(","))

    def _check_requested(self, rank: int, names: Sequence[str]) -> None:
        interfaces = self.members[rank].interfaces
        outward = [name for name, own in interfaces.items() if not all(map(is_loopback, own))]
        for name in names:
            if name not in interfaces:
                fault = "which does not exist there or has no address"
            elif name not in outward and self.spans_hosts:
                fault = "the loopback interface, which other hosts cannot reach"
            else:
                continue
            raise UsageError(
                f"{INTERFACE_VARIABLE} of rank {rank} on {self.hosts[rank]} names {name}, {fault}. "
                f"Leave it unset, or choose from: {', '.join(outward or interfaces)}."
            )


def is_loopback(address: str | None) -> bool:
    try:
        return ipaddress.ip_address(address or "").is_loopback
    except ValueError:
        return False


def _reachable(member: Member, address: str | None) -> bool:
    return not is_loopback(address) and member.interface_of(address) is not None


def _occurrences(keys: Iterable[Hashable]) -> list[int]:
    """For each key, how many equal ones came before it."""
    seen: Counter[Hashable] = Counter()
    indices = []
    for key in keys:
        indices.append(seen[key])
        seen[key] += 1
    return indices


def differing(settings: Sequence[Mapping[str, str]]) -> dict[str, dict[str, list[int]]]:
    """For each name whose value is not the same on all ranks, the ranks that have each value."""
    names = sorted({name for of_rank in settings for name in of_rank})
    by_name = {name: ranks_by([one.get(name, "unset") for one in settings]) for name in names}
    return {name: by_value for name, by_value in by_name.items() if len(by_value) > 1}


def differences(settings: Sequence[Mapping[str, str]]) -> list[str]:
    sentences = []
    for name, by_value in differing(settings).items():
        parts = (f"{value} on {rank_list(ranks)}" for value, ranks in by_value.items())
        sentences.append(f"Ranks differ in {name}: {few(parts, 4, '; ')}.")
    return sentences


def host_family(host: str, number: str = "") -> str:
    """The hosts of one cluster differ only in their numbers."""
    return re.sub("[0-9]+", number, host)
