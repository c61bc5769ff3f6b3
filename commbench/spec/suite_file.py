"""Finds a suite, and reads its file however an editor saved it."""

from __future__ import annotations

import difflib
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from commbench.spec.errors import UsageError
from commbench.spec.machine import user_path

MAX_SUITE_BYTES = 2**20
_PACKAGE = Path(__file__).parents[1]


def shipped_suites() -> dict[str, Path]:
    # A wheel holds them inside the package; a checkout, beside it.
    folder = _PACKAGE / "suites" if (_PACKAGE / "suites").is_dir() else _PACKAGE.parent / "suites"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_suite(given: str | os.PathLike[str]) -> Path:
    """A file of that name comes before a shipped suite."""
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


def read_suite_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SUITE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_SUITE_BYTES:
        raise UsageError(f"{path} is larger than a suite's limit of 1 MiB.")
    try:
        # This tells the Unicode encodings apart for any text that starts in ASCII, marked or not.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text; save it as such.") from None
    try:
        return tomllib.loads(re.sub("\r+\n?", "\n", text))
    except (tomllib.TOMLDecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.{_quoted(text, error)}") from None


def _quoted(text: str, error: Exception) -> str:
    found = re.search(r"line (\d+)", str(error))
    lines = re.split("\r+\n?|\n", text.rstrip())
    line = lines[min(int(found[1]), len(lines)) - 1 if found else -1].strip()[:80]
    bare = re.fullmatch(r"[\w-]+\s*=\s*[^\s\"'\[{].*", line)
    return f" That line is: {line}" + ' (text needs straight "quotes")' * bool(bare)
