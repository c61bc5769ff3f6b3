"""The errors that users are meant to see."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commbench.core.results import Run

MAX_LABEL_LENGTH = 200


class ExplainedError(Exception):
    """One sentence for the user. `details` is a traceback or a log that belongs with it."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details
        # Under a launcher: another rank prints the same error to the same place.
        self.is_echo = False
        if details:
            self.add_note(details)


class UsageError(ExplainedError, ValueError):
    """Bad options or input. Nothing was measured."""


class RunError(ExplainedError, RuntimeError):
    """A run broke off. `path` holds the cases it had finished, if it got that far.

    In a suite or a sweep over ranks, `earlier` holds the runs before it.
    """

    def __init__(self, message: str, details: str = "", path: Path | None = None) -> None:
        super().__init__(message, details)
        self.path = path
        self.earlier: list[Run] = []


class Interruption(KeyboardInterrupt):
    """A signal ended the run. The message says which rank got it."""


def choose(
    flag: str, text: str, names: Collection[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The one of `names` that `text` means, in any letter case."""
    name = str(text).strip().lower()
    name = (aliases or {}).get(name, name)
    if name in names:
        return name
    nearest = difflib.get_close_matches(name, list(names), n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise UsageError(f"{flag}: unknown value {text!r}.{hint} Choose from {', '.join(names)}.")


def check_range(flag: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} must be between {least:,} and {most:,}, not {value:,}.")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_label(label: str) -> None:
    if len(label) > MAX_LABEL_LENGTH:
        raise UsageError(f"--label is longer than the limit of {MAX_LABEL_LENGTH} characters.")
    try:
        label.encode()
    except UnicodeEncodeError:
        raise UsageError("--label is not valid UTF-8 text.") from None
