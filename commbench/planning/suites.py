"""Finds a suite and expands it into requests: its lists become a matrix of runs."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from commbench.core.device import CPU, GPU
from commbench.core.errors import UsageError, flag_of
from commbench.core.files import read_toml, user_path
from commbench.core.grouping import group_by
from commbench.core.registry import all_options, benchmark_name, benchmarks
from commbench.core.settings import BOOLEAN, Settings, options_of
from commbench.core.variables import recorded_values
from commbench.core.world import World
from commbench.planning.requests import Request, errors_at, make_requests
from commbench.text.wording import encodable

_PACKAGE = Path(__file__).parents[1]
MAX_RUNS = 1000
_COMMAND_LINE_ONLY = ("out", "format", "dry_run", "resume", "verbose", "trace", "launcher")

_DEVICES = {"cpu": CPU, "gpu": GPU}

Table = dict[str, Any]


def shipped_suites() -> dict[str, Path]:
    # They are inside the package in a wheel, and next to it in a checkout.
    folder = _PACKAGE / "suites" if (_PACKAGE / "suites").is_dir() else _PACKAGE.parent / "suites"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_suite(given: str | os.PathLike[str]) -> Path:
    """A file of that name takes precedence over a shipped suite."""
    path, shipped = user_path(given), shipped_suites()
    name = str(given).lower()
    if name in shipped and not os.path.isfile(path):  # noqa: PTH113 (Path's version can raise)
        return shipped[name]
    if os.path.lexists(path):
        return path
    nearest = difflib.get_close_matches(name.removesuffix(".toml"), shipped, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise UsageError(
        f"There is no file {given}, and no such suite.{hint} Shipped suites: {', '.join(shipped)}."
    )


@dataclass(frozen=True)
class Suite:
    name: str
    requests: tuple[Request, ...]
    written_at: datetime = field(compare=False)


def load_suite(given: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Suite:
    """`overrides` replace the file's own settings in every benchmark that they apply to."""
    path = find_suite(given)
    shown = str(given)
    top = _checked_keys(
        read_toml(path, "suite"), ["description", "benchmark", "env", *_DEVICES], shown
    )
    top.pop("description", None)
    entries = top.pop("benchmark", [])
    entries = [entries] if isinstance(entries, dict) else entries
    if (
        not isinstance(entries, list)
        or not entries
        or not all(isinstance(e, dict) for e in entries)
    ):
        raise UsageError(
            f"{shown}: benchmark: a suite needs one or more [[benchmark]] tables, each with a line "
            'such as name = "allreduce".'
        )
    shared_env = _variables(top.pop("env", {}), shown)
    shared_by_device = _device_tables(top, shown)
    given_flags = {name: value for name, value in overrides.items() if value is not None}
    flags = _checked_keys(given_flags, [], "Options")
    requests: list[Request] = []
    for number, entry in enumerate(entries, start=1):
        where = f"{shown}, benchmark {number}"
        own = _checked_keys(entry, ["name", "env", *_DEVICES], where)
        by_device = _device_tables(own, where)
        env = shared_env | _variables(own.pop("env", {}), where)
        for benchmark in (names := _benchmarks(own, where)):
            settings, origin = benchmarks()[benchmark].flags, f"{where} ({benchmark})"
            options, further = _merged(settings, top, own, flags), {}
            for device, table in by_device.items():
                _check_used(table, names, where)
                there = _merged(settings, top, shared_by_device[device], own, table, flags)
                further[device] = _changes(benchmark, options, there, origin)
            made = _matrix(benchmark, options, env, origin, len(requests))
            requests += (replace(one, by_device=further) for one in made)
    used = {request.benchmark for request in requests}
    for table in (top, *shared_by_device.values()):
        _check_used(table, used, shown)
    for name in flags.keys() - {name for one in used for name in benchmarks()[one].flags}:
        raise UsageError(f"{flag_of(name)} applies to no benchmark of {shown}.")
    written_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    return Suite(encodable(path.stem), _with_recorded_env(requests), written_at)


def _with_recorded_env(requests: Sequence[Request]) -> tuple[Request, ...]:
    by_name = group_by((item for one in requests for item in one.env.items()), lambda item: item[0])
    recorded = {
        name: recorded_values(name, (value for _, value in items))
        for name, items in by_name.items()
    }
    return tuple(
        replace(one, env={k: recorded[k][v] for k, v in one.env.items()}, actual_env=one.env)
        for one in requests
    )


def _device_tables(table: Table, where: str) -> dict[str, Table]:
    """Takes out the settings that apply on only one kind of device, such as cpu.link."""
    found = {}
    for key, device in _DEVICES.items():
        if not isinstance(own := table.pop(key, {}), dict):
            raise UsageError(f'{where}: {key} must be a table, as in {key}.precision = "bf16".')
        found[device] = _checked_keys(own, [], f"{where}: {key}")
        for name in found[device].keys() & {*options_of(World), "timeout"}:
            raise UsageError(f"{where}: {key}.{name}: this is needed before the device is known.")
    return found


