"""Traces a few of the script's steps with PyTorch's profiler."""

from __future__ import annotations

import contextlib
import gzip
import json
import re
import tempfile
from pathlib import Path
from typing import Any, Callable

import torch

from . import heap, profilers, wrappers
from .calls import CallAnnotator
from .rank import LAST_STEP, MiscountedError, Rank, Task

_JSON_STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"')
_CHUNK_BYTES = 2**22


def record(rank: Rank) -> Task:
    """Begins after the script's first step."""
    while True:
        with contextlib.suppress(MiscountedError):
            return (yield from _record(rank))


def _record(rank: Rank) -> Task:
    """The last skipped step warms the profiler up."""
    skip, steps, marks = rank.settings["skip"], rank.settings["steps"], [rank.device.now()]
    for _ in range(skip - 2):
        yield from rank.next_step()
        marks.append(rank.device.now())
    spans: list[Any] = list(zip(marks, marks[1:]))
    warmup, annotator = min(skip - 1, 1), CallAnnotator(rank.redaction.text_redactor())
    try:
        # Shapes cause most of the profiler's overhead. Only DDP's gradients need them.
        has_shapes = not annotator.install() or wrappers.is_ddp_used()
        with contextlib.ExitStack() as tracing:
            with rank.watcher.busy():
                reserved_steps = warmup + steps if rank.device.kind == "cpu" else 0
                tracing.enter_context(heap.reserved(reserved_steps, rank.spare_host_bytes()))
                profiler = tracing.enter_context(
                    profilers.running(rank.device, warmup, steps, has_shapes)
                )
            # Otherwise the step would include the time that other ranks' profilers take to start.
            if warmup:
                spans.append((yield from rank.warm_up_together()))
                profiler.step()
            for _ in range(steps - 1):
                yield from rank.next_step()
                profiler.step()
            yield from rank.next_step()
            rank.arrive(LAST_STEP)
            with rank.watcher.busy():
                tracing.close()
    finally:
        annotator.remove()
    untraced_s = [rank.device.seconds(*two) if two else 0.0 for two in spans]
    if rank.number % max(rank.world_size // rank.settings["most_traces"], 1):
        return
    found = {"untraced_s": untraced_s, "has_other_callers": annotator.has_other_callers}
    with rank.watcher.busy(), tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        _save(rank, Path(folder, "trace.json"), found)


def _save(rank: Rank, plain: Path, found: dict[str, Any]) -> None:
    """Adds commbench's own key here, because the profiler's metadata loses backslashes."""
    about = {name: rank.settings[name] for name in ("command", "link", "pin", "skip")}
    about |= {"job": rank.job, "threads": torch.get_num_threads(), **found}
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
