"""The communication stacks and algorithms, and what each cannot do."""

from __future__ import annotations

import importlib.util
import shutil
import sys
from pathlib import Path

from commbench.core.collectives import COLLECTIVES, EXCHANGES
from commbench.core.errors import UsageError, choose
from commbench.core.plan import Case, World
from commbench.core.units import NATIVE, Listed, split_list

MPI, JAX, RING = "mpi", "jax", "ring"
ALGOS = (NATIVE, RING)
# The backends that are optional extras, and the package that each needs.
EXTRAS = {MPI: "mpi4py", JAX: "jax"}
BACKENDS = ("gloo", "nccl", *EXTRAS)
RING_COLLECTIVES = ("allreduce", "broadcast", "allgather", "reduce-scatter")
# With the reductions that XLA has for each.
_JAX_COLLECTIVES = {
    "allreduce": ("sum", "min", "max", "avg"),
    "reduce-scatter": ("sum",),
    **dict.fromkeys(("allgather", "alltoall", "sendrecv"), (None,)),
}
MPI_LIBRARY_ADVICE = "Install Open MPI or MPICH, or run: pip install mpich"


def find_mpiexec() -> str | None:
    """As mpi4py does with the library, this prefers the one in Python's own environment."""
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def check_extra(backend: str, device: str | None, launcher: str | None) -> None:
    if importlib.util.find_spec(EXTRAS[backend]) is None:
        raise UsageError(
            f"--backend {backend} needs {EXTRAS[backend]}. In commbench's folder, run: "
            f'pip install ".[{backend}]"'
        )
    if device == "cuda":
        raise UsageError(f"--backend {backend} measures buffers in main memory; use --device cpu.")
    if backend == MPI and launcher is None and not find_mpiexec():
        raise UsageError(f"--backend mpi needs mpiexec, and found none. {MPI_LIBRARY_ADVICE}")
    if backend == MPI and launcher not in (None, "mpirun", "srun"):
        raise UsageError("--backend mpi needs ranks that mpirun or srun started, or local ones.")


def parse_algos(listed: Listed | None) -> list[str]:
    items = split_list("--algo", NATIVE if listed is None else listed)
    chosen = {choose("--algo", item, ALGOS) for item in items}
    return [algo for algo in ALGOS if algo in chosen]


def check_supported(case: Case, world: World) -> None:
    if obstacle := _obstacle(case, world):
        raise UsageError(obstacle)


def _obstacle(case: Case, world: World) -> str | None:
    if case.benchmark == "sendrecv" and world.world_size == 1:
        return "sendrecv needs 2 ranks or more."
    point_to_point = case.benchmark in EXCHANGES or case.algo == RING
    if point_to_point and (world.backend, world.device) == ("gloo", "cuda"):
        return "Gloo cannot send from a GPU. Use --backend nccl, or --device cpu."
    if case.algo == RING and case.compute:
        return "--algo ring moves on only while it is awaited, so it cannot run beside --overlap."
    if world.backend == MPI and case.algo == NATIVE:
        if case.op == "avg":
            return "--op avg: MPI has no average. Use sum."
        if case.op and case.dtype in ("float16", "bfloat16"):
            return f"--dtype {case.dtype}: MPI cannot reduce it. Use float32, or --algo ring."
    return _jax_obstacle(case) if world.backend == JAX else None


def _jax_obstacle(case: Case) -> str | None:
    if case.benchmark not in _JAX_COLLECTIVES:
        return f"--backend jax: XLA has no {case.benchmark}. It has {', '.join(_JAX_COLLECTIVES)}."
    if case.op not in (ops := _JAX_COLLECTIVES[case.benchmark]):
        return f"--op {case.op}: XLA's {case.benchmark} has only {', '.join(map(str, ops))}."
    asked = {"--algo ring": case.algo == RING, "--overlap": case.compute, "--groups": case.groups}
    return next(
        (f"{flag} does not work with --backend jax." for flag in asked if asked[flag]), None
    )


def second_buffer_bytes(case: Case, world_size: int, backend: str) -> int:
    """Room beside the full buffer. MPI's and XLA's reductions put their result in another."""
    collective = COLLECTIVES[case.benchmark]
    if collective.second_buffer == "part":
        return case.size_bytes // case.ranks_in(world_size)
    out_of_place = collective.reduces and backend in EXTRAS
    return case.size_bytes * (collective.second_buffer == "full" or out_of_place)
