"""Stops a job without cutting a file short, and without running the script's signal handlers."""

import contextlib
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from commbench.core.redaction import redacted_text
from commbench.jobs.hook.commbench_hook import activity
from commbench.jobs.hook.commbench_hook.writes import POLL_S, Routine, Wait
from commbench.jobs.running.process import JobProcess, descendants, is_alive, is_shell
from commbench.text.wording import few, printable

# Python's and PyTorch's helpers remove shared memory once the processes that they serve are gone.
_CLEANER = re.compile("resource_tracker|torch_shm_manager")
_SPAWNED = re.compile(r"multiprocessing\.(spawn|forkserver)")
# How long the cleaners, and the job's other processes, get to end by themselves.
CLEANERS_S, OTHERS_S = 10.0, 2.0
# A wait is mentioned once it has lasted this long.
MENTION_AFTER_S = 1.0


class Stopper:
    def __init__(self, job: JobProcess, inbox: Path, timeout_s: float) -> None:
        self._job, self._inbox, self._timeout_s = job, inbox, timeout_s
        self._routine = Routine()
        self._mentioned: set[str] = set()
        # What ranks on any host wait for. Those on other hosts cannot be seen from here.
        self.awaited_by_ranks: list[str] = []
        self.unfinished_files: list[str] = []
        self.unfinished_workers: list[str] = []

    def record_routine(self) -> None:
        self._routine.record(*self._activity())

    def _activity(self) -> tuple[list[activity.BusyTask], list[activity.OpenFile]]:
        family = self._job.family()
        others = sorted(one.pid for one in family - self._job.scripts() - self._job.launchers())
        return list(activity.busy_processes(others)), self._files(family)

    def _files(self, processes: Iterable[psutil.Process]) -> list[activity.OpenFile]:
        files = activity.open_files(one.pid for one in processes)
        return [one for one in files if not Path(one.path).is_relative_to(self._inbox.resolve())]

    def freeze_when_idle(self, ranks_are_ready: Callable[[float], bool]) -> None:
        """`ranks_are_ready` gets the time since the wait began."""
        wait = Wait(self._routine, self._timeout_s)
        try:
            while True:
                waited_s = time.time() - wait.began_at
                is_ready = ranks_are_ready(waited_s)
                if wait.is_over(*self._activity()) and is_ready:
                    # A write may begin at any moment, so look again while nothing can run.
                    frozen = self.freeze()
                    is_writing = wait.files_in_progress(self._files(frozen))
                    if not is_writing and ranks_are_ready(waited_s):
                        return
                    _signal(frozen, signal.SIGCONT)
                if waited_s > MENTION_AFTER_S:
                    self._mention([*wait.awaited, *self.awaited_by_ranks])
                time.sleep(POLL_S)
        except KeyboardInterrupt:
            self.unfinished_files += (one for one in self.awaited_by_ranks if one.startswith("/"))
            raise
        finally:
            self.unfinished_files += wait.unfinished_files
            self.unfinished_workers += wait.unfinished_workers

    def _mention(self, names: list[str]) -> None:
        """After the first time only files, because a script's processes come and go."""
        fresh = [name for name in names if name not in self._mentioned]
        files = [name for name in fresh if name.startswith("/")]
        workers = [] if self._mentioned else [redacted_text(n) for n in fresh if n not in files]
        if fresh := files + workers:
            advice = "" if self._mentioned else " Ctrl-C stops the job at once."
            print(printable(f"Waiting for {few(fresh)} to finish.{advice}"), file=sys.stderr)
            self._mentioned.update(fresh)

    def freeze(self) -> set[psutil.Process]:
        """A frozen process cannot report the others' deaths, or start more."""
        frozen: set[psutil.Process] = set()
        while fresh := self._job.family() - frozen:
            frozen |= fresh
            _signal(fresh, signal.SIGSTOP)
        _await(lambda: all(map(_is_still, frozen)), 1.0)
        return frozen

    def end_scripts(self) -> None:
        """The job's other processes get time to clean up, such as srun's helper and tee."""
        frozen, scripts, launchers = self.freeze(), self._job.scripts(), self._job.launchers()
        commands = set(map(_command_of, scripts))
        # Another program, such as gzip on a pipe, finishes its file once its input ends.
        copies = {
            one
            for one in descendants(scripts)
            if _command_of(one) in commands or _SPAWNED.search(_command_of(one))
        }
        _signal(scripts | copies, signal.SIGKILL)
        for launcher in launchers:
            with contextlib.suppress(psutil.Error):
                launcher.send_signal(_ending_signal(launcher))
        _signal(sorted(frozen, key=lambda one: one.pid), signal.SIGCONT)

    def end_others(self) -> None:
        """Parents go first, since a helper may wait for its parent's end to do its work."""
        try:
            _await(lambda: not any(map(_is_cleaner, self._job.family())), CLEANERS_S)
            for _ in range(3):
                if _await(lambda: not self._job.family(), OTHERS_S):
                    return
                self.freeze_when_idle(lambda waited_s: True)
                family = self._job.family()
                _signal(family - descendants(family), signal.SIGKILL)
                _signal(family, signal.SIGCONT)
        finally:
            _signal(self.freeze(), signal.SIGKILL)
            _await(lambda: not self._job.family(), OTHERS_S)
            self._job.exit_code()


def _ending_signal(launcher: psutil.Process) -> signal.Signals:
    if is_shell(launcher):
        # No script traps this one. Bash runs its EXIT trap, and not the script's next line.
        return signal.SIGVTALRM
    # mpirun and srun clean up on SIGTERM. A Python program could be the user's, and save.
    return signal.SIGKILL if "python" in Path(launcher.exe()).name else signal.SIGTERM


def _signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _command_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _is_cleaner(process: psutil.Process) -> bool:
    return bool(_CLEANER.search(_command_of(process)))


def _is_still(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED or not is_alive(process)
    return True


def _await(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return holds
