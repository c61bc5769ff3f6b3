"""Plans on stand-in GPUs: a driver of a few lines, and a torch that is only a version.py."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import commbench as api
from commbench.core.registry import benchmarks
from commbench.planning.suites import shipped_suites
from driving import TIMEOUT_S, commbench, environment, flat, rows_of, suite_of
from made_up_traces import job, write

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)

HERE = Path(__file__).parent
H100_USABLE_BYTES = 0.9 * 80e9
SLURM = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID={rank} SLURM_LOCALID={local} "
    "SLURM_STEP_NUM_TASKS={size} SLURM_STEP_NUM_NODES={hosts}"
)
LAUNCHERS = {
    "torchrun": "TORCHELASTIC_RUN_ID=a RANK={rank} WORLD_SIZE={size} LOCAL_RANK={local} "
    "LOCAL_WORLD_SIZE={per_host}",
    "Open MPI": "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} "
    "OMPI_COMM_WORLD_LOCAL_RANK={local} OMPI_COMM_WORLD_LOCAL_SIZE={per_host}",
    "MPICH": "PMI_RANK={rank} PMI_SIZE={size} MPI_LOCALRANKID={local} MPI_LOCALNRANKS={per_host}",
    "PALS": "PALS_RANKID={rank} PALS_APID=a PMI_RANK={rank} PMI_SIZE={size} PMI_LOCAL_RANK={local}",
    "srun": SLURM,
    "srun in a shell": SLURM + " SLURM_PTY_PORT=4000",
    "env": "RANK={rank} WORLD_SIZE={size}",
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Gives the variables for a torch of that platform, on a host with these GPUs."""
    folder = tmp_path_factory.mktemp("stand-in")
    for platform, library in (("cuda", "libcuda.so.1"), ("hip", "hip/torch/lib/libamdhip64.so")):
        (torch := folder / platform / "torch" / "lib").mkdir(parents=True)
        (torch.parent / "__init__.py").write_text("raise ImportError('planning loaded torch')")
        (torch.parent / "version.py").write_text(f"__version__ = '2.13.0'\n{platform} = '7.0'\n")
        compile_it = ["cc", "-shared", "-fPIC", HERE / "driver.c", "-o", folder / library]
        subprocess.run(compile_it, check=True, timeout=TIMEOUT_S)

    def variables(gpus, platform="cuda"):
        libraries = folder if platform == "cuda" else ""
        return {
            "LD_LIBRARY_PATH": libraries,
            "PYTHONPATH": folder / platform,
            "STAND_IN_GPUS": gpus,
        }

    return variables


@pytest.fixture(scope="module")
def every_command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    api.import_logs(write(folder / "traces", job()), folder / "job")
    names = sorted(benchmarks().keys() - {"replay"})
    return suite_of(folder, {"name": names}, {"name": "replay", "results": str(folder / "job")})


def job_variables(launcher, hosts, per_host):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    template = f"{LAUNCHERS[launcher]} MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
    size, ranks = hosts * per_host, []
    for rank in range(size):
        host, local = divmod(rank, per_host)
        text = template.format(rank=rank, size=size, local=local, hosts=hosts, per_host=per_host)
        own = {"STAND_IN_HOST": str(host), "STAND_IN_CORES": str(list(range(64)))}
        ranks.append(dict(word.split("=") for word in text.split()) | own)
    return ranks


def planned(ranks, env, *suites):
    """Each suite's rows, and the notes."""
    command = [sys.executable, HERE / "plan_as_ranks.py", json.dumps(ranks), *suites]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_S, env=environment(env)
    )
    assert done.returncode == 0, done.stderr
    arrays = re.split(r"(?<=\])\n(?=\[)", done.stdout)
    assert len(arrays) == len(suites)
    return list(map(json.loads, arrays)), flat(done.stderr)


