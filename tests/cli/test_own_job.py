"""`profile`, `tune -- COMMAND` and `replay`, on real training scripts."""

import gzip
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import made_up_traces
from driving import (
    COMMBENCH,
    QUICK,
    Started,
    commbench,
    flat,
    is_gone,
    needs_pacing,
    rows_of,
    start_ranks,
)

SCRIPTS = Path(__file__).parents[2] / "bench" / "scripts"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
SMALL = (SCRIPTS / "train.py", "--layers", 4, "--width", 128, "--batch", 8)
GRADIENT_BYTES = 4 * 4 * (128 * 128 + 128)
WITH_HISTORY = (
    sys.executable,
    *SMALL,
    "--steps",
    40,
    "--accumulate",
    2,
    "--cap",
    0.06,
    "--history",
)
SHORT = ("--skip", 2, "--steps", 2)


def scoped(rows, scope):
    return [row for row in rows if row["scope"] == scope]


def job_rows(task, out, *words):
    return json.loads(commbench(task, "--out", out, "--format", "json", *words).stdout)


def losses(log):
    return [line.split()[1] for line in log.read_text().splitlines()]


@pytest.fixture(scope="module")
def losses_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with Started() as started:
        start_ranks(started, lambda rank: [*WITH_HISTORY, "losses"], folder)
        assert [done.returncode for done in started.ended(150)] == [0, 0]
    assert len(losses(folder / "losses")) == 40
    return losses(folder / "losses")


@needs_pacing
def test_profile_names_a_late_rank_and_replay_clears_the_network(tmp_path):
    late = "--late-s", 0.5, "--late-in", "loader"
    script = *SMALL, *late, "--api-key", "hunter2", "--lr", "3e-4"
    where = ("--link", "100mbit", "--pin")
    rows = job_rows(
        "profile", tmp_path, *where, "--skip", 2, "--steps", 3, "--", *TORCHRUN, *script
    )
    first, second = scoped(rows, "rank")
    assert (first["late_s"], second["late_rank"], second["late_cause"]) == (None, 1, "data-loader")
    assert (first["steps"], first["source"], first["link"]) == (3, "measured", "100mbit")
    (call,) = scoped(rows, "collective")
    assert (call["collective"], call["size_bytes"], call["calls"]) == (
        "allreduce",
        GRADIENT_BYTES,
        3,
    )
    assert [row["chunking"] for row in scoped(rows, "bucket") if row["in_use"]] == ["default"]

    (trace, _), (result,) = sorted(tmp_path.glob("traces/*/*")), tmp_path.glob("*.parquet")
    about = json.loads(gzip.decompress(trace.read_bytes()))["commbench"]
    assert (
        "--api-key *** --lr 3e-4" in about["command"]
        and about["rank"]["scheduler"] == "SCHED_BATCH"
    )
    assert b"hunter2" not in gzip.decompress(trace.read_bytes())
    assert "Already there" in flat(
        commbench("import", tmp_path / "traces", "--out", tmp_path).stdout
    )
    finding, *_ = rows_of("diagnose", result, code=1)
    assert (finding["kind"], finding["ranks"]) == ("late-rank", [1])

    (alone,) = rows_of("replay", tmp_path, *where, "--iters", 6, "--out", tmp_path)
    assert (alone["status"], alone["size_bytes"], alone["differences"]) == (
        "ok",
        GRADIENT_BYTES,
        None,
    )
    assert (alone["job_time_s"], alone["limited_by"]) == (call["time_s"], "late rank")
    names = {Path(line).stem for line in commbench("plot", tmp_path).stdout.splitlines()}
    assert names == {"job-causes", "job-timeline", "overlap", "replay"}


def test_hosts_leave_their_parts_and_the_losses_stay_the_same(started, losses_alone, tmp_path):
    profile, script = (*COMMBENCH, "profile", *SHORT, "--keep-running"), (*WITH_HISTORY, "seen")
    start_ranks(started, lambda rank: [*profile, "--out", f"host-{rank}", "--", *script], tmp_path)
    for done in started.ended(150):
        assert done.returncode == 0 and "give that to commbench import" in flat(done.stderr)
    assert losses(tmp_path / "seen") == losses_alone
    rows = rows_of("import", *tmp_path.glob("host-*"), "--out", tmp_path / "joined")
    assert [(row["rank"], row["steps"], row["buckets"]) for row in scoped(rows, "rank")] == [
        (0, 2, 4),
        (1, 2, 4),
    ]
    assert [row["calls"] for row in scoped(rows, "collective")] == [8] and scoped(rows, "bucket")


