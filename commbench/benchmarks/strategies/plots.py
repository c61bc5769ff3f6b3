"""Strategies side by side: step time, split into compute and exposed communication, and memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from commbench.benchmarks.steps.spec import StepCase
from commbench.benchmarks.steps.summary import StepSummary
from commbench.benchmarks.strategies.spec import StrategyCase
from commbench.core.registry import benchmarks
from commbench.core.units import GIB, MIB
from commbench.render.plots.curves import Curve, curve_traits, distinct_names, quiet_traits, swept
from commbench.render.plots.figures import Note, Panel, paged
from commbench.render.plots.style import fitted, heading, time_unit
from commbench.render.plots.sweeps import draw_overlap
from commbench.text.numbers import format_seconds, significant
from commbench.text.wording import joined

MAX_BARS = 16
_COMPUTE, _BUBBLE, _EXPOSED, _MEMORY = "#0072B2", "#B3DDF5", "#D55E00", "#009E73"
_FILLS = {_COMPUTE: "compute", _BUBBLE: "pipeline bubble", _EXPOSED: "exposed communication"}


def panels(curves: Sequence[Curve], note: Note) -> Iterator[Panel]:
    own = [curve for curve in curves if isinstance(curve.case, StrategyCase)]
    for name in benchmarks():
        over_chunks = [
            c for c in swept(own) if c.case.benchmark == name and "chunking" in c.case.axis
        ]
        yield from paged("overlap", 12, draw_overlap, over_chunks)
    # A bar is a curve of one point. A page has those of one model on one link.
    by_model: dict[Hashable, list[Curve]] = defaultdict(list)
    for curve in curves:
        if isinstance(case := curve.case, StepCase) and case.measures_exposure:
            by_model[case.model, case.seq, case.link, curve.run.world.device] += _bars(curve)
    for key, bars in by_model.items():
        has_strategy = any(isinstance(bar.case, StrategyCase) for bar in bars)
        for start in range(0, len(bars) if has_strategy else 0, MAX_BARS):
            shown = bars[start : start + MAX_BARS]
            draw = partial(_draw, bars=shown)
            yield Panel("strategies", 70, (key, start), 2.0 + 0.42 * len(shown), draw)


def _bars(curve: Curve) -> list[Curve]:
    """For DDP, only the recommended cap."""
    points = curve.points
    if curve.choice and not isinstance(curve.case, StrategyCase):
        chosen = curve.choice.recommended or curve.choice.best
        points = tuple(point for point in points if point.case == chosen.case)
    return [replace(curve, points=(point,), overrides={}) for point in points]


def _draw(panel: SubFigure, bars: Sequence[Curve]) -> None:
    rows = [bar.points[0].row for bar in bars]
    time_axes, memory_axes = panel.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    unit, scale = time_unit(max(row.time_s or 0 for row in rows))
    size_unit, size_scale = "MiB", MIB
    if max(row.value("peak_memory_bytes") or 0 for row in rows) > 4 * GIB:
        size_unit, size_scale = "GiB", GIB
    used = set()
    for place, row in enumerate(rows):
        time_s, left_s = row.time_s or 0, 0.0
        # The bar ends at the measured time. Noise can make compute alone the longer of the two.
        exposed_s = max(row.exposed_s or 0, 0)
        idle_s = (time_s - exposed_s) * (row.value("bubble_s") or 0) / (row.compute_s or time_s)
        parts = {_COMPUTE: time_s - exposed_s - idle_s, _BUBBLE: idle_s, _EXPOSED: exposed_s}
        for color, part_s in parts.items():
            if part_s > 0:
                time_axes.barh(place, part_s / scale, 0.62, left_s / scale, color=color)
                left_s += part_s
                used.add(color)
        ends = np.array([row.time_lo_s or time_s, row.time_hi_s or time_s]) / scale
        time_axes.plot(ends, [place] * 2, color="black", linewidth=1.2)
        time_axes.text(ends[1], place, f" {format_seconds(time_s)}", va="center", fontsize=8.5)
        held = (row.value("peak_memory_bytes") or 0) / size_scale
        memory_axes.barh(place, held, 0.62, color=_MEMORY)
        text = f"{significant(held)} {size_unit}" if held else "not recorded"
        memory_axes.text(held, place, f" {text}", va="center", fontsize=8.5)
    common, names = _names(bars)
    time_axes.set_yticks(range(len(bars)), [fitted(name, 52) for name in names])
    time_axes.set_ylim(len(bars) - 0.4, -0.6)
    time_axes.set_xlabel(f"Step time ({unit})")
    memory_axes.set_xlabel(f"Peak memory per rank ({size_unit})")
    for axes, room in ((time_axes, 1.15), (memory_axes, 1.3)):
        axes.set_xlim(0, axes.get_xlim()[1] * room)
        axes.tick_params(axis="y", length=0)
        axes.grid(visible=False, axis="y")
    heading(panel, "Step time and memory by strategy", f"{common}.")
    keys = [Patch(color=color, label=name) for color, name in _FILLS.items() if color in used]
    interval = Line2D([], [], color="black", linewidth=1.2, label="95% interval of the median")
    panel.legend(handles=[*keys, interval], loc="outside lower center", ncols=4)


def _names(bars: Sequence[Curve]) -> tuple[str, list[str]]:
    """The settings that the bars share, and those that distinguish each."""
    rows = (cast(StepSummary, bar.points[0].row) for bar in bars)
    traits = [
        curve_traits(bar) | {"shape": row.global_batch_name}
        for bar, row in zip(bars, rows, strict=True)
    ]
    shared = {
        key: value
        for key, value in traits[0].items()
        if key not in ("benchmark", "variant") and all(one.get(key) == value for one in traits)
    }
    own = ([value for key, value in one.items() if key not in shared] for one in traits)
    common = joined(*(value for key, value in shared.items() if key not in quiet_traits(bars)))
    return common, distinct_names(own, bars)
