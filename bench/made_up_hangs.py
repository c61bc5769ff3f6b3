"""Plants a fault in a made-up job, runs it until it hangs, and gives the flight recorder's dumps.

A rank's GPU runs its calls in order. Its host runs ahead, and launches a few more.
"""

from __future__ import annotations

import json
import pickle
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

KINDS = ("stuck", "dead", "extra-call", "skipped-call", "size", "type", "left-loop", "order", "gpu")
# TP, PP and DP.
LAYOUTS = ((1, 1, 4), (1, 1, 8), (2, 1, 4), (4, 1, 4), (2, 2, 4), (1, 4, 4), (4, 2, 4), (8, 2, 4))
STEPS, START_NS = 12, 1_800_000_000 * 10**9


@dataclass(frozen=True)
class Op:
    name: str
    description: str
    members: tuple[int, ...]
    elements: int = 1024
    dtype: str = "BFloat16"
    peer: int | None = None


@dataclass(frozen=True)
class Hang:
    kind: str
    culprits: set[int]
    dumps: dict[int, dict[str, Any]]

    def write(self, folder: Path, as_json: bool = False) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for rank, dump in self.dumps.items():
            data = json.dumps(dump).encode() if as_json else pickle.dumps(dump, protocol=2)
            (folder / f"comm_lib_trace_rank_{rank}").write_bytes(data)
        return folder


def step_of(rank: int, tp: int, pp: int, dp: int) -> list[Op]:
    size, stage = tp * pp * dp, rank // (tp * dp)
    tensor = tuple(range(rank - rank % tp, rank - rank % tp + tp))
    data = tuple(range(stage * tp * dp + rank % tp, (stage + 1) * tp * dp, tp))
    stages = tuple(range(rank % (tp * dp), size, tp * dp))

    def message(name: str, other: int) -> list[Op]:
        return [Op(name, "mesh_pp", stages, peer=stages[other])] if 0 <= other < pp else []

    layers = [Op(name, "mesh_tp", tensor) for name in ("_all_gather_base", "_reduce_scatter_base")]
    layers = layers * 2 if tp > 1 else []
    forward = [*message("recv", stage - 1), *layers, *message("send", stage + 1)]
    backward = [*message("recv", stage + 1), *layers, *message("send", stage - 1)]
    gradients = [Op("all_reduce", "mesh_dp", data, 2**20 + bucket) for bucket in range(3)]
    return [*forward, *backward, *gradients, Op("all_reduce", "default_pg", tuple(range(size)), 1)]


def hang(seed: int, kind: str | None = None, layout: tuple[int, int, int] | None = None) -> Hang:
    """The kind "none" gives a job that has finished."""
    draw = random.Random(seed)
    kind, layout = kind or draw.choice(KINDS), layout or draw.choice(LAYOUTS)
    size = layout[0] * layout[1] * layout[2]
    programs = [step_of(rank, *layout) * STEPS for rank in range(size)]
    culprit = draw.randrange(size)
    own = programs[culprit]
    at = draw.randrange(len(own) // 2, len(own) - len(own) // 4)
    if kind not in ("stuck", "dead"):
        at = next(n for n in count(at) if own[n].peer is None)
    programs[culprit] = _with_fault(kind, own, at)
    done = _run(programs)
    if kind != "none" and done == list(map(len, programs)):
        # The fault did no harm.
        return hang(seed + 10**6, kind, layout)
    dumps = {
        rank: dump_of(rank, own, done[rank], done[rank] + draw.randint(1, 12))
        for rank, own in enumerate(programs)
    }
    if kind == "gpu":
        # After a CUDA error, its calls no longer seem to finish.
        dumps[culprit] = dump_of(culprit, programs[culprit], at, len(programs[culprit]))
    if kind == "dead":
        del dumps[culprit]
    elif draw.random() < 0.3:
        del dumps[draw.choice([rank for rank in dumps if rank != culprit])]
    return Hang(kind, {culprit}, dumps)


def _with_fault(kind: str, own: list[Op], at: int) -> list[Op]:
    before, (op, *after), everyone = own[:at], own[at:], own[-1]
    other = next(n for n, one in enumerate(after) if one.members != op.members or one != op)
    return {
        "stuck": before,
        "dead": before,
        "extra-call": [*before, replace(everyone, name="broadcast"), op, *after],
        "skipped-call": [*before, *after],
        "size": [*before, replace(op, elements=op.elements + 8), *after],
        "type": [*before, replace(op, dtype="Float"), *after],
        "left-loop": [*own[: len(own) // 2], replace(everyone, name="all_reduce_barrier")],
        "order": [*before, after[other], *after[:other], op, *after[other + 1 :]],
        "gpu": [*before, op, *after[:2]],
        "none": own,
    }[kind]


def _run(programs: list[list[Op]]) -> list[int]:
    """How many calls each rank finishes. Calls that differ never finish."""
    done = [0] * len(programs)

    def head(rank: int) -> Op | None:
        return programs[rank][done[rank]] if done[rank] < len(programs[rank]) else None

    def meeting(rank: int) -> tuple[int, ...]:
        if not (op := head(rank)):
            return ()
        if op.peer is None:
            return op.members if all(head(one) == op for one in op.members) else ()
        opposite = replace(op, name="send" if op.name == "recv" else "recv", peer=rank)
        return (rank, op.peer) if head(op.peer) == opposite else ()

    while ranks := {one for rank in range(len(programs)) for one in meeting(rank)}:
        for rank in ranks:
            done[rank] += 1
    return done


def _group_name(op: Op) -> str:
    places = {"mesh_tp": 1, "mesh_pp": 2, "mesh_dp": 3}
    return str(places[op.description] + 4 * op.members[0]) if op.description in places else "0"


def dump_of(rank: int, program: list[Op], finished: int, launched: int) -> dict[str, Any]:
    groups = {
        _group_name(op): {"desc": op.description, "ranks": str(list(op.members))}
        for op in dict.fromkeys(program[:40])
    }
    entries = list(_entries(rank, program[:launched], finished))
    return {"version": "2.10", "pg_config": groups, "pg_status": {}, "entries": entries[-2000:]}


def _entries(rank: int, launched: list[Op], finished: int) -> Iterator[dict[str, Any]]:
    counts: Counter[tuple[str, bool]] = Counter()
    frames = [{"name": "train_step", "filename": "/home/ada/train.py", "line": 41}] * 12
    for number, op in enumerate(launched):
        group, name = _group_name(op), op.name
        counts[group, op.peer is None] += 1
        if op.peer is not None:
            arrow = "->" if name == "send" else "<-"
            name += f" {op.members.index(rank)}{arrow}{op.members.index(op.peer)}"
        yield {
            "record_id": number,
            "process_group": (group, op.description),
            "collective_seq_id": counts[group, True],
            "p2p_seq_id": counts[group, False],
            "profiling_name": f"nccl:{name}",
            "time_created_ns": START_NS + number * 10**6,
            **{f"{side}_sizes": [[op.elements]] for side in ("input", "output")},
            **{f"{side}_dtypes": [op.dtype] for side in ("input", "output")},
            "state": "completed" if number < finished else "scheduled",
            "retired": number < finished,
            "timeout_ms": 600_000,
            "is_p2p": op.peer is not None,
            "frames": frames,
        }
