"""Reads one rank's dump of PyTorch's flight recorder."""

import io
import math
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import Annotated, Any, NoReturn

import msgspec

from commbench.core.errors import InputError, UnknownInputError
from commbench.core.redaction import redacted_text
from commbench.core.world import MAX_RANKS
from commbench.jobs.hangs.record import DEFAULT_GROUP, RECEIVE, SEND, Frame, RecentCall, site_in
from commbench.jobs.record import UNKNOWN, TracedGroup
from commbench.jobs.traces.events import listed_ranks
from commbench.jobs.traces.known_kernels import operation_in
from commbench.jobs.traces.tensors import MAX_ELEMENTS, dtype_of
from commbench.text.wording import encodable

PICKLE_START = b"\x80"
# How many of a rank's pending calls, and of the calls before them, are kept.
MOST_PENDING, MOST_FINISHED = 64, 32
# The longest run of calls from which the next one is predicted.
MOST_CONTEXT = 512
# All ranks pass equally many elements of one type to these.
EQUAL_SIZES = ("allreduce", "allgather", "reduce-scatter", "broadcast", "reduce")
_MESSAGE = re.compile(r"(?:(send) [0-9]+->|recv [0-9]+<-)([0-9]{1,6})")
_LIBRARY = re.compile(
    r"-packages/|/lib/python3|(?:^|/)torch/|commbench_hook|^<|\.(?:cpp|h|c|so)$|^\?*$"
)
Count = Annotated[int, msgspec.Meta(ge=-1, lt=2**63 - 1)]


class PickledCodeError(InputError):
    """A pickle that could run code."""


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str] | None = None
    pg_id: Count = 0
    collective_seq_id: Count | None = None
    # In the first versions.
    seq_id: Count = 0
    input_sizes: list[list[Count]] = []
    output_sizes: list[list[Count]] = []
    input_dtypes: list[str] = []
    state: str = "scheduled"
    retired: bool = False
    time_created_ns: Count = 0
    timeout_ms: Count = 0
    frames: Any = None

    @property
    def group(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: Count


class _Group(msgspec.Struct):
    ranks: str | list[int] = ""
    desc: str | None = None


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}
    nccl_version: str = ""
    comm_lib_version: str = ""


@dataclass(frozen=True)
class Recorded:
    calls: tuple[RecentCall, ...]
    groups: Mapping[str, TracedGroup]
    backend: str | None
    version: str
    # Since the Unix epoch. None if it has no entries.
    last_call_at: float | None
    timeout_s: float


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        wanted = encodable(f"{module}.{name}"[:80])
        raise PickledCodeError(f"it is a pickle that asks for {wanted}, and so could run code")


def _decoded(data: bytes | bytearray) -> _Dump:
    try:
        if data.startswith(PICKLE_START):
            found = _DataUnpickler(io.BytesIO(data)).load()
        else:
            found = msgspec.json.decode(data)
    except PickledCodeError:
        raise
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise InputError(f"it is damaged or cut short ({type(error).__name__})") from None
    if not (isinstance(found, dict) and found.keys() & {"entries", "pg_config"}):
        raise UnknownInputError
    try:
        return msgspec.convert(found, _Dump)
    except msgspec.ValidationError as error:
        raise InputError(f"the dump is damaged ({error})") from None


def read_dump(data: bytes | bytearray, members: Mapping[str, Sequence[int]] = {}) -> Recorded:
    """`members` has the ranks of groups by name, which Gloo's dumps lack."""
    dump = _decoded(data)
    entries, groups = dump.entries, _groups(dump, members)
    pending, kinds = _pending(entries), _kinds(entries)
    unusual = _with_new_sizes(entries, pending)
    calls = tuple(
        _call(
            entries[n], groups[entries[n].group], pending[n], n in unusual or _is_unusual(kinds, n)
        )
        for n in _kept(entries, pending)
    )
    return Recorded(
        calls,
        {str(one.name): one for one in groups.values()},
        encodable(entries[-1].profiling_name.partition(":")[0][:20]) if entries else None,
        encodable((dump.comm_lib_version or dump.nccl_version)[:20]),
        (entries[-1].time_created_ns / 1e9 or None) if entries else None,
        max((one.timeout_ms for one in entries), default=0) / 1e3,
    )


def _groups(dump: _Dump, members: Mapping[str, Sequence[int]]) -> dict[str, TracedGroup]:
    descriptions = dict(one.process_group or (one.group, "") for one in dump.entries)
    found = {}
    for name in filter(None, descriptions | dump.pg_config | dict(members)):
        config = dump.pg_config.get(name, _Group())
        ranks = tuple(members.get(name) or _listed(str(config.ranks)))
        description = encodable(descriptions.get(name) or config.desc or "")[:200]
        # The groups that are split from one parent can share a name.
        unique = f"{name}@{ranks[0]}" if ranks and name != DEFAULT_GROUP else name
        found[name] = TracedGroup(encodable(unique), len(ranks) or None, ranks, description or None)
    if "" in descriptions:
        found[""] = TracedGroup("")
    return found


