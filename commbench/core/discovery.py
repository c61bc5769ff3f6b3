"""Loads the benchmarks' modules by name, so that no generic layer has to import one."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


@cache
def declared_benchmarks() -> list[Any]:
    package = import_module("commbench.benchmarks")
    specs = (import_module(f"{package.__name__}.{folder}.spec") for folder in package.FOLDERS)
    return [one for spec in specs for one in spec.BENCHMARKS]


def modules_of(case: type, name: str) -> Iterator[ModuleType]:
    """The modules of that name in the folder of a type of case, then in those of its base classes.

    `workload`, `summary` and `plots` need torch, NumPy and matplotlib, so they load on demand.
    """
    folders = (one.__module__.rpartition(".")[0] for one in case.__mro__[:-1])
    paths = dict.fromkeys(f"{folder}.{name}" for folder in folders)
    return (import_module(path) for path in paths if find_spec(path))
