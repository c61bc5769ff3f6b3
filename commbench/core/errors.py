"""The errors that users are meant to see."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from commbench.text.wording import encodable, printable

MAX_LABEL_LENGTH = 200

Number = TypeVar("Number", bound=float | None)
FailureKind = Literal[
    "died",
    "exception",
    "out-of-memory",
    "unreachable",
    "hang",
    "wrong-result",
    "ranks-alone",
    "no-connection",
    "large-messages-lost",
    "other",
]
# Failures of the link between two ranks.
NO_CONNECTION: FailureKind = "no-connection"
LARGE_LOST: FailureKind = "large-messages-lost"


@dataclass(frozen=True)
class Failure:
    """What went wrong, for logic to read. `ranks` and `hosts` are empty if none stands out."""

    kind: FailureKind = "other"
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()

    @classmethod
    def of(cls, kind: FailureKind, ranks: Sequence[int], hosts: Sequence[str]) -> Failure:
        """`hosts` has each rank's host."""
        return cls(kind, tuple(ranks), tuple(dict.fromkeys(hosts[rank] for rank in ranks)))

    @classmethod
    def from_text(cls, kind: FailureKind, text: str, hosts: Sequence[str]) -> Failure:
        """For sources that have only a message: other tools' logs, and results before format 6."""
        numbers = dict.fromkeys(map(int, re.findall(r"\b[Rr]ank ([0-9]{1,9})", text)))
        ranks = tuple(rank for rank in numbers if rank < len(hosts))
        named = {*re.findall(r"[\w.-]*\w", text), *(hosts[rank] for rank in ranks)}
        return cls(kind, ranks, tuple(one for one in dict.fromkeys(hosts) if one and one in named))


class ExplainedError(Exception):
    """One sentence for the user. `details` is a traceback or a log that belongs with it."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details
        # It has been printed, or another rank of a launcher's job prints it to the same place.
        self.is_duplicate = False
        if details:
            self.add_note(details)

    def print_once(self) -> None:
        if not self.is_duplicate:
            lines = *self.details.splitlines(), f"Error: {self}"
            print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
        self.is_duplicate = True


class UsageError(ExplainedError, ValueError):
    """Bad options or input. Nothing was measured."""


class NotApplicableError(UsageError):
    """A benchmark cannot take this model. A suite skips it, and goes on."""


class RunError(ExplainedError, RuntimeError):
    """A run ended early. `path` is the file with the cases that it finished, if there is one.

    In a suite or a sweep over ranks, `earlier` holds the runs before it.
    """

    def __init__(
        self,
        message: str,
        details: str = "",
        path: Path | None = None,
        failure: Failure | None = None,
    ) -> None:
        super().__init__(message, details)
        self.path = path
        self.failure = failure or Failure()
        self.earlier: list[Any] = []


class InputError(Exception):
    """Why a log or a trace, or a part of one, cannot be imported."""


class UnknownInputError(InputError):
    """In a folder, such a file is skipped."""

    def __init__(self, cause: str = "") -> None:
        super().__init__(
            cause
            or "not an nccl-tests, rccl-tests or OSU benchmark log, a PyTorch profiler trace, a "
            "flight recorder's dump, or a job's log with lines of NCCL or its watchdog"
        )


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


def check_range(flag: str, value: Number, least: float, most: float) -> Number:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} must be between {least:,} and {most:,}, not {value:,}.")
    return value


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_label(flag: str, label: str) -> str | None:
    if len(label) > MAX_LABEL_LENGTH:
        raise UsageError(f"{flag} is longer than the limit of {MAX_LABEL_LENGTH} characters.")
    if encodable(label) != label:
        raise UsageError(f"{flag} is not valid UTF-8 text.")
    return label or None
