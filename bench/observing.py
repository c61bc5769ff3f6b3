"""Runs the real command line, and compares a figure with its target."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

COMMBENCH = str(Path(sys.executable).with_name("commbench"))
TIMEOUT_S = 1800


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    least: float = -inf
    most: float = inf
    remark: str = ""

    @property
    def met(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        bounds = ((">=", self.least), ("<=", self.most))
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if abs(bound) < inf)
        outcome = ("met" if self.met else "MISSED") if target else ""
        figure = f"{self.name:<44} {self.value:>7.2f} {self.unit:<2}"
        return f"{figure}  {target:<13} {outcome:<6} {self.remark}".rstrip()


@dataclass(frozen=True)
class Observed:
    seconds: float
    first_progress_s: float
    # Of the largest process: the command, or one of its ranks.
    peak_gb: float


def observe(command: str, folder: Path, code: int = 0) -> Observed:
    started = time.monotonic()
    process = subprocess.Popen(
        [COMMBENCH, *command.split()], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    watchdog = threading.Timer(TIMEOUT_S, process.kill)
    watchdog.start()
    assert process.stderr is not None
    errors = process.stderr.readline()
    first_progress_s = time.monotonic() - started
    errors += process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    watchdog.cancel()
    if os.waitstatus_to_exitcode(status) != code:
        sys.exit(f"commbench {command} failed:\n{errors.decode()}")
    return Observed(time.monotonic() - started, first_progress_s, usage.ru_maxrss * 1024 / 1e9)


def stored_rows(folder: Path) -> Any:
    command = [COMMBENCH, "show", str(folder), "--format", "json"]
    return json.loads(subprocess.check_output(command, timeout=TIMEOUT_S))


def steal(row: Any) -> str:
    return f"steal {row['steal_share'] or 0:.1%}"


def measured_rows(command: str, folder: Path, env: dict[str, str] | None = None) -> Any:
    words = [COMMBENCH, *command.split(), "--out", "measured", "--format", "json"]
    quiet = subprocess.DEVNULL
    return json.loads(
        subprocess.check_output(words, cwd=folder, env=env, stderr=quiet, timeout=TIMEOUT_S)
    )