def test_one_task_reports_for_an_fsdp_job(started, tmp_path):
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    words = [*COMMBENCH, "profile", *SHORT, "--format", "json", "--", sys.executable, *SMALL]
    start_ranks(started, lambda rank: [*words, "--strategy", "fsdp"], tmp_path)
    first, second = started.ended(150)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    rows = json.loads(first.stdout)
    calls = (row for row in scoped(rows, "collective") if row["size_bytes"] == GRADIENT_BYTES // 4)
    assert {(row["collective"], row["phase"], row["role"], row["calls"]) for row in calls} == {
        ("allgather", "forward", "fsdp", 8),
        ("allgather", "backward", "fsdp", 8),
        ("reduce-scatter", "backward", "fsdp", 8),
    }
    assert len(scoped(rows, "rank")) == 2 and not scoped(rows, "bucket")


def test_each_call_is_known_by_what_the_script_called_and_where(started, tmp_path):
    script = Path(__file__).with_name("jobs") / "calling.py"
    flags = "--skip", 2, "--steps", 3, "--keep-running", "--format", "json"
    start_ranks(
        started,
        lambda rank: [*COMMBENCH, "profile", *flags, "--", sys.executable, script, 12],
        tmp_path,
    )
    first, second = started.ended(150)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    rows, lines = json.loads(first.stdout), script.read_text().splitlines()
    calls = {row["collective"]: row for row in scoped(rows, "collective")}
    assert {
        name: (row["size_bytes"], row["calls"], row["role"]) for name, row in calls.items()
    } == {
        "reduce-scatter": (64, 3, None),
        "allgather": (24, 3, None),
        "allreduce": (40, 3, "tp"),
        "alltoall": (40, 3, None),
        "sendrecv": (28, 3, None),
    }
    file, line = calls["reduce-scatter"]["call_site"].split(":")
    assert file == "jobs/calling.py" and "reduce_scatter_tensor" in lines[int(line) - 1]
    assert (calls["alltoall"]["imbalance"], calls["alltoall"]["busiest_rank"]) == (1.8, 1)
    assert all(row["wait_s"] is not None for row in calls.values())
    assert [(row["steps"], row["skipped_steps"]) for row in scoped(rows, "rank")] == [(3, [4])] * 2
    assert "again, with 6 later steps" in flat(first.stderr)


def test_tune_times_fsdps_settings_and_leaves_the_losses_identical(tmp_path):
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    job = sys.executable, SCRIPTS / "planted.py", "fsdp", "reshard", "accumulate", "tiny"
    tune = *COMMBENCH, "tune", *SHORT, "--iters", 1, "--format", "json", "--"
    for name, prefix in (("alone", ()), ("tuned", tune)):
        words = [*prefix, "env", "STEPS=24", f"HISTORY={name}", *job]
        with Started() as ranks:
            start_ranks(ranks, lambda rank, words=words: words, tmp_path)
            first, second = ranks.ended(150)
        assert (first.returncode, second.returncode) == (0, 0), first.stderr
    tuned = losses(tmp_path / "tuned")
    assert len(tuned) >= 20 and tuned == losses(tmp_path / "alone")[: len(tuned)]
    rows = json.loads(first.stdout)
    assert [len(row["changes"]) for row in rows] == [0, 1, 1, 2]
    assert rows[1]["extra_memory_bytes"] == 4 * 4 * (2 * 64 * 384 + 384 + 3 * 64)
    assert commbench("plot", tmp_path / "results").stdout.strip().endswith("tune.png")


@pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
def test_tune_times_caps_inside_a_trainer_under_accelerate(tmp_path):
    launch = (sys.executable, "-m", "accelerate.commands.launch", "--no_python", "--cpu")
    script = (*TORCHRUN, SCRIPTS / "trainer.py", "--width", 32, "--cap", 7, "--accumulate", 2)
    rows = job_rows("tune", tmp_path, *SHORT, "--iters", 2, "--chunks", "0", "--", *launch, *script)
    (own,) = (row for row in rows if row["in_use"])
    assert (own["benchmark"], own["bucket_cap_mb"], own["buckets"]) == ("tune", 7, 1)
    assert rows[0]["buckets"] == 76 and sum(row["recommended"] for row in rows) == 1
    assert all(row["samples"] == 2 and row["predicted_s"] for row in rows)


def test_tune_leaves_training_unchanged_and_uses_the_rounds_that_a_short_script_allows(
    started, losses_alone, tmp_path
):
    start_ranks(
        started, lambda rank: [*COMMBENCH, "tune", *SHORT, "--", *WITH_HISTORY, "tuned"], tmp_path
    )
    first, second = started.ended(150)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "The script ended after" in flat(first.stdout) and "the script's" in first.stdout
    assert losses(tmp_path / "tuned") == losses_alone
    assert commbench("plot", tmp_path / "results").stdout.strip().endswith("tune.png")


def test_a_crash_shows_its_traceback_once(tmp_path):
    done = commbench("profile", "--out", tmp_path, "--", *TORCHRUN, *SMALL, "--crash-at", 3, code=3)
    assert done.stderr.count("Traceback") == 1
    assert re.search(r"Error: Rank.* failed (first )?in step 3, .*train.py", flat(done.stderr))
    assert [path.name.partition("-")[0] for path in tmp_path.iterdir()] == ["snapshot"]


TRAINING = """
import torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
"""


@pytest.mark.parametrize(
    ("task", "code", "script", "message"),
    [
        ("profile", 3, "pass", "no Python process of it imported torch"),
        ("profile", 3, "raise SystemExit(7)", "exited with code 7 before its first step"),
        ("profile", 3, "import torch", "without stepping a torch.optim optimizer"),
        (
            "profile",
            3,
            TRAINING + "for _ in range(3): optimizer.step()",
            "after 3 steps, and tracing needs 10",
        ),
        ("profile", 2, "import torch\nwith torch.profiler.profile(): pass", "its own profiler"),
        ("tune", 2, TRAINING + "optimizer.step()", "uses neither DistributedDataParallel"),
    ],
    ids=range(6),
)
def test_a_script_that_cannot_be_profiled_gets_a_plain_message(
    tmp_path, task, code, script, message
):
    done = commbench(task, "--out", tmp_path, "--", sys.executable, "-c", script, code=code)
    assert message in done.stderr and "Traceback" not in done.stderr


def test_the_users_sitecustomize_runs_and_no_process_outlives_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    script = (
        "import os, sitecustomize, sys, time\n"
        "print(sitecustomize.MARK, sys.argv[1:], flush=True)\n"
        "if not os.fork():\n"
        "    os.setsid()\n"
        "    if os.fork(): os._exit(0)\n"
        "    print(os.getpid(), flush=True)\n"
        "time.sleep(170)"
    )
    words = (
        "tune",
        "--timeout",
        5,
        "--out",
        tmp_path,
        "--",
        sys.executable,
        "-c",
        script,
        "--static-graph",
    )
    done = commbench(*words, env={"PYTHONPATH": tmp_path}, code=3)
    mark, daemon = done.stdout.splitlines()
    assert mark == "theirs ['--static-graph']" and "has not stepped" in done.stderr
    assert not psutil.pid_exists(int(daemon)) or is_gone(psutil.Process(int(daemon)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile", "Give the job's command"),
        ("profile -- no-such-program", "Cannot run no-such-program"),
        ("profile --link 1gbit,2gbit -- true", "one link"),
        ("tune --model tiny -- true", "--model applies to a model"),
        ("tune --skip 3", "add -- COMMAND"),
        ("replay nowhere", "Cannot read nowhere"),
    ],
)
def test_bad_usage(tmp_path, words, message):
    assert message in commbench(*words.split(), code=2, cwd=tmp_path).stderr


def test_replay_runs_the_jobs_groups_and_says_that_the_hardware_differs(tmp_path):
    traces = made_up_traces.job(ranks=8)
    for rank, trace in enumerate(traces):
        for event in (one for one in trace["traceEvents"] if "Group size" in one["args"]):
            first = rank // 4 * 4 + rank % 2
            event["args"] |= {"Group size": 2, "Process Group Ranks": str([first, first + 2])}
            event["args"] |= {"Collective name": "_allgather_base", "dtype": "BFloat16"}
    commbench("import", made_up_traces.write(tmp_path / "traces", traces), cwd=tmp_path)
    done = commbench("replay", "--ranks", 4, *QUICK, "--format", "json", cwd=tmp_path)
    (row,) = json.loads(done.stdout)
    assert (row["collective"], row["dtype"], row["size_bytes"]) == ("allgather", "bfloat16", 2**20)
    assert (row["status"], row["group_size"], row["group_stride"], row["limited_by"]) == (
        "ok",
        2,
        2,
        None,
    )
    assert "Made-up GPU (here" in flat(done.stderr) and "8 ranks (here 4)" in flat(done.stderr)
