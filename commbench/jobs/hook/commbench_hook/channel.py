"""Messages between a process of the job and commbench, as files in a folder that both see."""

from __future__ import annotations

import json
import os
import time
from typing import Any

SETTINGS_VARIABLE = "COMMBENCH_JOB"
# Set by a launcher's rank, so that the programs that it starts know that they are not ranks.
RANK_VARIABLE = "COMMBENCH_JOB_RANK_PID"
# commbench creates this file in the folder to have the ranks hold after their current step.
STOP_FILE = "stop"
POLL_S = 0.01


class FileChannel:
    def __init__(self) -> None:
        self.settings: dict[str, Any] = json.loads(os.environ[SETTINGS_VARIABLE])
        # Set once commbench needs nothing more of this process.
        self.is_closed = False

    def send(self, kind: str, **fields: Any) -> str:
        """Returns the message's path, without its suffix."""
        host, pid = os.uname().nodename, os.getpid()
        path = f"{self.settings['inbox']}/{time.time_ns()}-{pid}-{os.urandom(4).hex()}"
        try:
            with open(f"{path}.draft", "w", encoding="utf-8") as file:
                json.dump({"kind": kind, "host": host, "pid": pid, **fields}, file)
            os.rename(f"{path}.draft", f"{path}.message")
        except OSError:
            # commbench has ended, the disk is full, or this host does not share the folder.
            self.is_closed = True
        return path

    def ask(self, kind: str, **fields: Any) -> Any:
        path = self.send(kind, **fields) + ".reply"
        deadline = time.monotonic() + self.settings["timeout_s"]
        while not os.path.exists(path):
            if self.is_gone() or self.is_stopping() or time.monotonic() > deadline:
                raise TimeoutError("commbench did not answer")
            time.sleep(POLL_S)
        with open(path, encoding="utf-8") as file:
            return json.load(file)

    def is_gone(self) -> bool:
        return self.is_closed or not os.path.isdir(self.settings["inbox"])

    def is_stopping(self) -> bool:
        return os.path.exists(f"{self.settings['inbox']}/{STOP_FILE}")