@lru_cache(maxsize=64)
def _listed(text: str) -> tuple[int, ...]:
    if max(ranks := listed_ranks(text, None), default=0) >= MAX_RANKS:
        raise InputError(f"it names more than the limit of {MAX_RANKS:,} ranks")
    return ranks


def _pending(entries: Sequence[_Entry]) -> list[bool]:
    """Gloo never updates `state`, and NCCL can retire a call that timed out."""
    found, finished, batches = [], set[tuple[str, object]](), dict[str, tuple[int | None, bool]]()
    for entry in reversed(entries):
        name, group = entry.profiling_name, entry.group
        if name.startswith("gloo"):
            found.append(not entry.retired)
            continue
        # Calls in one order finish in that order, even those whose entries are never updated.
        message = _MESSAGE.search(name) if " " in name else None
        order = group, message and message[0]
        is_pending = entry.state != "completed" and order not in finished
        # The last entry of a batch has the state of all.
        if name.endswith("coalesced"):
            batches[group] = entry.collective_seq_id, is_pending
        elif message and (batch := batches.get(group)) and batch[0] == entry.collective_seq_id:
            is_pending &= batch[1]
        if not is_pending:
            finished.add(order)
        found.append(is_pending)
    return found[::-1]


def _kept(entries: Sequence[_Entry], pending: Sequence[bool]) -> list[int]:
    """The indices of the first pending calls, the last finished ones, and each group's last."""
    calls = list(_without_batch_ends(entries))
    last = {entries[n].group: n for n in calls if " " not in entries[n].profiling_name}
    waiting = [n for n in calls if pending[n]][:MOST_PENDING]
    finished = [n for n in calls if not pending[n]][-MOST_FINISHED:]
    return sorted({*last.values(), *waiting, *finished})


def _without_batch_ends(entries: Sequence[_Entry]) -> Iterator[int]:
    """The entry that ends a batch of sends looks like a collective, but is none."""
    for number, entry in enumerate(entries):
        before = entries[number - 1] if number else None
        is_end = entry.profiling_name.endswith(":coalesced")
        if not (is_end and (before is None or _MESSAGE.search(before.profiling_name))):
            yield number


def _kinds(entries: Sequence[_Entry]) -> str:
    """A character for each call, so that a run of calls can be searched for as text."""
    codes: dict[object, int] = {}
    keys = ((one.group, one.profiling_name, *map(len, one.input_sizes[:1])) for one in entries)
    return "".join(chr(codes.setdefault(key, len(codes)) % 2**15) for key in keys)


def _is_unusual(kinds: str, index: int) -> bool:
    length = MOST_CONTEXT
    while length and not (length < index and kinds[index - length : index] in kinds[: index - 1]):
        length //= 2
    return bool(length) and kinds[index - length : index + 1] not in kinds[:index]


def _with_new_sizes(entries: Sequence[_Entry], pending: Sequence[bool]) -> set[int]:
    """The first pending call, if calls like it had a few sizes and types, and it has another."""
    if True not in pending:
        return set()
    first = entries[index := pending.index(True)]
    *earlier, own = (
        (str(one.input_sizes), *one.input_dtypes)
        for one in entries[: index + 1]
        if (one.profiling_name, one.group) == (first.profiling_name, first.group)
    )
    return {index} if 0 < len(set(earlier)) <= len(earlier) / 3 and own not in earlier else set()


def _call(entry: _Entry, group: TracedGroup, is_pending: bool, is_unusual: bool) -> RecentCall:
    name = entry.profiling_name.partition(":")[2]
    sequence = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
    fields: dict[str, Any] = {"operation": operation_in(name), "sequence": sequence}
    if message := _MESSAGE.search(name):
        place, ranks = int(message[2]), group.members
        peer = (
            ranks[place] if place < len(ranks) else place if group.name == DEFAULT_GROUP else None
        )
        fields = {"operation": SEND if message[1] else RECEIVE, "peer": peer}
    elif fields["operation"] in EQUAL_SIZES and not re.search("coalesced|sparse", name):
        sizes = (sum(map(math.prod, one)) for one in (entry.input_sizes, entry.output_sizes))
        dtype = next(iter(entry.input_dtypes), "")
        fields["elements"] = count if 0 < (count := max(sizes)) < MAX_ELEMENTS else None
        fields["dtype"] = dtype_of(dtype) or encodable(dtype.lower()[:20]) or None
    if fields["operation"] == "sendrecv":
        fields = {"operation": UNKNOWN}
    return RecentCall(
        group.name,
        is_pending=is_pending,
        has_started=entry.state == "started",
        is_unusual=is_unusual,
        site=_site(entry.frames) if is_pending or is_unusual else None,
        **fields,
    )


def is_users_file(path: str) -> bool:
    return not _LIBRARY.search(path)


def _site(frames: Any) -> Frame | None:
    try:
        listed = msgspec.convert(frames or [], list[_Frame])
    except msgspec.ValidationError:
        return None
    stack = [Frame(one.name, one.filename, one.line, is_users_file(one.filename)) for one in listed]
    if not ((site := site_in(stack)) and site.is_users):
        return None
    function, file = (encodable(text[:200]) for text in (site.function, PurePath(site.file).name))
    return Frame(function, redacted_text(file), site.line, is_users=True)
