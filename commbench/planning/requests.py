"""One run as the user asked for it, before it is planned for a machine."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from commbench.core.errors import UsageError, flag_of
from commbench.core.registry import all_options, benchmark_name, benchmarks
from commbench.core.settings import BOOLEAN, check_options
from commbench.core.units import parse_rank_counts
from commbench.core.variables import recordable


@dataclass(frozen=True)
class Request:
    benchmark: str
    # Those that differ from the defaults, as plain values that ranks can send to each other.
    options: dict[str, Any]
    # Variables to set in the ranks, with their values as results record them.
    env: dict[str, str] = field(default_factory=dict)
    # Its location in a suite file.
    origin: str | None = None
    # By device, further options that apply only there.
    by_device: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The values that those of `env` stand for. They are never sent to another host.
    actual_env: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def on(self, device: str) -> "Request":
        options = self.options | self.by_device.get(device, {})
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self, options=given, by_device={})

    def option(self, name: str) -> Any:
        return benchmarks()[self.benchmark].settings[name].parse(name, self.options.get(name))

    @property
    def command(self) -> str:
        """The command that repeats the run, however the run was started."""
        words = ["commbench", self.benchmark]
        for name, value in self.options.items():
            if name == benchmarks()[self.benchmark].argument:
                words.insert(2, str(value))
            elif name in all_options() and all_options()[name].values is BOOLEAN:
                words.append(flag_of(name if value else f"no_{name}"))
            else:
                items = value if isinstance(value, list) else [value]
                words += [flag_of(name), ",".join(map(str, items))]
        variables = (
            f"{name}={shlex.quote(value)} " for name, value in recordable(self.env).items()
        )
        return "".join(variables) + shlex.join(words)


@contextmanager
def errors_at(origin: str | None) -> Iterator[None]:
    """Adds the location in a suite to an error, and has it name the key in place of the flag."""
    try:
        yield
    except UsageError as error:
        if origin is None:
            raise
        message = re.sub(r"^--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise type(error)(f"{origin}: {message}", error.details) from None


def make_requests(name: str, given: Mapping[str, Any]) -> list[Request]:
    """One for each number of ranks."""
    benchmark = benchmarks()[benchmark_name(name)]
    counts = None if given.get("ranks") is None else parse_rank_counts("--ranks", given["ranks"])
    checked = check_options(all_options() | benchmark.settings, {**given, "ranks": None})
    # Another benchmark's setting is refused even at its default, which would not be measured.
    named = {key for key, value in given.items() if value is not None} & all_options().keys()
    foreign = named - benchmark.settings.keys()
    for key in sorted((checked.keys() | foreign) - benchmark.flags.keys()):
        reason = f", which {benchmark.without[key]}" if key in benchmark.without else ""
        raise UsageError(f"{flag_of(key)} does not apply to {benchmark.name}{reason}.")
    options = {key: checked[key] for key in benchmark.flags if key in checked}
    variants = [options | {"ranks": count} for count in counts] if counts else [options]
    return [Request(benchmark.name, one) for one in variants]
