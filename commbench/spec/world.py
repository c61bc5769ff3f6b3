"""Settles ranks, backend, device and links from the options and the machine."""

from __future__ import annotations

from commbench.spec.errors import UsageError, check_range, choose
from commbench.spec.machine import Machine
from commbench.spec.options import RunOptions
from commbench.spec.plan import World
from commbench.spec.units import NATIVE, counted, parse_links

MAX_LOCAL_RANKS = 256
DEFAULT_EMULATED_LINK = "2.5gbit"


def resolve_world(options: RunOptions, machine: Machine) -> World:
    check_range("--ranks", options.ranks, 1, MAX_LOCAL_RANKS)
    check_range("--threads", options.threads, 1, 1024)
    backend = options.backend and choose("--backend", options.backend, ("gloo", "nccl"))
    device = options.device and choose("--device", options.device, ("cpu", "cuda"), {"gpu": "cuda"})
    if backend == "nccl" and device == "cpu":
        raise UsageError("--backend nccl runs on GPUs only; with --device cpu use --backend gloo.")

    gpus = machine.gpus if machine.torch_has_cuda else 0
    if not gpus and (backend == "nccl" or device == "cuda"):
        flag = "--backend nccl" if backend == "nccl" else "--device cuda"
        cause = "the installed torch has no CUDA" if machine.gpus else "no CUDA GPU was found"
        raise UsageError(f"{flag} needs a GPU, but {cause}. Leave it out to use Gloo on the CPU.")

    on_cpu = device == "cpu" or (backend == "gloo" and not device)
    ranks = options.ranks or (gpus if gpus > 1 and not on_cpu else 2)
    backend = backend or ("nccl" if not on_cpu and ranks <= gpus else "gloo")
    device = device or ("cuda" if backend == "nccl" else "cpu")
    if backend == "nccl" and ranks > gpus:
        raise UsageError(
            f"NCCL needs a GPU for each rank: {ranks} ranks, {counted(gpus, 'GPU')}. "
            f"Use --ranks {gpus}, or share GPUs with --backend gloo --device cuda."
        )

    if options.pin and not machine.can_pin:
        raise UsageError("--pin needs Linux; leave it out here.")
    pin = machine.can_pin and device == "cpu" if options.pin is None else options.pin
    return World(backend, device, ranks, pin, options.threads)


def rough_speeds(world: World) -> tuple[float, float]:
    """Bytes and operations a second, for time budgets and the progress bar alone."""
    return (1.2e9, 5e10) if world.device == "cpu" else (5e10, 2e13)


def resolve_links(options: RunOptions, world: World, machine: Machine, overlap: bool) -> list[str]:
    obstacle = _pacing_obstacle(world, machine)
    if options.link is None:
        # On loopback the cores that compute also carry the traffic, so nothing can overlap.
        emulate = overlap and world.device == "cpu" and not obstacle
        return [NATIVE, DEFAULT_EMULATED_LINK] if emulate else [NATIVE]
    links = parse_links(options.link)
    if obstacle and links != [NATIVE]:
        raise UsageError(f"--link {links[-1]} cannot be emulated: {obstacle}. Use --link native.")
    return links


def _pacing_obstacle(world: World, machine: Machine) -> str | None:
    if world.backend != "gloo":
        return "NCCL's traffic does not pass through sockets that can be paced (Gloo's does)"
    if not machine.can_pace:
        return "pacing a connection needs a Linux kernel with SO_MAX_PACING_RATE"
    if world.world_size == 1:
        return "a single rank has no connection to pace"
    return None


def world_notes(world: World, machine: Machine) -> list[str]:
    notes = []
    if world.world_size == 1:
        notes.append("A single rank sends nothing: these times are the library's overhead alone.")
    if world.world_size * world.threads > machine.cores:
        notes.append(
            f"More ranks or threads than cores: {counted(world.world_size, 'rank')} x "
            f"{counted(world.threads, 'thread')} share {counted(machine.cores, 'core')}, "
            "so times include waiting for a core."
        )
    if world.device == "cuda" and world.world_size > machine.gpus:
        notes.append("Ranks share a GPU, so times include waiting for it.")
    if world.device == "cpu" and machine.gpus:
        if not machine.torch_has_cuda:
            fix = "the installed torch has no CUDA"
        elif machine.gpus == 1:
            fix = "NCCL needs one for each rank; --device cuda shares it through Gloo"
        else:
            fix = f"--backend nccl --ranks {machine.gpus} uses them all"
        notes.append(f"{counted(machine.gpus, 'GPU')} present but unused: {fix}.")
    return notes
