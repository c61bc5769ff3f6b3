"""Starts local MPI ranks. Only mpiexec can start them, so the workers connect back to us."""

import contextlib
import socket
import time
from collections.abc import Sequence

from commbench.core.backends import find_mpiexec
from commbench.core.errors import RunError
from commbench.launch.commands import Start
from commbench.launch.event_loop import EventLoop
from commbench.launch.process import WORKER_COMMAND, Child, Worker, worker_environment

POLL_INTERVAL_S = 0.1
# With these, mpiexec would spread the ranks over a job's hosts, or act as a rank itself.
_OF_A_JOB = ("SLURM_", "PBS_", "LSB_", "PMI_", "PMIX_RANK", "OMPI_COMM_WORLD_")


def _defaults(loopback: str) -> dict[str, str]:
    """Disables binding and keeps traffic on loopback. The user's environment overrides these."""
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_oob_tcp_if_include": loopback,
        "OMPI_MCA_btl_tcp_if_include": loopback,
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "HYDRA_IFACE": loopback,
        "I_MPI_HYDRA_IFACE": loopback,
        "I_MPI_PIN": "0",
    }


def spawn_mpi_workers(starts: Sequence[Start], loop: EventLoop, verbose: bool) -> list[Worker]:
    first = starts[0]
    path = f"{first.store}/workers"
    own = {k: v for k, v in worker_environment(first).items() if not k.startswith(_OF_A_JOB)}
    command = [str(find_mpiexec()), "-n", str(len(starts)), *WORKER_COMMAND, path]
    clients: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(path)
        except OSError as error:
            raise RunError(f"Cannot listen at {path} ({error}). Set a shorter TMPDIR.") from None
        listener.listen(len(starts))
        listener.settimeout(POLL_INTERVAL_S)
        mpiexec = Child.start(command, _defaults(str(first.placement.interface)) | own, verbose)
        deadline = time.monotonic() + first.timeout_s
        try:
            while len(clients) < len(starts):
                if loop.signals:
                    raise KeyboardInterrupt
                if mpiexec.process.poll() is not None or time.monotonic() > deadline:
                    message = f"{command[0]} started {len(clients)} of {len(starts)} ranks."
                    raise RunError(message, mpiexec.output_tail())
                with contextlib.suppress(TimeoutError):
                    connection, _ = listener.accept()
                    # A worker sends its process id, and then nothing until it gets a command.
                    clients[int(connection.recv(64) or 0)] = connection
        except BaseException:
            for connection in clients.values():
                connection.close()
            mpiexec.close()
            raise
    return [
        Worker(start, loop, clients[pid], mpiexec, pid)
        for start, pid in zip(starts, sorted(clients), strict=True)
    ]
