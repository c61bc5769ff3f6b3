"""Groups stored results into curves. All points of a curve have the same settings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from commbench.analysis.choice import Choice
from commbench.core.case import Case
from commbench.core.results import Run
from commbench.core.variables import THREAD_VARIABLES, comparable_variables, env_name
from commbench.render.benchmark_row import BenchmarkRow, shown_sweeps
from commbench.text.wording import counted, few, joined


@dataclass(frozen=True)
class Point:
    x: int
    row: BenchmarkRow

    @property
    def case(self) -> Case:
        return self.row.case


Traits = dict[str, str | None]
# If curves differ in one of these, every curve names its own value.
_ALWAYS_NAMED = {
    "label",
    "benchmark",
    "subject",
    "variant",
    "link",
    "group",
    "source",
    "backend",
    "env",
}


@dataclass(frozen=True)
class Curve:
    # If each point is of another run, the last point's.
    run: Run
    points: tuple[Point, ...]
    # Set for a curve over a sweep's own axis.
    choice: Choice | None = None
    # Every point with a prediction, measured or not.
    predicted: tuple[Point, ...] = ()
    # Replaces traits of its first point that do not hold for the whole curve.
    overrides: Traits = field(default_factory=dict)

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
    for run in sorted(runs, key=lambda run: run.order):
        measured = frozenset(result.case.as_planned() for result in run.results if result.has_times)
        if measured:
            alike[run_setting(run), measured].append(run)
    for *earlier, latest in alike.values():
        if earlier:
            which = "the latest" if all(map(latest.is_known_after, earlier)) else "only one"
            note(
                f"Of {len(earlier) + 1} identical {latest.results[0].case.benchmark} runs, "
                f"{which} is drawn: {latest.run_id}."
            )
    return [identical[-1] for identical in alike.values()]


def sweep_curves(runs: Iterable[Run]) -> list[Curve]:
    curves = []
    for rows in (rows for run in runs for rows in shown_sweeps(run)):
        if choice := rows[0].choice:
            points = [Point(row.case.nominal_chunk_bytes, row) for row in rows]
            measured = in_order(point for point in points if point.row.time_s)
            predicted = in_order(point for point in points if point.row.predicted_s)
            curves.append(Curve(rows[0].run, measured, choice, predicted, {"variant": None}))
    return curves


def swept(curves: Iterable[Curve]) -> list[Curve]:
    return [curve for curve in curves if len(curve.points) > 1]


def run_setting(run: Run) -> Hashable:
    return run.label, run.world, tuple(run.hosts), tuple(_run_traits(run).items())


def in_order(points: Iterable[Point]) -> tuple[Point, ...]:
    return tuple(sorted(points, key=lambda point: point.x))


def name_curves(curves: Sequence[Curve]) -> tuple[str, list[str]]:
    """The settings that the curves share, and those that distinguish each."""
    traits = [curve_traits(curve) for curve in curves]
    usual: Traits = {}
    for key in dict.fromkeys(key for one in traits for key in one):
        values = [one.get(key) for one in traits]
        ((value, count),) = Counter(values).most_common(1)
        # The link is always in the legend, so that an emulated curve is never taken for a real one.
        shared = key != "link" and count == len(traits)
        if shared or (key not in _ALWAYS_NAMED and 2 * count > len(traits) and all(values)):
            usual[key] = value
    varied = [key for key in usual if any(one.get(key) != usual[key] for one in traits)]
    quiet = quiet_traits(curves)
    shown = joined(*(usual[key] for key in usual if key in varied or key not in quiet))
    own = ([value for key, value in one.items() if value != usual.get(key)] for one in traits)
    return f"Unless noted: {shown}" if varied else shown, distinct_names(own, curves)


def distinct_names(parts: Iterable[Iterable[str | None]], curves: Sequence[Curve]) -> list[str]:
    names = [joined(*own) for own in parts]
    return [
        f"{name}, run {curve.run.run_id}" if names.count(name) > 1 else name
        for name, curve in zip(names, curves, strict=True)
    ]


def quiet_traits(curves: Sequence[Curve]) -> tuple[str, ...]:
    """Those that are named only if the curves differ in them."""
    of_run = ("threads", "pin", "hosts", "launcher", "interface", "torch", "environment")
    return (*of_run, *curves[0].points[0].row.quiet_traits)


def curve_traits(curve: Curve) -> Traits:
    run, world = curve.run, curve.run.world
    return {
        "label": run.label,
        "benchmark": curve.case.benchmark,
        **curve.points[0].row.traits,
        "ranks": counted(world.world_size, "rank"),
        "backend": f"{world.backend} on {world.device}",
        "threads": None if run.is_imported else counted(world.threads, "thread"),
        "pin": None if run.is_imported else "pinned" if world.pin else "not pinned",
        **_run_traits(run),
        **curve.overrides,
    }


def _run_traits(run: Run) -> Traits:
    first = run.ranks[0]
    settings = {
        name: value
        for name, value in comparable_variables(first.environment).items()
        if name not in (*THREAD_VARIABLES, *run.env) and value != "lo"
    }
    return {
        "env": env_name(run.env),
        "hosts": few(run.hosts),
        "source": f"imported ({run.statistic})" if run.is_imported else None,
        "launcher": None if run.is_imported else f"started by {run.world.launcher or 'commbench'}",
        "interface": None if len(run.hosts) == 1 else first.interface,
        "device": first.device_model,
        "torch": f"torch {first.versions['torch']}" if "torch" in first.versions else None,
        "environment": env_name(settings),
    }