@pytest.mark.parametrize(("gpus", "hosts"), [(1, 1), (8, 1), (8, 2)])
@pytest.mark.parametrize("launcher", [None, *LAUNCHERS])
def test_every_command_and_suite_is_planned(stand_in, every_command, launcher, gpus, hosts):
    per_host = max(gpus, 2)
    ranks = [{"STAND_IN_HOST": "0", "STAND_IN_CORES": str(list(range(64)))}]
    if launcher:
        ranks = job_variables(launcher, hosts, per_host)
    env = stand_in(gpus, "hip" if hosts > 1 and not launcher else "cuda")
    # Each suite is a rendezvous of all ranks, and no launcher changes what a suite plans.
    suites = shipped_suites() if gpus == 1 or launcher in (None, "srun") else ()
    by_suite, notes = planned(ranks, env, every_command, *suites)
    rows = [row for rows in by_suite for row in rows]
    world = ("nccl", "cuda") if gpus > 1 else ("gloo", "cpu")
    size = len(ranks) if launcher else per_host
    assert {(row["backend"], row["device"], row["world_size"]) for row in rows} == {(*world, size)}
    assert all(bool(row["launcher"]) == bool(launcher) for row in rows)
    if gpus > 1:
        assert not any(row["emulated"] or row["memory_bytes"] > H100_USABLE_BYTES for row in rows)
        assert "CPU cores" not in notes and "hides" not in notes


@pytest.mark.parametrize("stages", [4, 8])
def test_a_deep_pipeline_fits_an_h100(stand_in, stages):
    rows = rows_of("3d-step", "--pp", stages, "--dry-run", env=stand_in(8))
    assert max(row["memory_bytes"] for row in rows) < H100_USABLE_BYTES


def test_a_broken_driver_is_quoted(stand_in):
    env = stand_in(8) | {"STAND_IN_ERROR": 802}
    said = "the CUDA driver failed with error 802 (system not yet initialized; is nvidia-fabric"
    assert f"not GPUs: {said}" in flat(commbench("allreduce", "--dry-run", env=env).stdout)
    assert said in commbench("allreduce", "--backend", "nccl", env=env, code=2).stderr


def test_one_hosts_broken_driver_is_named(stand_in, tmp_path):
    ranks = job_variables("srun", 2, 2)
    for variables in ranks[2:]:
        variables["STAND_IN_ERROR"] = "802"
    _, notes = planned(ranks, stand_in(2), suite_of(tmp_path, {"name": "barrier"}))
    assert "on gpu1, the CUDA driver failed" in notes


def test_slurms_defaults_get_a_warning(stand_in, tmp_path):
    ranks = job_variables("srun", 1, 4)
    for rank, variables in enumerate(ranks):
        variables |= {"STAND_IN_FIRST_GPU": str(rank), "STAND_IN_CORES": f"[{rank}]"}
    _, notes = planned(ranks, stand_in(1), suite_of(tmp_path, {"name": "barrier"}))
    assert "--cpus-per-task" in notes and "--ntasks-per-node 4 --gpus-per-node 4" in notes


def test_pairs_of_ranks_use_their_own_network_cards(stand_in, tmp_path):
    suite = suite_of(tmp_path, {"name": "pairs", "between": ["hosts", "ranks"]})
    (rows,), _ = planned(job_variables("srun", 2, 2), stand_in(2), suite)
    by_kind = {row["between"]: row["env"] for row in rows}
    assert by_kind == {"hosts": None, "ranks": {"NCCL_P2P_PXN_LEVEL": "0"}}


def test_steps_default_to_bfloat16_where_the_gpus_have_it(stand_in):
    (row, *_) = rows_of("ddp-step", "--dry-run", env=stand_in(8))
    assert row["precision"] == "bfloat16"
    done = commbench("ddp-step", "--dry-run", env=stand_in(8) | {"STAND_IN_OLD_GPUS": 1})
    assert "In float32 without TF32" in flat(done.stdout)


def test_nccl_is_timed_as_nccl_tests_does(stand_in):
    small, large = rows_of(
        "allgather",
        "-b",
        1000,
        "-e",
        128000,
        "-f",
        128,
        "-d",
        "f8e4m3",
        "--dry-run",
        env=stand_in(8),
    )
    assert (small["mode"], small["ops_per_sample"], small["buffer_sets"]) == (
        "back-to-back",
        20,
        20,
    )
    assert (small["size_bytes"], large["size_bytes"]) == (7 * 16 * 8, 128000)


def test_flags_override_a_suites_settings_for_gpus(stand_in):
    words = "run", "strategies", "--dry-run", "--global-batch", 56, "--link", "native"
    rows = rows_of(*words, env=stand_in(8))
    batches = {(row["benchmark"], row["batch"]) for row in rows}
    assert batches == {("ddp-step", 7), ("fsdp-step", 7), ("3d-step", 14), ("ps-step", 8)}
