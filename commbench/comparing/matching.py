"""Matches the cases of two sets of runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from commbench.comparing.entries import Entry, Place, entries_of
from commbench.core.case import case_settings
from commbench.core.errors import choose
from commbench.core.grouping import group_by
from commbench.core.results import Result, Run, runs_among
from commbench.core.settings import settings_of
from commbench.core.units import Listed, split_list
from commbench.core.world import World
from commbench.jobs.record import Job

_OF_CASE = {name: one for name, one in case_settings().items() if one.compared}
_OF_WORLD = {name: one for name, one in settings_of(World).items() if one.compared}
_OF_JOBS = ("traced_rank", "members", "role", "on_host", "step_kind")
# What `--across` takes.
SETTINGS = (*_OF_CASE, *_OF_WORLD, *_OF_JOBS, "hosts", "statistic", "env", "chunks")
_ALIASES = {"ranks": "world_size", "chunk_bytes": "chunks", "chunking": "chunks"}
# What changes along with a setting, and so cannot be required to match.
_FOLLOWERS = {name: one.varies_with for name, one in (_OF_CASE | _OF_WORLD).items()} | {
    "benchmark": (
        "size_bytes",
        *(name for name, one in _OF_CASE.items() if not one.across_benchmarks),
    ),
    # Another tool's log does not give these, or gives its own.
    "statistic": ("in_place", "pin", "threads"),
}
_WITHIN_TEST = ("dtype", "op", "root", "in_place", "chunks")


def _freed_by(across: Iterable[str]) -> set[str]:
    return {one for name in across for one in (name, *_FOLLOWERS.get(name, ()))}


def key_of(entry: Entry, across: Iterable[str] = ()) -> tuple[Hashable, ...]:
    """Equal for entries that differ only in the settings of `across`."""
    free, settings = _freed_by(across), entry.settings()
    # Some settings decide how a size is rounded.
    size = settings.get("requested_bytes" if "size_bytes" in free else "size_bytes")
    group = None if "group_index" in free else (settings["group_index"], settings["group_size"])
    fixed = (settings.get(name) for name in SETTINGS if name not in free)
    return size, group, entry.place, entry.job, *fixed


@dataclass(frozen=True)
class Matching:
    pairs: list[tuple[Entry, Entry]]
    only_base: list[Entry]
    only_new: list[Entry]
    # How many cases were ignored because their side has a later measurement of the same case.
    outdated: int
    # Those of NEW that were not measured again.
    new_runs: list[Run]
    # Whether it is unknown which of a side's measurements of some case is the latest.
    is_unordered: bool = False


def read_across(listed: Listed | None) -> list[str]:
    items = split_list("--across", listed) if listed else []
    return [choose("--across", item.replace("-", "_"), SETTINGS, _ALIASES) for item in items]


def match(
    base_runs: Sequence[Result], new_runs: Sequence[Result], across: Sequence[str]
) -> Matching:
    if not across:
        # NEW may be inside BASE's folder, and would then be compared with itself.
        new_ids = {run.run_id for run in new_runs}
        base_runs = [run for run in base_runs if run.run_id not in new_ids] or base_runs
    sides = _with_jobs([_entries(base_runs), _entries(new_runs)])
    if not {"hosts", "world_size"} & set(across):
        sides = _with_places(sides, across)
    base, new = (_latest(side, is_new) for side, is_new in zip(sides, (False, True), strict=True))
    alike: dict[Hashable, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for side, entries in enumerate((base, new)):
        for entry in entries:
            alike[key_of(entry, across)][side].append(entry)
    pairs = [pair for sides in alike.values() for pair in _pairs(*sides)]
    paired = {entry.identity for pair in pairs for entry in pair}
    only_base, only_new = ([e for e in side if e.identity not in paired] for side in (base, new))
    current = [
        *runs_among(dict.fromkeys(one.run for one in new)),
        *(run for run in runs_among(new_runs) if not run.results),
    ]
    counting = {key_of(entry): entry for entry in base}, {key_of(entry): entry for entry in new}
    ignored = [
        (entry.run, kept[key_of(entry)].run)
        for side, kept in zip(sides, counting, strict=True)
        if len(side) > len(kept)
        for entry in side
        if entry.identity != kept[key_of(entry)].identity
    ]
    is_unordered = any(run is not kept and not kept.is_known_after(run) for run, kept in ignored)
    return Matching(pairs, only_base, only_new, len(ignored), current, is_unordered)


def _entries(results: Sequence[Result]) -> list[Entry]:
    ordered = sorted(results, key=lambda one: one.order)
    series = group_by(ordered, lambda one: (isinstance(one, Job) and one.series) or one).values()
    return [one for own in sorted(series, key=lambda own: own[-1].order) for one in entries_of(own)]


def _with_jobs(sides: list[list[Entry]]) -> list[list[Entry]]:
    """A job's name may change with the job, so names count only where they clearly pair jobs up."""
    base, new = ({entry.job_name for entry in side} - {None} for side in sides)
    if len(base & new) < 2 and not (new and new < base):
        return sides
    known = base & new
    return [
        [replace(e, job=e.job_name) if e.job_name in known else e for e in side] for side in sides
    ]


