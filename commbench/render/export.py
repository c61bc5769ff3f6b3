"""Exports rows as JSON, CSV or Markdown."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from commbench.core.text import printable

Row = Mapping[str, object]


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps(rows, indent=2, allow_nan=False) + "\n"


def as_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(rows[:1])
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return text.getvalue()


def _csv_cell(value: object) -> object:
    if isinstance(value, tuple | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run such a cell as a formula.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_markdown(rows: Sequence[Row], main_keys: Iterable[str] | None = None) -> str:
    """The main keys, by default all, without those that no row has."""
    wanted = main_keys or (rows[0] if rows else ())
    keys = [key for key in wanted if any(row.get(key) is not None for row in rows)]
    if not keys:
        return ""
    body = [[_markdown_cell(row.get(key)) for key in keys] for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (keys, ["---"] * len(keys), *body))


def _markdown_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ", ".join(map(_markdown_cell, value))
    if isinstance(value, dict):
        return _markdown_cell(tuple(f"{name}={text}" for name, text in value.items()))
    if isinstance(value, float):
        return f"{value:.4g}"
    text = printable(str(value)).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", text)


def exported(
    rows: Sequence[Row], output_format: str, main_keys: Iterable[str] | None = None
) -> str:
    if output_format == "markdown":
        return as_markdown(rows, main_keys)
    return as_json(rows) if output_format == "json" else as_csv(rows)
