"""The one rule for what may be written down: no secret, and no home or temporary folder.

The hook loads this file inside the user's job, so it imports only the standard library, and works
on Python 3.9.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath

# What stands for a variable's value, and for a part of a text.
HIDDEN, MASK = "hidden", "***"
# InfiniBand's PKEY is a partition's number.
SECRET_NAME = re.compile(
    "(?i)(?<!_P)KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|BEARER"
    "|(?<![A-Z])(PWD?|PAT|PIN|OTP|PSK|DSN|CREDS?)$"
)
_SECRET_WORD = "(?i:pass(?:word|wd|phrase)?|pwd?|secret|token|key|credentials?|auth|signature)"
# No pattern masks a quote or a backslash, so that masking a part of a JSON string keeps it valid.
_SECRETS_IN_TEXT = (
    re.compile(r"""(://)[^\s"\\]+(?=@)"""),
    re.compile(r"""(://[^\s"'\\?]+\?)[^\s"'\\]+"""),
    re.compile(rf"""((?<![A-Za-z]){_SECRET_WORD} ?= ?'?|\bBearer )[^\s"'\\]+"""),
    re.compile(rf"""(--(?:[\w-]*[_-])?(?:{_SECRET_WORD}|pin)(?: |', '))[^\s"'\\]+"""),
    # As in a printed dictionary or in YAML. A plain "key" or "token" is seldom a secret there.
    re.compile(
        r"""((?i:pass(?:word|wd|phrase)|secret|(?:api|access|private|secret)[_-]?key"""
        r"""|(?:access|api|auth|hf|hub)[_-]?token)(?:\\?["']: ?\\?["']|: '?))[^\s"'\\]+"""
    ),
    re.compile(r"()\b(?:hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[bp]-|AKIA|eyJ)[\w.-]{16,}"),
)
_RANDOM = re.compile(r"(?=[A-Za-z0-9]*[A-Z0-9])(?=[A-Z0-9]*[A-Za-z])[A-Za-z0-9]{20,}")
_SECRET_IN_VALUE = re.compile(rf"""@|://|{_SECRET_WORD}["']?\s*[:=]""")
_SWITCH = re.compile(rf"(?i)[0-9]{{0,3}}|true|false|on|off|{HIDDEN}")
_STAND_IN = re.compile(rf"{HIDDEN}:[0-9a-f]{{1,6}}")
_HOMES, _TEMPORARY = (
    r"(?:/[\w.-]{1,40}){0,2}/(?:homes?|[Uu]sers)/(?:[a-z]/)?[\w.@-]+|/root",
    r"(?:/var|/private)?/tmp",
)
_LEAST_SECRET_LENGTH = 8

_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]|-np|--")
_NAME = re.compile(r"(?:--|\+{0,2})[A-Za-z_][\w.-]*")
_PROGRAM = re.compile(r"[\w./~+-]+")
_SCRIPT = re.compile(r"[\w.~-]+\.(?:py|sh)|python[0-9.]*|torchrun|launch")
# A number with more significant digits could be a numeric password.
_HARMLESS = re.compile(r"(?i)-?(?:[0-9]{0,3}\.[0-9]{1,6}|[0-9]{1,4}0{0,5})(?:e-?[0-9]{1,2})?")
_MODULE = re.compile(r"[A-Za-z_][\w.]*")


def redacted_text(text: str) -> str:
    """Masks passwords and tokens, and shortens the home and temporary folders in paths."""
    return text_redactor()(text)


def text_redactor() -> Callable[[str], str]:
    """`redacted_text` for many texts. It also masks the values of this process's own secrets."""
    environment = os.environ
    secrets = tuple(
        value
        for name, value in environment.items()
        if _is_secret_name(name) and len(value) >= _LEAST_SECRET_LENGTH and _is_like_secret(value)
    )
    folders = (environment.get(name, "").rstrip("/") for name in ("HOME", "TMPDIR"))
    return _redactor(secrets, *folders)


