"""Resolves the ranks, backend, device and links from the options and the hosts' resources."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from commbench.core.backends import EXTRAS, check_extra
from commbench.core.device import CPU, GPU, PLATFORMS, VISIBLE_GPUS
from commbench.core.errors import UsageError, check_range
from commbench.core.units import MIB, NATIVE
from commbench.core.world import World
from commbench.host import private_network
from commbench.host.machine import Machine
from commbench.host.topology import Topology
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted, few, rank_list

MAX_LOCAL_RANKS = 256
DEFAULT_EMULATED_LINK = "2.5gbit"
LEAST_NCCL_CORES = 2
# What a process with torch takes. The system needs memory too.
RANK_BYTES, MEMORY_MARGIN = 170 * MIB, 1.5
_MORE_CORES = {
    "srun": "Under Slurm, ask for more, as with --cpus-per-task 8.",
    "mpirun": "Add --bind-to none to mpirun, or bind each rank to several cores.",
}


@dataclass(frozen=True)
class Resources:
    """The resources of a launcher's ranks or, with no topology, of this machine."""

    machine: Machine
    topology: Topology | None

    def all_have(self, has: Callable[[Machine], object]) -> bool:
        return not self.topology.lacking(has) if self.topology else bool(has(self.machine))

    def has_gpu_per_rank(self, ranks: int) -> bool:
        return not self.topology.sharing_a_gpu() if self.topology else ranks <= self.machine.gpus

    def hosts(self, world: World) -> list[str]:
        return self.topology.hosts if self.topology else [""] * world.world_size

    def ranks_and_cores(self, world: World) -> tuple[int, int]:
        """The number of ranks and of cores, on the most oversubscribed host."""
        return (
            self.topology.most_oversubscribed()
            if self.topology
            else (world.world_size, self.machine.cores)
        )

    def memory_share_bytes(self, world: World) -> float:
        if self.topology:
            return self.topology.memory_share_bytes()
        return self.machine.memory_bytes / world.world_size


def resolve_world(options: Mapping[str, Any], resources: Resources) -> World:
    machine, topology = resources.machine, resources.topology
    backend, device, pin = options["backend"], options["device"], options["pin"]
    (asked,) = options["ranks"] or [None]
    if topology:
        topology.check_interfaces()
    else:
        check_range("--ranks", asked, 1, MAX_LOCAL_RANKS)
    if backend == "nccl" and device == CPU:
        raise UsageError("--backend nccl runs on GPUs only; with --device cpu use --backend gloo.")

    if backend in EXTRAS:
        check_extra(backend, device, topology.launcher if topology else None)

    no_gpu = _why_no_gpu(resources)
    if no_gpu and (backend == "nccl" or device == GPU):
        flag = "--backend nccl" if backend == "nccl" else f"--device {GPU}"
        raise UsageError(f"{flag} needs a GPU, but {no_gpu}. Omit it to use Gloo on the CPU.")

    on_cpu = bool(no_gpu) or device == CPU or (backend not in (None, "nccl") and not device)
    local_ranks = asked or (machine.gpus if machine.gpus > 1 and not on_cpu else 2)
    ranks = len(topology.members) if topology else local_ranks
    backend = backend or ("nccl" if not on_cpu and resources.has_gpu_per_rank(ranks) else "gloo")
    device = device or (GPU if backend == "nccl" else CPU)
    if backend == "nccl" and not resources.has_gpu_per_rank(ranks):
        raise UsageError(
            f"NCCL needs a GPU for each rank: {_gpu_shortage(ranks, resources)}, "
            f"or share GPUs with --backend gloo --device {GPU}."
        )

    can_pin = resources.all_have(lambda one: one.can_pin)
    if pin and not can_pin:
        raise UsageError("--pin needs Linux; omit it here.")
    pin = can_pin and device == CPU if pin is None else pin
    return World(
        backend, device, ranks, pin, options["threads"], topology.launcher if topology else None
    )


def _driver_problem(resources: Resources) -> str | None:
    if not (topology := resources.topology):
        return resources.machine.gpu_problem
    if not (ranks := topology.lacking(lambda one: not one.gpu_problem)):
        return None
    hosts = few(topology.hosts[rank] for rank in ranks)
    return f"on {hosts}, {topology.members[ranks[0]].machine.gpu_problem}"


def _why_no_gpu(resources: Resources) -> str | None:
    if problem := _driver_problem(resources):
        return problem
    causes: dict[str, Callable[[Machine], object]] = {
        f"no {PLATFORMS} GPU was found": lambda one: one.gpus,
        f"the installed torch has no {PLATFORMS}": lambda one: one.torch_has_gpu,
    }
    for cause, has in causes.items():
        if not resources.all_have(has):
            topology = resources.topology
            return f"{cause} on {rank_list(topology.lacking(has))}" if topology else cause
    return None


