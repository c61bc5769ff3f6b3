"""Recognizes and reads the files of PyTorch's flight recorder."""

import re

from commbench.core.errors import InputError, UnknownInputError
from commbench.core.world import MAX_RANKS
from commbench.importers.importer import Content, Reading
from commbench.importers.job_files import Dump
from commbench.importers.logged import Hints
from commbench.jobs.hangs.flight_recorder import PICKLE_START, read_dump

_PICKLE = re.compile(PICKLE_START + rb"[\x02-\x05]")
_KEYS = re.compile(rb"profiling_name|pg_status|pg_config")
_RANK = re.compile(r"(?i).*rank[-_]?([0-9]{1,9})|.*?([0-9]{1,9})(?:\.[a-z][a-z0-9]*)*$")
# A larger pickle with none of a dump's keys is probably a model.
SMALL_BYTES = 2**20


def looks_like_dump(start: bytes) -> bool:
    if _PICKLE.match(start):
        return len(start) < SMALL_BYTES or bool(_KEYS.search(start))
    is_object = b"{" in start[:64] and b"traceEvents" not in start
    has_keys = b'"profiling_name"' in start or (b'"pg_config"' in start and b'"version"' in start)
    return is_object and has_keys


def read_dump_file(content: Content, hints: Hints) -> Reading[Dump]:
    named = _RANK.match(content.path.name)
    has_keys = _KEYS.search(content.data) is not None
    try:
        recorded = read_dump(content.data if _PICKLE.match(content.data) else content.take_utf8())
    except InputError as error:
        # Other pickles lie in the same folders.
        if has_keys or (named and not content.path.suffix.strip(".0123456789")):
            raise
        raise UnknownInputError(str(error)) from None
    if not named or (rank := int(named[1] or named[2])) >= MAX_RANKS:
        raise InputError("a dump's rank is only in its file's name, which must end with it")
    return Reading([Dump(*Dump.fields_of(content), rank, recorded)])