def _with_places(sides: Sequence[list[Entry]], across: Sequence[str]) -> list[list[Entry]]:
    """One test on several sets of hosts, such as a log per pair, is several cases and no repeat."""
    hosts = cache(lambda run: tuple(sorted(run.hosts)))
    # The entry for a failure in a log has only some of its test's settings.
    tests = [
        group_by(side, lambda one: key_of(one, [*across, *_WITHIN_TEST])[1:]) for side in sides
    ]
    places: list[dict[Entry, list[Place]]] = [{}, {}]
    for test in tests[0].keys() & tests[1].keys():
        base, new = (group_by(side[test], lambda one: hosts(one.run)) for side in tests)
        if _are_repeats(base, new):
            continue
        standing_in = _stand_ins(base, new)
        for place, entries in base.items():
            own = [*([place] if place in new else []), *standing_in[place]]
            places[0] |= dict.fromkeys(entries, own or [place])
        places[1] |= {one: [place] for place, entries in new.items() for one in entries}
    return [
        [replace(one, place=place) for one in entries for place in own.get(one, [()])]
        for entries, own in zip(sides, places, strict=True)
    ]


def _are_repeats(base: Mapping[Place, list[Entry]], new: Mapping[Place, list[Entry]]) -> bool:
    if len(base) == len(new) == 1:
        return True
    if all(entries[0].run.is_imported for entries in new.values()) and len(new) > 1:
        return False
    # CI and schedulers measure again on whichever hosts they get.
    is_on_one_host = len(base) == 1 and all(len(place) == 1 for place in new)
    return is_on_one_host or not base.keys() & new.keys()


def _stand_ins(
    base: Mapping[Place, list[Entry]], new: Mapping[Place, list[Entry]]
) -> Mapping[Place, list[Place]]:
    """For BASE's sets of hosts, those of NEW that it lacks and that are compared with them.

    They are matched in order of speed, so that two allocations with the same spread are the same.
    """

    def by_speed(side: Mapping[Place, list[Entry]], places: Iterable[Place]) -> list[Place]:
        return sorted(places, key=lambda place: _time_per_byte_s(side[place]))

    is_one_host = len(base) == 1 and len(next(iter(base))) == 1
    spare = by_speed(base, (place for place in base if place not in new or is_one_host))
    unmatched = by_speed(new, (place for place in new if place not in base))
    found = defaultdict(list)
    for index, place in enumerate(unmatched if spare else ()):
        found[spare[int((index + 0.5) / len(unmatched) * len(spare))]].append(place)
    return found


def _time_per_byte_s(entries: Sequence[Entry]) -> float:
    timed = (one for one in entries if one.time_s)
    largest = max(timed, key=lambda one: one.size_bytes, default=None)
    return _badness(largest) / max(largest.size_bytes, 1) if largest else math.inf


def _latest(entries: Sequence[Entry], is_new: bool) -> list[Entry]:
    """A case can have both times and a launch that failed. The failure counts only in NEW.

    Where the order is unknown, BASE's best and NEW's worst count, so that no regression passes.
    """
    latest: dict[Hashable, Entry] = {}
    for entry in entries:
        old = latest.setdefault(key := key_of(entry), entry)
        if not is_new and entry.status == "failed":
            continue
        is_ordered = entry.run is old.run or entry.run.is_known_after(old.run)
        latest[key] = entry if is_ordered else (max if is_new else min)(old, entry, key=_badness)
    return list(latest.values())


def _badness(entry: Entry) -> float:
    return entry.time_s or math.inf


def _pairs(base: Sequence[Entry], new: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Pairs up cases that differ only in the settings of `--across`."""
    if len(base) == len(new) == 1:
        return [(base[0], new[0])]
    if {key_of(entry) for entry in base} == {key_of(entry) for entry in new}:
        # Both sides swept the setting, so the other values are compared with its first.
        base = base[:1]
    return [(old, one) for old in base for one in new if key_of(old) != key_of(one)]


def nearest_difference(matching: Matching) -> list[str]:
    """The fewest settings that keep two cases of one size from matching."""
    settings = cache(lambda entry: dict.fromkeys(SETTINGS) | entry.settings())
    by_size = group_by(matching.only_base, lambda entry: settings(entry)["requested_bytes"])
    found = Counter(
        tuple(name for name in SETTINGS if settings(old)[name] != settings(new)[name])
        for new in matching.only_new
        for old in by_size.get(settings(new)["requested_bytes"], ())
    )
    names = min(found, key=lambda names: (len(names), -found[names]), default=())
    needed = list(names)
    # In reverse order, so that of two settings that imply each other, the first is kept.
    for name in reversed(names):
        rest = [other for other in needed if other != name]
        if _freed_by(rest) >= set(names):
            needed = rest
    return needed
