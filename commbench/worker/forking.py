"""Imports torch once, and forks the local workers. `launch/forking.py` is the parent's side."""

import gc
import json
import os
import sys
import time
from importlib import import_module

import psutil

from commbench.core.discovery import modules_of
from commbench.core.registry import benchmarks
from commbench.launch.commands import Fork

_POLL_INTERVAL_S = 0.002


def read_fork(argument: str) -> Fork:
    return Fork(*json.loads(argument))


def import_shared(fork: Fork) -> bool:
    """Returns whether a fork can use the modules. If not, each worker imports them itself."""
    try:
        import_module("commbench.worker.rank_runner")
        for name in fork.benchmarks:
            next(modules_of(benchmarks()[name].case, "workload"))
    except Exception:
        # The workers meet the same error, and report it.
        return False
    # Threads do not survive a fork. A GPU's driver starts some when it is initialized.
    return bool(psutil.Process().num_threads() == 1)


def fork_workers(fork: Fork, shares_imports: bool) -> int:
    """Returns in each worker, with its socket's descriptor. This process exits."""
    sys.stdout.flush()
    # Collections would otherwise copy every page that holds an imported object.
    gc.freeze()
    forker_pid, pids = os.getpid(), []
    for rank, socket_fd in enumerate(fork.socket_fds):
        if pid := os.fork():
            pids.append(pid)
            continue
        _become_worker(fork, rank, forker_pid)
        if not shares_imports:
            os.execv(sys.executable, [*sys.orig_argv[:-2], str(socket_fd)])
        _reseed()
        return socket_fd
    os.write(fork.pid_fd, " ".join(map(str, pids)).encode())
    os._exit(0)


def _become_worker(fork: Fork, rank: int, forker_pid: int) -> None:
    for stream in (sys.stdout, sys.stderr) if fork.output_fds else ():
        os.dup2(fork.output_fds[rank], stream.fileno())
    for fd in {fork.pid_fd, *fork.socket_fds, *fork.output_fds} - {fork.socket_fds[rank]}:
        os.close(fd)
    # Until the parent adopts it, a worker can be stopped only through the forker's process group.
    while os.getppid() == forker_pid:
        time.sleep(_POLL_INTERVAL_S)
    os.setsid()


def _reseed() -> None:
    """Separate processes would not share their random numbers."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()
