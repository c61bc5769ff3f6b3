"""Sorts stored results into curves. A curve never holds points of two settings."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from commbench.analysis.by_group import reported_sweeps
from commbench.analysis.choice import Choice, choose_chunk
from commbench.analysis.summary import Summary, summarize_sweep
from commbench.benchmarks.pairs.analysis import host_family
from commbench.core.plan import Case
from commbench.core.results import Run
from commbench.core.text import counted, few
from commbench.core.units import NATIVE, format_bytes
from commbench.core.variables import THREAD_VARIABLES, meant_to_agree
from commbench.render.wording import (
    batch_name,
    cap_name,
    env_name,
    groups_name,
    knob_names,
    placement_name,
    type_name,
)


@dataclass(frozen=True)
class Point:
    x_bytes: int
    case: Case
    row: Summary


@dataclass(frozen=True)
class Curve:
    run: Run
    points: tuple[Point, ...]
    # Set for curves over chunk sizes.
    choice: Choice | None = None
    # Every point with a prediction, measured or not.
    predicted: tuple[Point, ...] = ()
    # Set where each point is of another run; `run` is then the last point's.
    over: Literal["ranks", "batch"] | None = None

    @property
    def case(self) -> Case:
        return self.points[0].case

    @property
    def is_noise(self) -> bool:
        """Whether most of its overlaps are too uncertain to rely on."""
        uncertain = [point for point in self.points if point.row.overlap_uncertain]
        return 2 * len(uncertain) > len(self.points)


def latest_of_identical(runs: Sequence[Run], note: Callable[[str], None]) -> list[Run]:
    """Runs are identical if they measured the same cases in the same setting."""
    alike: dict[Hashable, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.started_at):
        measured = frozenset(result.case.as_asked() for result in run.results if result.has_times)
        if measured:
            alike[_setting(run), measured].append(run)
    for *earlier, latest in alike.values():
        if earlier:
            note(
                f"Of {len(earlier) + 1} identical {latest.results[0].case.benchmark} runs the "
                f"latest is drawn: {latest.run_id}."
            )
    return [identical[-1] for identical in alike.values()]


def chunk_curves(runs: Iterable[Run]) -> list[Curve]:
    curves = []
    for run in runs:
        for sweep in reported_sweeps(run):
            if choice := choose_chunk(sweep):
                rows = zip(sweep, summarize_sweep(run, sweep), strict=True)
                points = [Point(one.case.nominal_chunk_bytes, one.case, row) for one, row in rows]
                measured = _in_order(point for point in points if point.row.time_s)
                predicted = _in_order(point for point in points if point.row.predicted_s)
                curves.append(Curve(run, measured, choice, predicted))
    return curves


def size_curves(by_chunk: Iterable[Curve]) -> list[Curve]:
    """The same points over message size: a curve for each chunk size that several sizes share."""
    lines: dict[Hashable, dict[int, Point]] = defaultdict(dict)
    # A lone point is left to the figure over chunk size, if it has a curve there.
    wanted: dict[Hashable, Run] = {}
    for curve in by_chunk:
        # A suite that was resumed has one sweep in several runs.
        source = (curve.run.suite_id, _setting(curve.run)) if curve.run.suite_id else curve.run
        for point in curve.points:
            shared, size_bytes = point.case.unsized(), point.case.size_bytes
            key = source, shared
            lines[key][size_bytes] = replace(point, x_bytes=size_bytes)
            if len(lines[key]) > 1 or len(curve.points) == 1 or shared.chunking == "none":
                wanted[key] = curve.run
    return [
        Curve(wanted[key], _in_order(line.values())) for key, line in lines.items() if key in wanted
    ]


def _setting(run: Run) -> Hashable:
    return run.label, run.world, tuple(run.hosts), tuple(_run_traits(run).items())


def _in_order(points: Iterable[Point]) -> tuple[Point, ...]:
    return tuple(sorted(points, key=lambda point: point.x_bytes))


def name_curves(curves: Sequence[Curve]) -> tuple[str, list[str]]:
    """The settings that the curves share, and for each what sets it apart."""
    traits = [curve_traits(curve) for curve in curves]
    usual: dict[str, str | None] = {}
    for key in traits[0]:
        ((value, count),) = Counter(one[key] for one in traits).most_common(1)
        # The link is always in the legend, so that an emulated curve never passes for a real one.
        shared = key != "link" and count == len(traits)
        mostly = key not in _SUBJECT and 2 * count > len(traits) and all(one[key] for one in traits)
        if shared or mostly:
            usual[key] = value
    names = [
        ", ".join(value for key, value in one.items() if value and value != usual.get(key))
        for one in traits
    ]
    names = [
        f"{name}, run {curve.run.run_id}" if names.count(name) > 1 else name
        for name, curve in zip(names, curves, strict=True)
    ]
    varied = [key for key in usual if any(one[key] != usual[key] for one in traits)]
    shown = (usual[key] for key in usual if key in varied or key not in ONLY_WHERE_DIFFERENT)
    return "Unless noted: " * bool(varied) + ", ".join(filter(None, shown)), names


_SUBJECT = (
    "label",
    "benchmark",
    "model",
    "size",
    "chunks",
    "link",
    "algo",
    "placement",
    "source",
    "backend",
    "groups",
    "group",
    "knobs",
    "env",
)
ONLY_WHERE_DIFFERENT = (
    "algo",
    "threads",
    "pin",
    "hosts",
    "launcher",
    "interface",
    "torch",
    "environment",
)


def curve_traits(curve: Curve) -> dict[str, str | None]:
    case, world = curve.case, curve.run.world
    over_sizes = curve.choice is None and curve.over is None
    size_bytes = case.requested_bytes if curve.over else case.size_bytes
    chunks = f"{format_bytes(case.chunk_bytes)} chunks" if case.chunk_bytes else "whole message"
    traits = {
        "label": curve.run.label,
        "benchmark": case.benchmark,
        "model": case.model,
        "size": format_bytes(size_bytes)
        if size_bytes and not (over_sizes or case.is_step)
        else None,
        "chunks": None if curve.choice or not case.size_bytes else chunks,
        "link": f"{case.link} (emulated)" if case.emulated else "native link",
        "groups": groups_name(case),
        "group": None if case.group_index is None else f"group {case.group_index}",
        "shape": batch_name(case) if case.is_step else None,
        "dtype": type_name(case),
        "op": case.op,
        "root": None if case.root is None else f"root {case.root}",
        "placement": placement_name(case),
        "mode": None if case.is_step else case.mode,
        "compute": case.compute and f"compute {case.compute}",
        "algo": "library's algorithm" if case.algo == NATIVE else case.algo,
        "knobs": ", ".join(knob_names(case)),
        "ranks": counted(world.world_size, "rank"),
        "backend": f"{world.backend} on {world.device}",
        "threads": None if curve.run.is_imported else counted(world.threads, "thread"),
        "pin": None if curve.run.is_imported else "pinned" if world.pin else "not pinned",
        **_run_traits(curve.run),
    }
    if curve.over is None:
        return traits
    if case.is_step:
        traits["chunks"] = cap_name(case)
    if curve.over == "batch":
        return traits | {"shape": f"{case.seq} tokens a sample" if case.seq else None}
    traits |= {"ranks": None, "hosts": _logged_cluster(curve.run)}
    if len({point.case.batch for point in curve.points}) > 1:
        traits["shape"] = f"global batch {curve.points[0].row.global_batch}"
    return traits


def _logged_cluster(run: Run) -> str | None:
    """A log says little else that tells one cluster from another."""
    patterns = {host_family(host, number="*") for host in run.hosts}
    return f"hosts {patterns.pop()}" if run.is_imported and len(patterns) == 1 else None


def _run_traits(run: Run) -> dict[str, str | None]:
    first = run.ranks[0]
    settings = {
        name: value
        for name, value in meant_to_agree(first.environment).items()
        if name not in (*THREAD_VARIABLES, *run.env) and value != "lo"
    }
    return {
        "env": env_name(run.env),
        "hosts": few(run.hosts) + f" ({len(run.hosts)} hosts)" * (len(run.hosts) > 3),
        "source": f"imported ({run.statistic})" if run.is_imported else None,
        "launcher": None if run.is_imported else f"started by {run.world.launcher or 'commbench'}",
        "interface": None if len(run.hosts) == 1 else first.interface,
        "device": first.device_model,
        "torch": f"torch {first.versions['torch']}" if "torch" in first.versions else None,
        "environment": env_name(settings),
    }
