"""One GPU is enough for these tests. Where there are more, NCCL uses them all."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import own_models
from commbench.host.machine import probe_machine
from driving import commbench, flat, in_ranks, rows_of

pytestmark = pytest.mark.gpu

GPUS = probe_machine().gpus
RANKS = max(GPUS, 2)
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
WITH_GPU = {"CUDA_VISIBLE_DEVICES": VISIBLE}
NCCL = ("--backend", "nccl", "--ranks", GPUS)
GLOO = ("--backend", "gloo", "--device", "cuda", "--ranks", 2)
# NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts. They then
# communicate over loopback sockets, with NCCL's own kernels, streams and ordering rules.
AS_SEPARATE_HOSTS = """
    from commbench.worker import peers
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_NET="Socket")
    @around(peers, "select_device")
    def _(real, kind, gpu_index):
        return real(kind, 0)
"""


def rows_on_nccl(folder, ranks, *words):
    """Uses every GPU if the layout for `ranks` allows it. Any number will do for 3."""
    env, ranks = WITH_GPU, GPUS if ranks <= GPUS and (ranks == 3 or GPUS % ranks == 0) else ranks
    if ranks > GPUS:
        env = env | in_ranks(folder, AS_SEPARATE_HOSTS)
        (folder / "plant" / "share-gpu").touch()
    world = ("--backend", "nccl", "--ranks", ranks, "--timeout", 40)
    return rows_of(*words, *world, "--iters", 2, "--warmup", 0, "--out", folder / "out", env=env)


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
        assert row["tf32"] is False and bool(row["enqueue_s"]) == (world == NCCL)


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


def test_the_ring(tmp_path):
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


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (3, "allreduce --sizes 1200012 --chunks 256K,none --algo native,ring --op avg"),
        (3, "broadcast --sizes 1200012 --chunks 256K,none --algo native,ring"),
        (3, "allgather --sizes 1200012 --chunks 256K,none --algo native,ring"),
        (3, "reduce-scatter --sizes 1200012 --chunks 256K,none --algo native,ring"),
        (2, "reduce --sizes 1M --chunks 256K,none --mode back-to-back"),
        (2, "alltoall --sizes 1M --chunks 256K,none"),
        (3, "sendrecv --sizes 1M --chunks 256K,none"),
        (2, "allreduce --sizes 4M --chunks 1M,none --overlap"),
        (4, "allreduce --sizes 1M --chunks none --groups 2"),
        (2, "barrier"),
        (3, "pairs --between ranks --sizes 8,1M"),
        (2, "ddp-step --model tiny --chunks 64K,default --compress none,bf16,powersgd"),
        (2, "tune --model tiny"),
        (2, "fsdp-step --model tiny --zero 2,3 --offload off,on"),
        (4, "fsdp-step --model tiny --shard-size 2 --precision bf16"),
        (2, "3d-step --model tiny --tp 2 --sequence-parallel off,on"),
        (2, "3d-step --model tiny --pp 2 --schedule gpipe,1f1b,interleaved"),
        (4, "3d-step --model tiny --tp 2 --pp 2"),
        (4, "3d-step --model tiny --pp 2"),
        (3, "ps-step --model tiny --chunks 64K,none"),
        (4, "ps-step --model tiny --servers 2 --chunks 64K --host-sum off,on"),
        (2, "embedding-step --rows 1000"),
    ],
)
def test_several_nccl_ranks(tmp_path, ranks, words):
    rows = rows_on_nccl(tmp_path, ranks, *words.split())
    assert {(row["status"], row["backend"]) for row in rows} == {("ok", "nccl")}


def test_powersgd_on_the_cpu_beside_a_gpu(tmp_path):
    words = ("ddp-step", "--model", "tiny", "--compress", "powersgd", "--chunks", "64K")
    world = ("--device", "cpu", "--link", "native")
    (row,) = rows_of(*words, *world, "--iters", 2, "--out", tmp_path, env=WITH_GPU)
    assert (row["status"], row["device"]) == ("ok", "cpu")


def own_job(*flags):
    """The NCCL ranks of an ordinary script, which share a GPU if there is only one."""
    sharing = "NCCL_HOSTID=$$ NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo" if GPUS < 2 else ""
    script = Path(__file__).parents[2] / "bench/scripts/train.py"
    rank = "sh", "-c", f'{sharing} exec "$@"', "sh", sys.executable, script, "--device", "cuda"
    launcher = "torch.distributed.run", "--standalone", "--nproc-per-node", RANKS, "--no-python"
    return "--", sys.executable, "-m", *launcher, *rank, *flags


def rows_of_job(task, folder, *words):
    done = commbench(task, "--out", folder, "--format", "json", *words, env=WITH_GPU)
    return json.loads(done.stdout)


def test_profile_names_a_late_rank_and_replay_runs_its_collectives(tmp_path):
    rows = rows_of_job("profile", tmp_path, *own_job("--late-s", 0.2, "--late-in", "loader"))
    assert {(row["backend"], row["device"]) for row in rows} == {("nccl", "cuda")}
    assert [(row["rank"], row["late_cause"]) for row in rows if row["late_s"]] == [
        (RANKS - 1, "data-loader")
    ]
    assert [row["chunking"] for row in rows if row["in_use"]] == ["default"]
    replayed = rows_on_nccl(tmp_path, 2, "replay", tmp_path)
    assert {(row["status"], row["collective"]) for row in replayed} == {("ok", "allreduce")}


def test_profile_of_fsdp(tmp_path):
    rows = rows_of_job("profile", tmp_path, *own_job("--strategy", "fsdp"))
    assert {"allgather", "reduce-scatter"} <= {row["collective"] for row in rows}


def test_tune_inside_a_job(tmp_path):
    rows = rows_of_job("tune", tmp_path, "--iters", 6, *own_job("--cap", 0.01))
    assert len(rows) > 1 and sum(row["recommended"] for row in rows) == 1
    assert all(row["predicted_s"] for row in rows)


@pytest.mark.skipif(
    GPUS < 2 or not shutil.which("all_reduce_perf"), reason="needs two GPUs and nccl-tests"
)
def test_times_agree_with_nccl_tests(tmp_path):
    sweep = "-b", "16M", "-e", "256M", "-f", "4"
    command, env = ["all_reduce_perf", *sweep, "-g", str(GPUS)], os.environ | WITH_GPU
    log = subprocess.run(command, env=env, capture_output=True, check=True, timeout=300).stdout
    (tmp_path / "theirs.log").write_bytes(log)
    ours = commbench("allreduce", *sweep, "--format", "nccl-tests", "--out", tmp_path, env=WITH_GPU)
    (tmp_path / "ours.log").write_text(ours.stdout)

    def times_s(name):
        commbench("import", tmp_path / f"{name}.log", "--out", tmp_path / name)
        return [row["time_s"] for row in rows_of("show", tmp_path / name) if row["in_place"]]

    assert times_s("ours") == pytest.approx(times_s("theirs"), rel=0.15)


@pytest.mark.parametrize("name", ["gather", "scatter", "allgather"])
def test_float8_is_moved(tmp_path, name):
    (row,) = rows_on_nccl(tmp_path, 2, name, "-b", "1M", "-e", "1M", "-d", "f8e4m3")
    assert (row["status"], row["buffer_sets"]) == ("ok", 20)
