"""Messages between a process of the job and commbench, as files in a folder that both see."""

from __future__ import annotations

import json
import os
import time
from typing import Any

SETTINGS_VARIABLE = "COMMBENCH_JOB"
POLL_S, KILL_WAIT_S = 0.01, 5.0


class Channel:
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
        except FileNotFoundError:
            # commbench has ended, or runs on a host that does not share the folder.
            self.is_closed = True
        return path

    def ask(self, kind: str, **fields: Any) -> Any:
        path = self.send(kind, **fields) + ".reply"
        deadline = time.monotonic() + self.settings["timeout_s"]
        while not os.path.exists(path):
            if self.is_closed or time.monotonic() > deadline:
                raise TimeoutError("commbench did not answer")
            time.sleep(POLL_S)
        with open(path, encoding="utf-8") as file:
            return json.load(file)

    def await_kill(self) -> None:
        """commbench ends the whole job at once, so that a launcher reports no failure."""
        if not self.is_closed:
            time.sleep(KILL_WAIT_S)
