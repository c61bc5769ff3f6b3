"""A vendor's published bus bandwidth, and what `--expect` takes."""

import difflib
import re
from dataclasses import dataclass
from functools import cache

from commbench.core.discovery import declared_benchmarks
from commbench.core.errors import UsageError
from commbench.core.units import GIB, parse_rate
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted


@dataclass(frozen=True)
class Platform:
    vendor: str
    name: str
    # Matches the name that the driver gives its GPUs.
    gpu: str
    gpus_per_host: int
    collective: str
    hosts: int
    # The smallest that the figure is for.
    size_gib: int
    busbw_gb_s: float
    source: str
    # A health check's limit, which a healthy machine exceeds. Otherwise it was measured.
    is_threshold: bool = True

    @property
    def size_bytes(self) -> int:
        return self.size_gib * GIB

    def has_layout(self, hosts: int, ranks: int) -> bool:
        """`hosts` is 0 if unknown."""
        return hosts in (0, self.hosts) and ranks == self.hosts * self.gpus_per_host

    @property
    def figure(self) -> str:
        verb = "requires" if self.is_threshold else "measured"
        return (
            f"{self.vendor} {verb} {self.busbw_gb_s:g} GB/s on {self.name}, for {self.collective} "
            f"of {format_bytes(self.size_bytes)} on {counted(self.hosts, 'host')} with "
            f"{self.gpus_per_host} GPUs{' each' if self.hosts > 1 else ''} (source: {self.source})"
        )


@cache
def platforms() -> dict[str, Platform]:
    return {one.name: one for benchmark in declared_benchmarks() for one in benchmark.platforms}


@dataclass(frozen=True)
class Expectation:
    """A rate or a platform. The fields are those of a run."""

    expect_bit_s: int | None = None
    expect_platform: str | None = None


def parse_expectation(flag: str, text: str) -> Expectation:
    if not text.strip()[:1].isalpha():
        return Expectation(parse_rate(flag, text))
    known = platforms().values()
    by_key = {_key(prefix + one.name): one.name for one in known for prefix in ("", one.vendor)}
    if name := by_key.get(_key(text)):
        return Expectation(None, name)
    nearest = [by_key[key] for key in difflib.get_close_matches(_key(text), by_key, 1)]
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise UsageError(
        f"{flag}: {text!r} is not a rate, as in 200gbit or 25GB/s, or a known platform.{hint} "
        f"Platforms: {', '.join(platforms())}."
    )


def _key(name: str) -> str:
    return re.sub(r"\(.*\)|standard|[^a-z0-9(]", "", name.lower())
