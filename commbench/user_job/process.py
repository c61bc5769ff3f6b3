"""Starts the user's command, and ends every process that it started."""

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from commbench.core.errors import UsageError

STARTUP = Path(__file__).with_name("startup")
SETTINGS_VARIABLE = "COMMBENCH_JOB"
END_WAIT_S = 5.0


class JobProcess:
    def __init__(self, command: Sequence[str], settings: Mapping[str, Any], output: int) -> None:
        """The job's standard output goes to the descriptor `output`."""
        self._marker = json.dumps(settings)
        paths = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {SETTINGS_VARIABLE: self._marker, "PYTHONPATH": paths}
        try:
            self._process = subprocess.Popen(
                command,
                stdout=output,
                env=environment,
                # MPICH's launcher passes its ranks a descriptor.
                close_fds=False,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot run {command[0]}: {error.strerror}.") from None
        self._root = psutil.Process(self._process.pid)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        """With SIGKILL, because a script that handles SIGTERM might overwrite a checkpoint."""
        killed: set[psutil.Process] = set()
        # Stopping them all first keeps any from reporting the others' deaths, or forking anew.
        while fresh := [one for one in self._family() if one not in killed]:
            killed.update(fresh)
            for process in fresh:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
        for process in killed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(END_WAIT_S)
        psutil.wait_procs([one for one in killed if is_alive(one)], timeout=0.2)

    def _family(self) -> list[psutil.Process]:
        """A daemon is no longer a descendant, but still has this job's variable."""
        family = []
        with contextlib.suppress(psutil.Error):
            family = [self._root, *self._root.children(recursive=True)]
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_newer = process.create_time() >= self._root.create_time()
                if is_newer and process.environ().get(SETTINGS_VARIABLE) == self._marker:
                    family.append(process)
        return family


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
