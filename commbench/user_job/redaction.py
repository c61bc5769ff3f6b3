"""The job's command line as results store it. Any word could be a secret, so few are kept."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from commbench.core.text import encodable
from commbench.core.variables import SECRET

HIDDEN = "***"
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]|-np|--")
_NAME = re.compile(r"(?:--|\+{0,2})[A-Za-z_][\w.-]*")
_SCRIPT = re.compile(r"[\w./~-]+\.(?:py|sh)|python[0-9.]*|torchrun|launch")
_HARMLESS = re.compile(r"-?[0-9]{0,6}\.?[0-9]{1,6}(?:e-?[0-9]{1,2})?|true|false", re.IGNORECASE)
_MODULE = re.compile(r"[A-Za-z_][\w.]*")


def redacted(command: Sequence[str]) -> str:
    """Keeps programs, scripts, the names of flags, and short numbers."""
    words = map(_shown, command[1:], command)
    return " ".join([encodable(PurePath(command[0]).name), *words])


def _shown(word: str, before: str) -> str:
    name, equals, value = word.partition("=")
    if SECRET.search(before) and _FLAG.fullmatch(before):
        return HIDDEN
    if equals and value.strip("=") and _NAME.fullmatch(name):
        is_harmless = _HARMLESS.fullmatch(value) and not SECRET.search(name)
        return word if is_harmless else f"{name}={HIDDEN}"
    if _FLAG.fullmatch(word) or _HARMLESS.fullmatch(word):
        return word
    if _SCRIPT.fullmatch(PurePath(word).name) and "://" not in word:
        return PurePath(word).name
    return word if before == "-m" and _MODULE.fullmatch(word) else HIDDEN
