"""What a rank is doing. Another thread can find all of this out while the rank hangs."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import sys
from collections import Counter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from .channel import RANK_VARIABLE
from .iterations import frames_from

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
# By group, direction and peer. Gloo's flight recorder leaves these out.
_messages: Counter[tuple[str, str, int]] = Counter()


def count_messages() -> None:
    for name in ("send", "recv") if dist.is_available() else ():
        setattr(dist.ProcessGroup, name, _counted(name, getattr(dist.ProcessGroup, name)))


def _counted(name: str, method: Any) -> Any:
    @functools.wraps(method)
    def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            _messages[group.group_name, name, args[1]] += 1
        return method(group, *args, **kwargs)

    return counted


def stack_of(frame: FrameType | None) -> list[tuple[str, str, int]]:
    """The innermost frame first."""
    return [
        (one.f_code.co_name, one.f_code.co_filename, one.f_lineno or 0)
        for one in frames_from(frame)
    ]


def place(thread: int) -> dict[str, Any] | None:
    """This process's rank, and what it knows of the job. None unless it is a rank."""
    variables = os.environ
    found: dict[str, Any] = {"job": " ".join(variables.get(name, "") for name in _JOB_VARIABLES)}
    if dist.is_available() and dist.is_initialized():
        backend = "nccl" if "nccl" in dist.get_backend_config() else dist.get_backend_config()
        found |= {"rank": dist.get_rank(), "size": dist.get_world_size()}
        return found | {"backend": backend.rpartition(":")[2]}
    frames = frames_from(sys._current_frames().get(thread))
    joining = next((one for one in frames if one.f_code.co_name == "init_process_group"), None)
    if joining is None and variables.get(RANK_VARIABLE) != str(os.getpid()):
        return None
    given = joining.f_locals if joining else {}
    for key, argument in (("rank", "rank"), ("size", "world_size")):
        number = given.get(argument, -1)
        found[key] = number if number >= 0 else int(variables.get(argument.upper(), -1))
    return found if min(found["rank"], found["size"]) >= 0 else None


def ranks_on_host(rank: int) -> list[int]:
    """As far as the launcher says."""
    first = rank - int(os.environ.get("LOCAL_RANK", 0))
    return list(range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", 0))))


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []


def call_count() -> int:
    count = 0
    for group in _groups():
        with contextlib.suppress(Exception):
            count += group._get_sequence_number_for_group()
    return count


def least_timeout_s() -> float:
    """After this long, a backend gives up on a call."""
    found = [float("inf")]
    for group in _groups():
        with contextlib.suppress(Exception):
            backends = map(group._get_backend, group._device_types)
            found += (one.options._timeout.total_seconds() for one in backends)
    return min(found)


# From torch 2.15, each backend has a recorder of its own.
_RECORDERS = (
    ("_dump_nccl_trace",),
    ("_dump_fr_trace",),
    ("_dump_fr_trace", "nccl2"),
    ("_dump_fr_trace", "nccl-lazy"),
)


def calls() -> dict[str, Any]:
    dumps, members = [], {}
    for name, *backend in _RECORDERS:
        # Without stack traces, which take seconds.
        with contextlib.suppress(Exception):
            dump = getattr(torch._C._distributed_c10d, name)(True, False, False, *backend)
            dumps.append(base64.b64encode(dump).decode())
    for group in _groups():
        with contextlib.suppress(Exception):
            members[group.group_name] = dist.get_process_group_ranks(group)
    messages = [[*key, count] for key, count in list(_messages.items()) if type(key[2]) is int]
    # Two names can stand for one recorder.
    dumps = list(dict.fromkeys(dumps))
    return {"dumps": dumps, "members": members, "messages": messages, "call_count": call_count()}
