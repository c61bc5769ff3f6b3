"""Lists the job's temporary files, because a stopped process does not remove its own."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
from typing import Any, Callable


def list_paths_in(list_path: str) -> None:
    """Each line has a path, and whether Python would have removed it by the script's end."""
    import shutil
    import tempfile

    def add(path: Any, is_disposable: bool) -> None:
        # The list does not exist on other hosts, or once commbench has ended.
        with contextlib.suppress(OSError), open(list_path, "a", opener=_open_existing) as file:
            file.write(json.dumps([os.path.abspath(os.fsdecode(path)), is_disposable]) + "\n")

    def made_folder(path: str, *args: Any, **kwargs: Any) -> None:
        add(path, sys._getframe(2).f_globals["__name__"] == "multiprocessing.util")

    def made_object(_: None, made: Any, *args: Any, **kwargs: Any) -> None:
        add(made.name, vars(made).get("_delete", True))

    def made_file(_: None, made: Any, *args: Any, **kwargs: Any) -> None:
        add(made.name, made._closer.delete)

    def registered(function: Any, _: Any, *args: Any, **kwargs: Any) -> None:
        if function in (shutil.rmtree, os.remove, os.unlink):
            add(args[0], True)

    _after(tempfile, "mkdtemp", made_folder)
    _after(tempfile, "mkstemp", lambda made, *args, **kwargs: add(made[1], False))
    _after(tempfile.TemporaryDirectory, "__init__", made_object)
    _after(tempfile._TemporaryFileWrapper, "__init__", made_file)
    _after(atexit, "register", registered)


def _open_existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_CREAT | os.O_NOFOLLOW)


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """`action` gets the result of each call, and then its arguments."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with contextlib.suppress(Exception):
            action(result, *args, **kwargs)
        return result

    setattr(owner, name, observed)
