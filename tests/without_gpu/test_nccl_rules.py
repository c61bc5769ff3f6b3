"""Every benchmark on Gloo's ranks under NCCL's ordering rules. No GPU takes part."""

import json
from pathlib import Path

import pytest
import torch

from commbench.core.registry import benchmarks
from driving import commbench, flat, in_ranks, rows_of, suite_of
from in_order import Part, finish_time, transfer
from made_up_traces import job, write

PLANT = f"""
    import json, runpy
    from commbench.worker.backends.torch_backend import TorchBackend
    from commbench.worker.rank_runner import RankRunner
    calls = runpy.run_path({str(Path(__file__).with_name("nccl_rules.py"))!r})["impose"](around)
    TorchBackend.enqueues = True
    @around(RankRunner, "run_plan")
    def _(real, runner):
        real(runner)
        # It is the last table.
        if runner._plan.benchmark == "replay":
            (folder / f"calls-{{dist.get_rank()}}").write_text(json.dumps(calls()))
"""
MESSAGES = {"sizes": "48K", "chunks": "12K,none"}
TINY = {"model": "tiny", "seq": 8}
TABLES = [
    {"name": ["allreduce", "broadcast", "allgather", "reduce-scatter"], "algo": "native,ring"}
    | MESSAGES,
    {"name": ["reduce", "alltoall", "sendrecv", "gather", "scatter"], **MESSAGES},
    {"name": "allreduce", "groups": 2, "overlap": True, **MESSAGES},
    {"name": "barrier"},
    {"name": "pairs", "sizes": "8,64K"},
    {"name": "ddp-step", "chunks": "64K", "optimizer": "adam", **TINY},
    {"name": "tune", **TINY},
    {"name": "fsdp-step", "shard_size": 2, "layers_per_group": 1, "optimizer": "adam", **TINY},
    {"name": "3d-step", "tp": 2, "pp": 2, "optimizer": "adam", **TINY},
    {"name": "3d-step", "pp": 2, "schedule": "1f1b", **TINY},
    {"name": "ps-step", "servers": [1, 2], "host_sum": [False, True], "chunks": "256K", **TINY},
    {"name": "embedding-step", "rows": 100, "tables": 5, "dim": 8, "batch": 4},
]


def parts_of(call):
    if isinstance(call, dict):
        return [Part(call["group"], tuple(call["ranks"]))]
    # Batched and unbatched calls use different communicators, so they never match.
    return [transfer(sender, receiver, (*group,)) for *group, sender, receiver in call]


@pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"),
    reason="needs a torch whose flight recorder covers Gloo",
)
def test_all_ranks_use_their_communicators_in_one_order(tmp_path):
    commbench("import", write(tmp_path / "traces", job(ranks=4)), "--out", tmp_path / "job")
    replay = {"name": "replay", "results": str(tmp_path / "job")}
    shared = {"ranks": 4, "iters": 1, "warmup": 0, "link": "native"}
    env = in_ranks(tmp_path, PLANT) | {"TORCH_FR_BUFFER_SIZE": 10**5}
    suite = suite_of(tmp_path, *TABLES, replay, **shared)
    rows = rows_of("run", suite, "--out", tmp_path / "out", env=env)
    assert {row["benchmark"] for row in rows} == benchmarks().keys()
    assert {row["status"] for row in rows} == {"ok"}
    by_rank = [json.loads((tmp_path / f"plant/calls-{rank}").read_text()) for rank in range(4)]
    assert all(len(calls) > 1000 for calls in by_rank)
    finish_time([map(parts_of, calls) for calls in by_rank])

    # Gloo's calls block, so here the host takes all of every time.
    assert all(row["enqueue_s"] for row in rows if row["time_s"])
    assert {row["host_bound"] for row in rows if row["benchmark"] == "pairs"} == {True}
    assert "allreduce of 48 KiB takes" in (
        shown := flat(commbench("show", tmp_path / "out").stdout)
    )
    assert "native^" in shown and "A latency is left out" in shown
    assert "Nothing to fit" in commbench("predict", "--from", tmp_path / "out", code=2).stderr