def _changes(benchmark: str, options: Table, there: Table, where: str) -> Table:
    """What turns `options` into `there`. None unsets an option."""
    changed = {key: there.get(key) for key in options | there if there.get(key) != options.get(key)}
    with errors_at(where):
        (checked,) = make_requests(benchmark, changed)
    return {key: checked.options.get(key) for key in changed}


def _merged(settings: Settings, *tables: Table) -> Table:
    """The keys that are among `settings`. A later table overrides an earlier one."""
    options: Table = {}
    for table in tables:
        own = {key: value for key, value in table.items() if key in settings}
        names = {settings[key].alternative_to or key for key in own}
        options = {
            k: v for k, v in options.items() if (settings[k].alternative_to or k) not in names
        }
        options |= own
    return options


def _checked_keys(table: Mapping[str, Any], special: list[str], where: str) -> Table:
    """Checks and normalizes the keys, which may also be written as flags."""
    known = [*special, *all_options()]
    checked: Table = {}
    for key, value in table.items():
        name = key.lower().removeprefix("--").replace("-", "_")
        if name not in known:
            raise UsageError(f"{where}: unknown key {key!r}. {_hint(key, name, known)}")
        if name in checked:
            raise UsageError(f"{where}: the key {name} is given twice.")
        accepted = all_options()[name].values if name in all_options() else None
        has_bool = accepted and any(isinstance(item, bool) for item in _values(value, name, where))
        if accepted and has_bool and not (accepted.is_switch or accepted is BOOLEAN):
            raise UsageError(f"{where}: {name}: true and false are not valid values.")
        checked[name] = value
    return checked


def _hint(key: str, name: str, known: list[str]) -> str:
    if name in _COMMAND_LINE_ONLY:
        return f"Give {flag_of(name)} on the command line."
    if key.isupper() and "_" in key:
        return f"For a variable, write env.{key}."
    if nearest := difflib.get_close_matches(name, known, n=2):
        # The second suggestion only if it is also a close match.
        close = difflib.get_close_matches(name, nearest[1:], cutoff=0.75)
        return f"Did you mean {' or '.join([nearest[0], *close])}?"
    return f"Known keys: {', '.join(known)}."


def _values(value: Any, key: str, where: str) -> list[Any]:
    if value == []:
        raise UsageError(f"{where}: {key}: the list is empty.")
    values = value if isinstance(value, list) else [value]
    return list({repr(item): item for item in values}.values())


def _axis(value: Any, key: str, where: str) -> list[Any]:
    """Commas separate values as in a flag, except in a label or a model name."""
    listed = isinstance(value, str) and key not in ("label", "model")
    return _values(value.split(",") if listed else value, key, where)


def _benchmarks(own: Table, where: str) -> list[str]:
    if "name" not in own:
        raise UsageError(f'{where}: the key name is missing, as in name = "allreduce".')
    names = _values(own.pop("name"), "name", where)
    chosen = list(dict.fromkeys(benchmark_name(name, f"{where}: name") for name in names))
    _check_used(own, chosen, where)
    return chosen


def _check_used(options: Table, used: Collection[str], where: str) -> None:
    for name in options:
        if not any(name in benchmarks()[one].flags for one in used):
            listed = " or ".join(sorted(used))
            raise UsageError(f"{where}: the key {name} does not apply to {listed}.")


def _variables(table: Any, where: str) -> dict[str, list[str]]:
    if not isinstance(table, dict):
        raise UsageError(f'{where}: env must be a table, as in env.NCCL_ALGO = ["Ring", "Tree"].')
    variables = {}
    for name, given in table.items():
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
            raise UsageError(f"{where}: env: {name!r} is not a valid variable name.")
        values = _values(given, f"env.{name}", where)
        if not all(isinstance(one, str | int | float) and "\0" not in str(one) for one in values):
            raise UsageError(f"{where}: env.{name} must be text, a number, or a list of them.")
        variables[name] = [str(int(one) if isinstance(one, bool) else one) for one in values]
    return variables


def _matrix(
    benchmark: str, options: Table, env: Mapping[str, list[str]], where: str, runs_so_far: int
) -> list[Request]:
    # A list for a flag that takes none becomes several runs.
    declared = benchmarks()[benchmark]
    swept = {k for k in options if declared.flags[k].takes_list} - {
        "ranks",
        *declared.single_valued,
    }
    axes = {k: [v] if k in swept else _axis(v, k, where) for k, v in options.items()}
    if runs_so_far + math.prod(map(len, (*axes.values(), *env.values()))) > MAX_RUNS:
        raise UsageError(f"{where}: its lists make too many runs; a suite's limit is {MAX_RUNS}.")
    with errors_at(where):
        return [
            replace(request, env=variables, origin=where)
            for variables in _combinations(env)
            for settings in _combinations(axes)
            for request in make_requests(benchmark, settings)
        ]


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[Table]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
