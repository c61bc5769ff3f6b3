"""Writes and reads the Parquet files of all results."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from commbench.store.formats import ForeignError, UnreadableError, checked_version


def plain(value: Any) -> Any:
    """Arrow takes records as dictionaries."""
    if isinstance(value, tuple):
        return list(map(plain, value))
    if names := getattr(value, "__dataclass_fields__", None):
        return {name: plain(getattr(value, name)) for name in names}
    return value


def write_table(table: pa.Table, path: Path, replaces: bool, **options: Any) -> None:
    """Writes atomically. Unless it `replaces` it, an existing file is an error."""
    # In memory, because each of Arrow's many writes to a Python file would take the GIL.
    content = pa.BufferOutputStream()
    pq.write_table(table, content, write_page_checksum=True, **options)
    draft = path.with_name(f".{path.stem}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.getvalue())
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)
        except OSError:
            # Either the name is taken, or this file system has no hard links.
            if path.exists() and not replaces:
                raise
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def reading_table(path: Path) -> Iterator[pa.Table]:
    """Errors in converting the table count as damage too."""
    try:
        # Not a Python file: Arrow's threads need the GIL to release one, and doing so during
        # interpreter shutdown aborts the process.
        with pa.OSFile(os.fsencode(path)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            if "commbench_format" not in file.schema_arrow.names:
                raise ForeignError
            table = file.read()
        if not len(table):
            raise UnreadableError("damaged (it has no rows)")
        checked_version(table["commbench_format"][0].as_py())
        table.validate(full=True)
        yield table
    except PermissionError:
        raise UnreadableError(os.strerror(errno.EACCES)) from None
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        detail = str(error).strip().partition("\n")[0].partition(". ")[0][:100]
        raise UnreadableError(f"damaged, or not Parquet ({detail})") from None
