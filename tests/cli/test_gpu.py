"""One GPU is enough: NCCL with one rank, and Gloo on CUDA tensors with two."""

import os
import sys

import pytest

import own_models
from driving import flat, rows_of

pytestmark = pytest.mark.gpu

WITH_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
NCCL = ("--backend", "nccl", "--ranks", 1)
GLOO = ("--backend", "gloo", "--device", "cuda", "--ranks", 2)


@pytest.mark.parametrize("world", [NCCL, GLOO])
@pytest.mark.parametrize("more", [(), ("--overlap",)])
@pytest.mark.parametrize(
    "benchmark", ["allreduce", "broadcast", "allgather", "reduce-scatter", "reduce", "alltoall"]
)
def test_collectives(tmp_path, benchmark, more, world):
    sweep = ("--sizes", "4000004", "--chunks", "1M,none", "--iters", 6)
    rows = rows_of(benchmark, *sweep, *more, *world, "--out", tmp_path, env=WITH_GPU)
    assert [(row["status"], row["device"]) for row in rows] == [("ok", "cuda")] * 2


@pytest.mark.parametrize("world", [NCCL, GLOO])
def test_ddp_step(tmp_path, world):
    words = ("ddp-step", "--model", "tiny", "--precision", "bf16", "--iters", 6)
    for row in rows_of(*words, *world, "--out", tmp_path, env=WITH_GPU):
        assert row["status"] == "ok" and 0 < row["backward_s"] < row["time_s"]


@pytest.mark.parametrize("world", [NCCL, GLOO])
def test_ddp_step_with_compression(tmp_path, world):
    words = ("ddp-step", "--model", "tiny", "--compress", "fp16,bf16,powersgd", "--chunks", "64K")
    rows = rows_of(*words, *world, "--iters", 6, "--out", tmp_path, env=WITH_GPU)
    assert [row["status"] for row in rows] == ["ok"] * 3


def test_tune_on_a_users_model(tmp_path):
    words = ("tune", "--model", f"{own_models.__file__}:plain", "--iters", 6)
    rows = rows_of(*words, *GLOO, "--out", tmp_path, env=WITH_GPU)
    assert sum(row["recommended"] for row in rows) == 1 and all(row["predicted_s"] for row in rows)


@pytest.mark.parametrize("world", [NCCL, GLOO])
def test_barrier(tmp_path, world):
    (row,) = rows_of("barrier", *world, "--iters", 6, "--out", tmp_path, env=WITH_GPU)
    assert row["status"] == "ok"


def test_the_ring_on_one_nccl_rank(tmp_path):
    words = ("reduce-scatter", "--sizes", "1M", "--chunks", "none", "--algo", "ring", "--iters", 6)
    (row,) = rows_of(*words, *NCCL, "--out", tmp_path, env=WITH_GPU)
    assert row["status"] == "ok"


def test_a_launchers_ranks_see_that_they_share_a_gpu(started, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    one_gpu = {"CUDA_VISIBLE_DEVICES": WITH_GPU["CUDA_VISIBLE_DEVICES"].split(",")[0]}
    words = ("-m", "commbench", "allreduce", "--sizes", "1K", "--backend", "nccl")
    started.start([*torchrun, 2, *words], one_gpu, tmp_path)
    started.start([*torchrun, 1, *words, "--ranks", 1], one_gpu, tmp_path)
    shared, alone = started.ended(seconds=110)
    assert "ranks 0-1 would share one" in shared.stderr
    assert alone.returncode == 0 and "backend nccl" in flat(alone.stdout)


@pytest.mark.parametrize(
    ("words", "world"),
    [
        ("fsdp-step --model tiny --precision bf16 --offload off,on", NCCL),
        ("3d-step --model tiny --microbatches 2", NCCL),
        ("embedding-step --rows 1000", NCCL),
        ("fsdp-step --model tiny", GLOO),
        ("3d-step --model tiny --tp 2", GLOO),
    ],
)
def test_strategies(tmp_path, words, world):
    for row in rows_of(*words.split(), *world, "--iters", 6, "--out", tmp_path, env=WITH_GPU):
        assert row["status"] == "ok" and row["peak_memory_bytes"] > 0
