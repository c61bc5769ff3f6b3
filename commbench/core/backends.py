"""The communication backends, and what the optional ones need."""

import importlib.util
import shutil
import sys
from pathlib import Path

from commbench.core.device import GPU
from commbench.core.errors import UsageError

MPI, JAX = "mpi", "jax"
# The backends that are optional extras, and the package that each needs.
EXTRAS = {MPI: "mpi4py", JAX: "jax"}
BACKENDS = ("gloo", "nccl", *EXTRAS)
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
    if device == GPU:
        raise UsageError(f"--backend {backend} measures buffers in main memory; use --device cpu.")
    if backend == MPI and launcher is None and not find_mpiexec():
        raise UsageError(f"--backend mpi needs mpiexec, and found none. {MPI_LIBRARY_ADVICE}")
    if backend == MPI and launcher not in (None, "mpirun", "srun"):
        raise UsageError("--backend mpi needs ranks that mpirun or srun started, or local ones.")
