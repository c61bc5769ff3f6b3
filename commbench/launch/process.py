"""One local rank as a child process."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from commbench.spec.events import EVENT, Crashed, Event
from commbench.spec.job import JOB, Job
from commbench.spec.plan import Inspection, Plan, World

LOG_TAIL_BYTES = 4000


class RankProcess:
    def __init__(
        self, rank: int, task: Plan | Inspection, meeting_folder: Path, verbose: bool
    ) -> None:
        self.rank = rank
        self.name = f"Rank {rank}" if isinstance(task, Plan) else f"--model {task.name}"
        self.crash: Crashed | None = None
        self._unread = bytearray()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self.events_fd, write_fd = os.pipe()
        self._job = Job(task, rank, meeting_folder, write_fd)
        try:
            self._process = subprocess.Popen(
                # -P: a user's own torch.py or random.py in this folder must not be imported.
                [sys.executable, "-P", "-m", "commbench.worker"],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__ if verbose else self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[write_fd],
                env=_environment(task.world),
                # Ctrl-C then reaches the parent alone, which ends the ranks in good order.
                start_new_session=True,
            )
        finally:
            os.close(write_fd)

    def send_job(self) -> None:
        """Standard input stays open afterwards: the rank ends itself when it closes."""
        assert self._process.stdin is not None
        # A rank that has died already is reported by whoever watches it.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(JOB.dump_json(self._job) + b"\n")
            self._process.stdin.flush()

    def read_events(self) -> list[Event] | None:
        """The events that have arrived whole; None once the rank has ended."""
        data = os.read(self.events_fd, 1 << 16)
        if not data:
            self._process.wait()
            return None
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        events = [EVENT.validate_json(line) for line in lines]
        self.crash = next((event for event in events if isinstance(event, Crashed)), self.crash)
        return [event for event in events if not isinstance(event, Crashed)]

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def log_tail(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), LOG_TAIL_BYTES, max(size - LOG_TAIL_BYTES, 0))
        return tail.decode(errors="replace").strip()

    def kill(self) -> None:
        self._process.send_signal(signal.SIGKILL)

    def close(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()
        os.close(self.events_fd)
        self._log.close()


def _environment(world: World) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    threads = str(world.threads)
    environment = os.environ | {
        # A local run is never reachable from outside, whatever the shell has set.
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": "1",
    }
    if world.backend == "nccl":
        environment["NCCL_SOCKET_IFNAME"] = loopback
    # Ranks must find this very package, also where it was imported without being installed.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = [environment.get("PYTHONPATH"), str(home)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
