"""Builds a Typer command from declared settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from commbench.api import DEFAULT_FOLDER
from commbench.cli.nccl_tests_flags import translated
from commbench.core.errors import flag_of
from commbench.core.settings import (
    BOOLEAN,
    OUTPUT,
    SAMPLING,
    WHERE,
    Setting,
    Settings,
    Values,
    one_of,
)

EXIT_FINDING, EXIT_UNPROVEN = 1, 4
FORMATS = ("table", "json", "csv", "markdown")
FORMAT = Setting(one_of(FORMATS), f"{', '.join(FORMATS)}.", "table", OUTPUT)
NCCL_TESTS = "nccl-tests"
RESULT_FOLDER = Setting(Values("FOLDER"), "Where to save the run.", DEFAULT_FOLDER, OUTPUT)
TRACE = Setting(BOOLEAN, "Also write each rank's timeline as a trace for Perfetto.", False, OUTPUT)
VERBOSE = Setting(BOOLEAN, "Show every table and note.", False, OUTPUT)
_LAST_PANELS = (WHERE, SAMPLING, OUTPUT)


@dataclass(frozen=True)
class Argument:
    metavar: str
    help: str
    type: Any = str
    is_required: bool = False


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    panel: str
    # Takes every argument and flag as a keyword, with `format` parsed and the defaults filled in.
    function: Callable[..., None]
    flags: Settings
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    takes_nccl_tests_flags: bool = False

    def callback(self) -> Callable[..., None]:
        """A function with the signature that Typer reads."""

        def call(**given: Any) -> None:
            given |= {k: one.default for k, one in self.flags.items() if given[k] is None}
            if "format" in given:
                given["format"] = self.flags["format"].parse("format", given["format"])
            self.function(**given)

        ordered = sorted(self.flags.items(), key=lambda item: _panel_order(item[1].panel))
        parameters = [
            *(_argument(name, argument) for name, argument in self.arguments.items()),
            *(_option(name, setting) for name, setting in ordered),
        ]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {one.name: one.annotation for one in parameters}
        return call

    def for_typer(self, words: list[str]) -> list[str]:
        if self.takes_nccl_tests_flags:
            valued = {flag_of(k) for k, one in self.flags.items() if one.values is not BOOLEAN}
            words = translated(words, set(map(flag_of, self.flags)), valued)
        return self._with_switch_values(words)

    def _with_switch_values(self, words: list[str]) -> list[str]:
        """A switch on its own means on. Typer has no option whose value may be left out."""
        switches = {
            flag_of(k) for k, one in self.flags.items() if one.values and one.values.is_switch
        }
        # What follows -- is the user's own command.
        own = words[: words.index("--")] if "--" in words else words
        return [
            f"{word}=on" if word in switches and following.startswith("-") else word
            for word, following in zip(own, [*own[1:], "-"], strict=False)
        ] + words[len(own) :]


def _panel_order(panel: str) -> int:
    return _LAST_PANELS.index(panel) if panel in _LAST_PANELS else -1


def _parameter(name: str, kind: Any, info: Any, default: Any = None) -> inspect.Parameter:
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, annotation=Annotated[kind, info], default=default)


def _argument(name: str, argument: Argument) -> inspect.Parameter:
    info = typer.Argument(help=argument.help, metavar=argument.metavar, show_default=False)
    if argument.is_required:
        return _parameter(name, argument.type, info, inspect.Parameter.empty)
    return _parameter(name, argument.type | None, info)


def _option(name: str, setting: Setting) -> inspect.Parameter:
    values, default, text = setting.values, setting.default, setting.help
    assert values
    flag = flag_of(setting.option or name)
    if values is BOOLEAN and default is None:
        flag += f"/{flag_of(f'no_{name}')}"
    elif values is not BOOLEAN and default is not None and "default" not in text:
        shown = f"{default:g}" if type(default) is float else default
        shown = ("on" if default else "off") if type(default) is bool else shown
        text += f" Default: {shown}."
    kind = values.type if values.type in (int, float, list[str]) or values is BOOLEAN else str
    info = typer.Option(
        flag, help=text, metavar=values.metavar, rich_help_panel=setting.panel, show_default=False
    )
    return _parameter(name, kind | None, info)
