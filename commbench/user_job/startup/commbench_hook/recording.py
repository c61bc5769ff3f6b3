"""Traces a few of the script's steps with PyTorch's profiler."""

from __future__ import annotations

import gzip
import json
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, Callable

import torch

from .rank import JobError, Rank, Task

OTHER_PROFILER = (
    "The script runs its own profiler, and PyTorch allows only one. Turn that off, or give its "
    "traces to commbench import."
)
GLOO_FINISH_S = 0.1
_is_starting_ours = False


class _Profiler(torch.profiler.profile):
    def stop_trace(self) -> None:
        # Gloo's threads end their events only after they wake the caller. The last step has ended.
        time.sleep(GLOO_FINISH_S)
        super().stop_trace()


def on_other_profiler(refuse: Callable[[], None]) -> None:
    profiler: Any = torch.autograd.profiler.profile
    prepare = profiler._prepare_trace

    def checked_prepare(self: Any) -> Any:
        if not _is_starting_ours:
            refuse()
        return prepare(self)

    profiler._prepare_trace = checked_prepare


def record(rank: Rank) -> Task:
    """Begins after the script's first step. The last skipped step warms the profiler up."""
    skip, steps, marks = rank.settings["skip"], rank.settings["steps"], [rank.device.now()]
    for _ in range(skip - 2):
        yield
        marks.append(rank.device.now())
    times_s = [rank.device.seconds(*two) for two in zip(marks, marks[1:])]
    unprofiled_s = statistics.median(times_s) if len(times_s) > 2 else None
    warmup = min(skip - 1, 1)
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "trace.json")
        profiler = _start_profiler(rank, warmup, steps)
        try:
            for _ in range(warmup + steps - 1):
                yield
                profiler.step()
            yield
        finally:
            profiler.stop()
        profiler.export_chrome_trace(str(plain))
        _save(rank, plain, unprofiled_s)
    rank.await_others("recorded")


def _start_profiler(rank: Rank, warmup: int, steps: int) -> torch.profiler.profile:
    global _is_starting_ours
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        raise JobError(OTHER_PROFILER)
    # Otherwise every rank logs the profiler's start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    _is_starting_ours = True
    try:
        # They are about the schedule, which the user did not write.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=steps, repeat=1)
            profiler = _Profiler(
                activities=rank.device.activities, schedule=schedule, record_shapes=True
            )
            profiler.start()
    finally:
        _is_starting_ours = False
    return profiler


def _save(rank: Rank, plain: Path, unprofiled_s: float | None) -> None:
    """Adds commbench's own key here, because the profiler's metadata loses backslashes."""
    about = {name: rank.settings[name] for name in ("command", "link", "pin")}
    about |= {"job": rank.job, "threads": torch.get_num_threads(), "unprofiled_s": unprofiled_s}
    folder = Path(rank.settings["traces"], rank.job)
    folder.mkdir(parents=True, exist_ok=True)
    name = f"rank-{rank.number}.json.gz"
    with (
        plain.open("rb") as source,
        gzip.open(folder / f".{name}", "wb", compresslevel=1) as target,
    ):
        start = json.dumps({"commbench": about | {"rank": rank.described()}})[:-1]
        target.write(source.read(64).replace(b"{", f"{start},".encode(), 1))
        shutil.copyfileobj(source, target)
    (folder / f".{name}").rename(folder / name)
