"""Checks an output folder before any time is spent. Light enough to fail within a second."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.machine import user_path


def prepare_folder(out: str | os.PathLike[str]) -> Path:
    folder = user_path(out)
    try:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"--out: {folder} is a file; give a folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"\0")
    except OSError as error:
        raise UsageError(f"--out: cannot write to {folder}: {error.strerror}.") from None
    return folder