_is_secret_name = lru_cache(maxsize=None)(SECRET_NAME.search)


def _is_like_secret(value: str) -> bool:
    """Names such as TOKENIZER and SSH_AUTH_SOCK hold ordinary words and paths."""
    is_word = re.fullmatch(r"[a-z_. -]+|[0-9.]+|[/~].*|[\w.-]+/[\w.-]+", value)
    return not is_word and not re.search(r'["\\]', value)


@lru_cache(maxsize=4)
def _redactor(secrets: tuple[str, ...], home: str, temporary: str) -> Callable[[str], str]:
    # The longer first, since one can be inside the other.
    own = sorted({home: "~", temporary: "$TMPDIR"}.items(), key=lambda item: -len(item[0]))
    folders = [(re.escape(folder), name) for folder, name in own if folder]
    folders += [(_HOMES, "~"), (_TEMPORARY, "$TMPDIR")]
    paths = [(re.compile(rf"(?<![\w.~/-])(?:{one})(?![\w.-])"), name) for one, name in folders]
    # Programs put the user's name into temporary folders, as in torchinductor_alice.
    user = re.escape(os.path.basename(home) or "root")
    user_in_path = re.compile(rf"(\$TMPDIR/(?:[\w./-]*[_/-])?){user}(?![A-Za-z0-9])")

    @lru_cache(maxsize=2**16)
    def redact(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, MASK)
        for pattern in _SECRETS_IN_TEXT:
            text = pattern.sub(rf"\1{MASK}", text)
        if "/" in text:
            for pattern, name in paths:
                text = pattern.sub(name, text)
            text = user_in_path.sub(r"\1$USER", text)
        return text

    return redact


def redacted_value(name: str, value: str, is_known: bool) -> str:
    """A variable's value, or HIDDEN. An unknown variable keeps only a switch, such as 1."""
    if _STAND_IN.fullmatch(value):
        return value
    if SECRET_NAME.search(name):
        return HIDDEN
    if _SWITCH.fullmatch(value):
        return value
    if not is_known or _SECRET_IN_VALUE.search(value) or _RANDOM.search(value):
        return HIDDEN
    text = redacted_text(value.encode(errors="replace").decode())
    return HIDDEN if MASK in text else text


def redacted_variables(
    variables: Mapping[str, str], is_known: Callable[[str], object]
) -> dict[str, str]:
    """Leaves out those that are named like a secret, unless a suite gave them several values."""
    return {
        name: shown
        for name, value in sorted(variables.items())
        if (shown := redacted_value(name, value, bool(is_known(name)))) != HIDDEN
        or not SECRET_NAME.search(name)
    }


def redacted_command(command: Sequence[str]) -> str:
    """Any word could be a secret, so this keeps only programs, scripts, flags and short numbers."""
    program, *arguments = command
    first = PurePath(program).name if _PROGRAM.fullmatch(program) else _shown(program, "")
    words = [first, *map(_shown, arguments, command)]
    redact = text_redactor()
    kept = (MASK if _RANDOM.search(word) else redact(word) for word in words)
    return " ".join(kept).encode(errors="replace").decode()


def _shown(word: str, before: str) -> str:
    name, equals, value = word.partition("=")
    if _FLAG.fullmatch(before) and (SECRET_NAME.search(before) or before in ("-p", "-P")):
        return MASK
    if equals and value.strip("=") and _NAME.fullmatch(name):
        return word if _is_harmless(value) and not SECRET_NAME.search(name) else f"{name}={MASK}"
    if _FLAG.fullmatch(word) or _is_harmless(word):
        return word
    if _PROGRAM.fullmatch(word) and _SCRIPT.fullmatch(PurePath(word).name):
        return PurePath(word).name
    return word if before == "-m" and _MODULE.fullmatch(word) else MASK


def _is_harmless(word: str) -> bool:
    return bool(_HARMLESS.fullmatch(word)) or word.lower() in ("true", "false")
