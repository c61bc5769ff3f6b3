"""Runs the real command line, and compares a figure with its target."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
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
    printed: bytes


def observe(command: str, folder: Path, code: int = 0) -> Observed:
    return observe_program([COMMBENCH, *command.split()], folder, code)


def observe_program(command: list[str], folder: Path | None = None, code: int = 0) -> Observed:
    parent = [sys.executable, "-S", str(Path(__file__).with_name("peak_memory.py")), str(TIMEOUT_S)]
    with tempfile.TemporaryFile() as output:
        started = time.monotonic()
        with subprocess.Popen(
            [*parent, *command], cwd=folder, stdout=output, stderr=subprocess.PIPE
        ) as process:
            assert process.stderr is not None
            errors = process.stderr.readline()
            first_progress_s = time.monotonic() - started
            errors += process.stderr.read()
        if process.returncode != code:
            sys.exit(f"{' '.join(command)} failed:\n{errors.decode()}")
        output.seek(0)
        *printed, last = output.read().splitlines()
    seconds, peak_bytes = map(float, last.split())
    return Observed(seconds, first_progress_s, peak_bytes / 1e9, b"\n".join(printed))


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
