"""Finds a suite."""

from __future__ import annotations

import difflib
import os
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.machine import user_path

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
