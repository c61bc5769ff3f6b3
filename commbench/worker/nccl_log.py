"""Collects what NCCL logs in this rank: its paths, and its warnings if the rank fails."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from commbench.core.nccl_debug import DebugLine, distinct, printed_lines

_paths: list[Path] = []


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """NCCL reads these variables once. At this level it logs nothing per call."""
    if any(name.startswith("NCCL_DEBUG") for name in os.environ):
        yield
        return
    # Without a name, the file cannot outlive a rank that is killed.
    descriptor, name = tempfile.mkstemp()
    Path(name).unlink()
    _paths.append(path := Path(f"/proc/self/fd/{descriptor}"))
    debug = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV", "NCCL_DEBUG_FILE": str(path)}
    os.environ.update(debug)
    try:
        yield
    finally:
        for name in debug:
            del os.environ[name]


def _lines() -> list[str]:
    return [line for path in _paths for line in path.read_text(errors="replace").splitlines()]


def debug_lines() -> tuple[DebugLine, ...]:
    return distinct(one.line for n, line in enumerate(_lines()) for one in printed_lines(line, n))


def first_warning() -> str | None:
    warnings = (one for one in debug_lines() if one.is_warning)
    return next((f"{one.source} NCCL WARN {one.text}" for one in warnings), None)


def shown_lines() -> str:
    """The telling ones, with no secret, in a form that `commbench import` reads."""
    lines = (
        f"{one.host}:{os.getpid()}:0 [{one.device or 0}] "
        + (f"{one.source} NCCL WARN " if one.is_warning else "NCCL INFO ")
        + f"{one.text}\n"
        for one in debug_lines()
    )
    return "".join(lines)
