"""Exports rows as JSON, CSV or Markdown."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from commbench.text.wording import printable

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


def as_markdown(rows: Sequence[Row]) -> str:
    """Without the keys that no row has."""
    keys = [key for key in (rows[0] if rows else ()) if any(r.get(key) is not None for r in rows)]
    return markdown_table(keys, [[row.get(key) for key in keys] for row in rows]) if keys else ""


def markdown_table(
    titles: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[bool] = ()
) -> str:
    rules = ["---" if is_left else "---:" for is_left in left or [True] * len(titles)]
    lines = titles, rules, *(map(_markdown_cell, row) for row in rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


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
    return markdown_text(str(value))


def markdown_text(text: str) -> str:
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", text)


def as_parquet(rows: Sequence[Row]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values: list[object]) -> list[object]:
        # A column has one type, so a number beside lists becomes one. Objects become JSON.
        if any(isinstance(value, tuple) for value in values):
            return [(one,) if isinstance(one, int | float) else one for one in values]
        return [json.dumps(one) if isinstance(one, dict) else one for one in values]

    table = pa.table({key: column([row[key] for row in rows]) for key in rows[0]})
    pq.write_table(table, content := pa.BufferOutputStream())
    return bytes(content.getvalue())


def exported(rows: Sequence[Row], output_format: str) -> str:
    return {"json": as_json, "csv": as_csv, "markdown": as_markdown}[output_format](rows)
