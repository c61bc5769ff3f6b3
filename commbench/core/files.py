"""Paths and files that users name: TOML files to read, and folders to write to."""

import json
import os
import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from commbench.core.errors import UsageError
from commbench.core.redaction import MASK, redacted_text

MAX_FILE_BYTES = 2**20
# The parser's time grows with the square of this.
MAX_KEY_PARTS = 16
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{MAX_KEY_PARTS}}}")


def decode(data: bytes | bytearray, errors: str = "replace") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than a {kind}'s limit of 1 MiB.")
    try:
        text = decode(data, errors="strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8."
        ) from None
    if _DEEP_KEY.search(text):
        raise UsageError(
            f"{path} has a key of more than the limit of {MAX_KEY_PARTS} dotted parts."
        )
    try:
        return tomllib.loads(re.sub("\r+\n?", "\n", text))
    except (tomllib.TOMLDecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.{_quoted(text, error)}") from None


def _quoted(text: str, error: Exception) -> str:
    found = re.search(r"line (\d+)", str(error))
    lines = re.split("\r+\n?|\n", text.rstrip())
    line = lines[min(int(found[1]), len(lines)) - 1 if found else -1].strip()[:80]
    bare = re.fullmatch(r"[\w.-]+\s*=\s*[^\s\"'\[{].*", line)
    hint = ' (text needs straight "quotes")' if bare else ""
    if variable := re.match(r"(env\.)?([A-Z][A-Za-z0-9_]*)\s*=\s*", line):
        line = variable[0] + MASK
    return f" That line is: {redacted_text(line)}{hint}"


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


def user_path(text: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's version raises on ~nobody)
