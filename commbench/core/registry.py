"""The benchmarks, by name."""

from functools import cache

from commbench.core.benchmark import Benchmark
from commbench.core.discovery import declared_benchmarks
from commbench.core.errors import choose
from commbench.core.settings import Setting


@cache
def benchmarks() -> dict[str, Benchmark]:
    return {one.name: one for one in declared_benchmarks()}


def benchmark_aliases() -> dict[str, str]:
    """The other spellings of their names, such as those of nccl-tests and OSU."""
    return {
        alias: benchmark.name
        for benchmark in benchmarks().values()
        for alias in (benchmark.name.replace("-", "_"), *benchmark.aliases)
    }


def benchmark_name(given: str, subject: str = "benchmark") -> str:
    return choose(subject, given, benchmarks(), benchmark_aliases())


@cache
def all_options() -> dict[str, Setting]:
    return {name: one for each in benchmarks().values() for name, one in each.settings.items()}
