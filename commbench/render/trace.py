"""Instrumented steps as a Chrome trace, which Perfetto opens: a process for each rank."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from commbench.analysis.overlap import StepTimeline, step_timelines
from commbench.core.registry import benchmarks
from commbench.core.results import CaseResult, Run
from commbench.text.wording import joined

TraceEvent = dict[str, Any]
# Steps were timed separately. They are placed in sequence, this fraction of a step apart.
GAP_SHARE = 0.1


def write_traces(runs: Iterable[Run], folder: Path) -> list[Path]:
    """A file for each run that has timelines."""
    paths = []
    for run in runs:
        if events := list(_step_events(run)):
            # The id comes from a file, so it must not be able to change the folder.
            name = re.sub(r"[^\w-]", "_", f"{run.results[0].case.benchmark}-{run.run_id}")
            trace = {
                "traceEvents": [*_names(run), *events],
                "displayTimeUnit": "ms",
                "otherData": {"run_id": run.run_id, "label": run.label, "command": run.command},
            }
            folder.mkdir(exist_ok=True)
            paths.append(folder / f"{name}.trace.json")
            paths[-1].write_text(json.dumps(trace) + "\n")
    return paths


def _names(run: Run) -> Iterator[TraceEvent]:
    for rank in run.ranks:
        place = {"ph": "M", **_place(rank.rank)}
        yield place | {"name": "process_name", "args": {"name": f"rank {rank.rank} ({rank.host})"}}
        yield place | {"name": "thread_name", "args": {"name": "compute"}}


def _place(rank: int) -> TraceEvent:
    # Perfetto treats id 0 as the kernel's idle task.
    return {"pid": rank + 1, "tid": rank + 1}


def _step_events(run: Run) -> Iterator[TraceEvent]:
    origin_s = 0.0
    for result in run.results:
        is_instrumented = result.has_times and benchmarks()[result.case.benchmark].has_timelines
        for ranks in step_timelines(result.timelines) if is_instrumented else ():
            for step in ranks:
                yield from _rank_events(result, step, origin_s)
            origin_s += (1 + GAP_SHARE) * max(step.end_s for step in ranks)


def _rank_events(result: CaseResult, step: StepTimeline, origin_s: float) -> Iterator[TraceEvent]:
    def microseconds(time_s: float) -> int:
        return round(1e6 * (origin_s + time_s))

    def nested(name: str, start_s: float, end_s: float) -> TraceEvent:
        start, end = microseconds(start_s), microseconds(end_s)
        return {"ph": "X", "name": name, "ts": start, "dur": end - start, **_place(step.rank)}

    case = result.case
    yield nested(joined(case.variant_name, case.link_name, *case.labels.values()), 0, step.end_s)
    for phase in step.phases:
        yield nested(_phase_name(phase.name), phase.start_s, phase.end_s)
    if step.transfers:
        yield nested("exposed tail", *step.tail_s)
    # Transfers overlap each other, which only asynchronous events may.
    sizes = result.facts.transfer_bytes
    for index, (span, size_bytes) in enumerate(zip(step.transfers, sizes, strict=False)):
        key = f"{step.rank}.{microseconds(0)}.{index}"
        transfer = {"name": "transfer", "cat": "bucket", "id2": {"local": key}, **_place(step.rank)}
        facts = {"bucket": index, "bytes": size_bytes}
        yield transfer | {"ph": "b", "ts": microseconds(span.start_s), "args": facts}
        yield transfer | {"ph": "e", "ts": microseconds(span.end_s)}


def _phase_name(name: str) -> str:
    return re.sub(r" (\d+) (\d+)$", r", microbatch \1, stage \2", name)
