"""Traces a few of the script's steps with PyTorch's profiler."""

from __future__ import annotations

import gzip
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import Callable

import torch

from . import profilers
from .rank import Rank, Task, next_step

_JSON_STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"')
_CHUNK_BYTES = 2**22


def record(rank: Rank) -> Task:
    """Begins after the script's first step. The last skipped step warms the profiler up."""
    skip, steps, marks = rank.settings["skip"], rank.settings["steps"], [rank.device.now()]
    for _ in range(skip - 2):
        yield from next_step()
        marks.append(rank.device.now())
    times_s = [rank.device.seconds(*two) for two in zip(marks, marks[1:])]
    unprofiled_s = statistics.median(times_s) if len(times_s) > 2 else None
    warmup = min(skip - 1, 1)
    with profilers.running(rank.device, warmup, steps) as profiler:
        for _ in range(warmup + steps - 1):
            yield from next_step()
            profiler.step()
        yield from next_step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        _save(rank, Path(folder, "trace.json"), unprofiled_s)


def _save(rank: Rank, plain: Path, unprofiled_s: float | None) -> None:
    """Adds commbench's own key here, because the profiler's metadata loses backslashes."""
    about = {name: rank.settings[name] for name in ("command", "link", "pin")}
    about |= {"job": rank.job, "threads": torch.get_num_threads(), "unprofiled_s": unprofiled_s}
    folder = Path(rank.settings["traces"], rank.job)
    folder.mkdir(parents=True, exist_ok=True)
    name, redact = f"rank-{rank.number}.json.gz", rank.redaction.text_redactor()
    draft = folder / f".{name}"
    try:
        with (
            plain.open(encoding="utf-8", errors="replace") as source,
            gzip.open(draft, "wt", compresslevel=1, encoding="utf-8") as target,
        ):
            start = json.dumps({"commbench": about | {"rank": rank.described()}})[:-1] + ","
            while chunk := "".join(source.readlines(_CHUNK_BYTES)):
                target.write(_redacted(chunk, redact).replace("{", start, 1))
                start = "{"
        draft.rename(folder / name)
    finally:
        draft.unlink(missing_ok=True)


def _redacted(text: str, redact: Callable[[str], str]) -> str:
    """A trace repeats few distinct strings, so this checks each of them once."""
    changes = {old: new for old in set(_JSON_STRING.findall(text)) if (new := redact(old)) != old}
    if not changes:
        return text
    return _JSON_STRING.sub(lambda found: changes.get(found[0], found[0]), text)