def _gpu_shortage(ranks: int, resources: Resources) -> str:
    if (topology := resources.topology) is None:
        gpus = resources.machine.gpus
        return f"{ranks} ranks, {counted(gpus, 'GPU')}. Use --ranks {gpus}"
    sharing = topology.sharing_a_gpu()
    return (
        f"{rank_list(sharing)} would share one on {topology.hosts[sharing[0]]}. Start no more "
        f"ranks per host than it has GPUs, and check {VISIBLE_GPUS[0]}"
    )


def resolve_links(
    links: list[str] | None, world: World, resources: Resources, overlap: bool
) -> list[str]:
    obstacle = _pacing_obstacle(world, resources)
    if links is None:
        # On loopback the cores that compute also carry the traffic, so nothing can overlap.
        loopback = len(set(resources.hosts(world))) == 1
        emulate = overlap and world.on_cpu and loopback and not obstacle
        return [NATIVE, DEFAULT_EMULATED_LINK] if emulate else [NATIVE]
    if obstacle and links != [NATIVE]:
        raise UsageError(f"--link {links[-1]} cannot be emulated: {obstacle}. Use --link native.")
    return links


def _pacing_obstacle(world: World, resources: Resources) -> str | None:
    if world.backend != "gloo":
        return (
            f"only Gloo's sockets can be rate-limited, and the backend is {world.backend.upper()}"
        )
    if not resources.all_have(lambda one: one.can_pace):
        return "limiting a connection's rate needs a Linux kernel with SO_MAX_PACING_RATE"
    if world.world_size == 1:
        return "a single rank has no connection to limit"
    return None


def private_network_obstacle(world: World) -> str | None:
    if world.launcher:
        return "that needs ranks that commbench starts itself, without a launcher"
    return private_network.obstacle()


def world_notes(world: World, resources: Resources) -> list[str]:
    topology = resources.topology
    notes = topology.interface_notes() if topology else []
    if world.world_size == 1:
        notes.append("A single rank sends nothing: its transfers are the library's overhead alone.")
    ranks, cores = resources.ranks_and_cores(world)
    if ranks * world.threads > cores:
        notes.append(
            f"More ranks or threads than cores: {counted(ranks, 'rank')} x "
            f"{counted(world.threads, 'thread')} share {counted(cores, 'core')}, "
            "so times include waiting for a core."
        )
    if resources.memory_share_bytes(world) < RANK_BYTES * MEMORY_MARGIN:
        notes.append(
            f"The ranks alone take up to {format_bytes(world.world_size * RANK_BYTES)}, "
            f"and a host has {format_bytes(resources.machine.memory_bytes)} of memory. They may be "
            "killed; use fewer ranks."
        )
    if not world.on_cpu and not resources.has_gpu_per_rank(world.world_size):
        notes.append("Ranks share a GPU, so times include waiting for it.")
    gpus = len(set(topology.gpus) - {None}) if topology else resources.machine.gpus
    if problem := _driver_problem(resources):
        notes.append(f"This run measures CPUs, not GPUs: {problem}.")
    elif world.on_cpu and gpus and world.backend not in EXTRAS:
        notes.append(f"{counted(gpus, 'GPU')} present but unused: {_use_gpus(world, resources)}.")
    return notes + list(_nccl_notes(world, resources) if world.backend == "nccl" else ())


def _nccl_notes(world: World, resources: Resources) -> Iterator[str]:
    ranks, cores = resources.ranks_and_cores(world)
    if cores < LEAST_NCCL_CORES * ranks and world.world_size > 1:
        yield (
            f"A rank has fewer than {LEAST_NCCL_CORES} CPU cores ({counted(cores, 'core')} for "
            f"{counted(ranks, 'rank')}). NCCL's proxy thread polls on a core of its own, so times "
            f"will be too high. {_MORE_CORES.get(world.launcher or '', _MORE_CORES['srun'])}"
        )
    topology = resources.topology
    if topology and world.launcher == "srun" and (hidden := topology.with_hidden_gpus()):
        count = topology.hosts.count(topology.hosts[hidden[0]])
        yield (
            f"Slurm hides the other GPUs of their node from {rank_list(hidden)}, as "
            '--gpus-per-task does. NCCL then fails with "invalid device ordinal", or cannot use '
            f"NVLink. Use --ntasks-per-node {count} --gpus-per-node {count} instead."
        )


def _use_gpus(world: World, resources: Resources) -> str:
    gpus = resources.machine.gpus
    if cause := _why_no_gpu(resources):
        return cause
    if resources.topology is None:
        if gpus == 1:
            return f"NCCL needs one for each rank; --device {GPU} shares it through Gloo"
        return f"--backend nccl --ranks {gpus} uses them all"
    if resources.has_gpu_per_rank(world.world_size):
        return "--backend nccl uses them"
    return f"NCCL needs one for each rank, and {_gpu_shortage(world.world_size, resources)}"
