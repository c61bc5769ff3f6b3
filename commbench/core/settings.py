"""Declares a setting once. Its flag, suite key, API keyword, column and JSON key follow from it."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from commbench.core.caching import cached_by_class
from commbench.core.errors import UsageError, check_range, choose, flag_of
from commbench.core.units import split_list

# The panels of --help.
WHAT, WHERE, SAMPLING, OUTPUT = "What to measure", "Where", "Sampling", "Output"
# What the API and suites accept for a flag that takes a list.
LIST = str | int | list[str | int]
FLOAT_LIST = str | float | list[str | float]
SWITCH_LIST = bool | str | list[bool | str]


@dataclass(frozen=True)
class Values:
    """What a flag accepts. `parse` takes the flag, for its messages, and a value of `type`."""

    metavar: str
    parse: Callable[[str, Any], Any] = lambda flag, given: given
    type: Any = str
    # Whether the flag with no value means on.
    is_switch: bool = False


def integer(least: int = 1, most: int = 10**4, metavar: str = "N") -> Values:
    def parse(flag: str, given: int | str) -> int:
        if isinstance(given, str) and not re.fullmatch("[0-9]{1,18}", given):
            raise UsageError(f"{flag}: {given!r} is not a positive whole number.")
        check_range(flag, int(given), least, most)
        return int(given)

    return Values(metavar, parse, int)


def one_of(
    names: Collection[str], aliases: Mapping[str, str] | None = None, metavar: str = "NAME"
) -> Values:
    return Values(metavar, partial(choose, names=names, aliases=aliases))


def empty_or(values: Values) -> Values:
    """Takes an empty value, as an unset shell variable gives, for no value."""
    return Values(values.metavar, lambda flag, text: values.parse(flag, text) if text else None)


def list_of(values: Values) -> Values:
    def parse(flag: str, given: Any) -> list[Any]:
        return list(dict.fromkeys(values.parse(flag, item) for item in split_list(flag, given)))

    return dataclasses.replace(values, parse=parse, type=SWITCH_LIST if values.is_switch else LIST)


def _parse_switch(flag: str, given: str | bool) -> bool:
    aliases = {"true": "on", "yes": "on", "1": "on", "false": "off", "no": "off", "0": "off"}
    return choose(flag, str(given), ("off", "on"), aliases) == "on"


SWITCH = Values("[on|off]", _parse_switch, bool, is_switch=True)
# A flag that takes no value.
BOOLEAN = Values("", type=bool)


@dataclass(frozen=True)
class Setting:
    # None for a value that is stored but has no flag.
    values: Values | None
    help: str = ""
    default: Any = None
    panel: str = WHAT
    # The option's name, if it is not the field's.
    option: str | None = None
    # The option that says the same in another way. In a suite, either overrides the other.
    alternative_to: str | None = None
    # Names a value in titles and legends: a format string or a function. The field's default is
    # named only with `always_labeled`.
    label: str | Callable[[Any], str] | None = None
    always_labeled: bool = False
    # The result format that added its column.
    since: int = 1
    # What benchmarks without this setting report for it.
    absent: Any = None
    # Whether `compare` matches cases by it, and whether it still does with --across benchmark.
    compared: bool = True
    across_benchmarks: bool = False
    # What changes along with it, and is therefore not matched under --across either.
    varies_with: tuple[str, ...] = ()

    def field(self, default: Any = ...) -> Any:
        """A dataclass field that stores this setting. Its default is the flag's, unless given."""
        default = self.default if default is ... else default
        return dataclasses.field(default=default, metadata={Setting: self})

    @property
    def takes_list(self) -> bool:
        return self.values is not None and self.values.type in (LIST, FLOAT_LIST, SWITCH_LIST)

    def parse(self, name: str, given: Any) -> Any:
        value = self.default if given is None else given
        return (
            self.values.parse(flag_of(name), value) if self.values and value is not None else None
        )


Settings = Mapping[str, Setting]


def stored(default: Any = None, *, compared: bool = False, **details: Any) -> Any:
    """A dataclass field that is a column of the results and has no flag."""
    return Setting(None, default=default, compared=compared, **details).field()


@cached_by_class
def settings_of(record: Any) -> dict[str, Setting]:
    """The setting of each field of a dataclass."""
    plain = Setting(None, compared=False)
    return {one.name: one.metadata.get(Setting, plain) for one in dataclasses.fields(record)}


def options_of(record: Any) -> dict[str, Setting]:
    return {one.option or name: one for name, one in settings_of(record).items() if one.values}


def check_options(settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that differ from their defaults, converted to the declared types."""
    from pydantic import ValidationError

    checked = {}
    for key, value in given.items():
        setting = settings[name := choose("option", key, settings)]
        try:
            if value is not None and setting.values:
                value = validator(setting.values.type)(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].lower()
            raise UsageError(f"{flag_of(name)}: {problem}, not {value!r}.") from None
        if value not in (None, setting.default):
            checked[name] = value
    return checked


@cached_by_class
def validator(kind: Any) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python


def parse_options(settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for every setting: the one given, its default, or None."""
    checked = check_options(settings, given)
    return {name: setting.parse(name, checked.get(name)) for name, setting in settings.items()}
