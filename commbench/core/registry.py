"""Finds the benchmarks by name, so that no generic layer has to import one."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from commbench.core.errors import choose
from commbench.core.settings import Setting, settings_of

if TYPE_CHECKING:
    from commbench.core.benchmark import Benchmark


def kind_of(name: str, scope: str | None) -> str:
    return name if scope is None else f"{name}/{scope}"


@cache
def benchmarks() -> dict[str, Benchmark]:
    package = import_module("commbench.benchmarks")
    specs = (import_module(f"{package.__name__}.{folder}.spec") for folder in package.FOLDERS)
    return {kind_of(one.name, one.scope): one for spec in specs for one in spec.BENCHMARKS}


def runnable_benchmarks() -> dict[str, Benchmark]:
    return {name: benchmark for name, benchmark in benchmarks().items() if benchmark.planner}


def benchmark_aliases() -> dict[str, str]:
    """The other spellings of their names, such as those of nccl-tests and OSU."""
    return {
        alias: benchmark.name
        for benchmark in benchmarks().values()
        for alias in (benchmark.name.replace("-", "_"), *benchmark.aliases)
    }


def benchmark_name(given: str, subject: str = "benchmark") -> str:
    return choose(subject, given, runnable_benchmarks(), benchmark_aliases())


@cache
def all_options() -> dict[str, Setting]:
    return {name: one for each in benchmarks().values() for name, one in each.settings.items()}


@cache
def case_settings() -> dict[str, Setting]:
    """The fields of all benchmarks' cases."""
    cases = (benchmark.case for benchmark in benchmarks().values())
    return {name: one for case in cases for name, one in settings_of(case).items()}
