"""Who the ranks are, and what each gets of its host."""

from __future__ import annotations

import ipaddress
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from commbench.core.errors import UsageError
from commbench.core.machine import Machine
from commbench.core.text import counted, rank_list

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Member:
    """What a launcher's rank says of itself when it joins."""

    host: str
    machine: Machine
    # Containers can differ in network and still share a kernel's cores and memory.
    kernel: str
    network: str
    # What the launcher left this rank.
    cores: tuple[int, ...]
    gpu_ids: tuple[str, ...]
    interfaces: dict[str, tuple[str, ...]]
    # What the host's name resolves to, and the address by which it reached another rank.
    named_address: str | None
    used_address: str
    requested_interface: str | None
    versions: dict[str, str]

    @property
    def place(self) -> tuple[str, str, str]:
        return self.host, self.kernel, self.network

    def interface_of(self, address: str | None) -> str | None:
        return next((name for name, own in self.interfaces.items() if address in own), None)


@dataclass(frozen=True)
class Placement:
    """A rank's share of its host."""

    host: str
    # Its turn among the ranks that may use the same cores, and their number.
    core_index: int = 0
    ranks_on_cores: int = 1
    gpu_index: int = 0
    # The ranks that draw on the same main memory, and on the same GPU.
    ranks_on_host: int = 1
    ranks_on_gpu: int = 1
    # Gloo's interface.
    interface: str | None = None


def local_placement(host: str, interface: str, rank: int, ranks: int, gpus: int) -> Placement:
    gpus = max(gpus, 1)
    return Placement(host, rank, ranks, rank % gpus, ranks, -(-ranks // gpus), interface)


@dataclass(frozen=True)
class Topology:
    """The ranks of a launcher's job, in order."""

    launcher: str
    members: tuple[Member, ...]

    @cached_property
    def hosts(self) -> list[str]:
        """Each rank's host. Hosts that share a name are told apart by a number."""
        places = dict.fromkeys(member.place for member in self.members)
        namesakes = Counter(name for name, *_ in places)
        turns = _turns(name for name, *_ in places)
        names = {
            place: f"{place[0]}#{turn + 1}" if namesakes[place[0]] > 1 else place[0]
            for place, turn in zip(places, turns, strict=True)
        }
        return [names[member.place] for member in self.members]

    @property
    def spans_hosts(self) -> bool:
        return len(set(self.hosts)) > 1

    @cached_property
    def gpus(self) -> list[str | None]:
        """Each rank's GPU: ranks that see the same ones take them in turn."""
        turns = _turns(member.gpu_ids for member in self.members)
        return [
            member.gpu_ids[turn % len(member.gpu_ids)] if member.gpu_ids else None
            for member, turn in zip(self.members, turns, strict=True)
        ]

    def sharing_a_gpu(self) -> list[int]:
        """The ranks on the first GPU that has several."""
        by_gpu = ranks_by(self.gpus)
        return next((ranks for gpu, ranks in by_gpu.items() if gpu and len(ranks) > 1), [])

    def lacking(self, has: Callable[[Machine], object]) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if not has(member.machine)]

    def most_oversubscribed(self) -> tuple[int, int]:
        """The number of ranks and of cores, where ranks have the fewest cores each."""
        sharing: dict[tuple[str, frozenset[int]], int] = Counter(
            (member.kernel, frozenset(member.cores)) for member in self.members
        )
        by_kernel = defaultdict(list)
        for (kernel, cores), count in sharing.items():
            by_kernel[kernel].append((cores, count))
        crowds = [(count, len(cores)) for (_, cores), count in sharing.items()]
        for sets in by_kernel.values():
            crowds.append((sum(n for _, n in sets), len(frozenset().union(*(c for c, _ in sets)))))
        return max(crowds, key=lambda crowd: crowd[0] / crowd[1])

    def memory_share_bytes(self) -> float:
        sharers = Counter(member.kernel for member in self.members)
        return min(one.machine.memory_bytes / sharers[one.kernel] for one in self.members)

    @cached_property
    def placements(self) -> list[Placement]:
        bindings = [(member.kernel, member.cores) for member in self.members]
        on_cores, on_gpu = Counter(bindings), Counter(self.gpus)
        on_kernel = Counter(member.kernel for member in self.members)
        return [
            Placement(
                host,
                turn,
                on_cores[member.kernel, member.cores],
                member.gpu_ids.index(gpu) if gpu else 0,
                on_kernel[member.kernel],
                on_gpu[gpu],
                interface,
            )
            for member, host, turn, gpu, interface in zip(
                self.members, self.hosts, _turns(bindings), self.gpus, self._interfaces, strict=True
            )
        ]

    def interface_notes(self) -> list[str]:
        """Warns where Gloo, left to itself, would have listened where no other host can reach."""
        if not self.spans_hosts:
            return []
        ranks = [
            rank
            for rank, member in enumerate(self.members)
            if not member.requested_interface and not _reachable(member, member.named_address)
        ]
        if not ranks:
            return []
        member, placement = self.members[ranks[0]], self.placements[ranks[0]]
        others = len({self.hosts[rank] for rank in ranks}) - 1
        address = member.named_address
        named = f"loopback ({address})" if is_loopback(address) else "no address of its own"
        return [
            f"The host name {member.host} resolves to {named}"
            + f", as on {counted(others, 'other host')}" * bool(others)
            + f", so Gloo uses {placement.interface} there, by which the ranks met. To choose another, "
            f"and in your own jobs, set {INTERFACE_VARIABLE}, or correct /etc/hosts."
        ]

    @cached_property
    def _interfaces(self) -> list[str | None]:
        # A rank may have reached rank 0 over loopback, while a neighbour knows the way out.
        way_out = {
            member.place: member.interface_of(member.used_address)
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
                interfaces.append(way_out.get(member.place) or member.interface_of("127.0.0.1"))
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
                fault = "which is no interface with an address there"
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


def _turns(keys: Iterable[Hashable]) -> list[int]:
    """For each key, how many equal ones came before it."""
    seen: Counter[Hashable] = Counter()
    turns = []
    for key in keys:
        turns.append(seen[key])
        seen[key] += 1
    return turns


def ranks_by(values: Iterable[Key]) -> dict[Key, list[int]]:
    """The ranks that have each value."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return dict(ranks)


def differences(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """A sentence for each name whose value is not the same on all ranks."""
    sentences = []
    for name in sorted({name for of_rank in settings for name in of_rank}):
        by_value = ranks_by(of_rank.get(name, "unset") for of_rank in settings)
        if len(by_value) > 1:
            parts = [f"{value} on {rank_list(ranks)}" for value, ranks in by_value.items()]
            listed = "; ".join(parts[:4]) + "; ..." * (len(parts) > 4)
            sentences.append(f"Ranks differ in {name}: {listed}.")
    return sentences


def host_family(host: str, number: str = "") -> str:
    """The hosts of one cluster differ only in their numbers."""
    return re.sub("[0-9]+", number, host)
