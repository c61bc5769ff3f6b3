import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from commbench import api
from commbench.core.errors import Failure
from driving import (
    COMMBENCH,
    QUICK,
    TIMEOUT_S,
    Endless,
    commbench,
    environment,
    flat,
    in_ranks,
    rows_of,
    statuses,
)

ONE_RANK = ("allreduce", "--ranks", 1, "--chunks", "none")
SMALL = (*ONE_RANK, "--sizes", "1K,2K", *QUICK)


FAILED = [("ok", "failed"), ("failed", "failed")]


def start(started, endless, out, *words):
    parent = started.start([*COMMBENCH, *words, "--out", out], endless.env)
    endless.await_second_case(out)
    return parent, started.workers()


def ending(started):
    (done,) = started.ended()
    assert "Traceback" not in done.stderr
    return done.returncode, flat(done.stderr)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_an_interrupt_ends_the_ranks_and_keeps_finished_rounds(started, endless, out):
    parent, _ = start(started, endless, out, *endless.words)
    os.killpg(parent.pid, signal.SIGINT)
    code, errors = ending(started)
    assert code == 130 and "got SIGINT while measuring" in errors
    assert statuses(out) == [("ok", "interrupted")]
    assert [path.suffix for path in out.iterdir()] == [".parquet"]
    assert [(row["samples"], row["checked"]) for row in rows_of("show", out)] == [(300, False)]
    assert "kept for 1 case, unchecked" in flat(commbench("show", out).stdout)


def test_a_dead_rank_is_named_and_finished_rounds_are_kept(started, endless, out):
    _, ranks = start(started, endless, out, *endless.words)
    ranks[0].kill()
    code, errors = ending(started)
    assert code == 3 and "Error: Rank 0 died while measuring" in errors
    assert statuses(out) == FAILED
    (run,) = api.load(out)
    assert run.outcome_failure == run.results[1].failure == Failure("died", (0,), (*run.hosts,))
    assert "It failed after 0 of 2 cases" in flat(commbench("show", out).stdout)


def test_a_stopped_rank_times_out(started, endless, out):
    _, ranks = start(started, endless, out, *endless.impatient)
    ranks[1].suspend()
    code, errors = ending(started)
    assert code == 3 and "while measuring. Rank 1 is stopped" in errors
    assert statuses(out) == FAILED


def test_a_rank_that_hangs_in_its_subgroup_is_named(started, tmp_path, out):
    fault = """
        @around(dist, "all_reduce")
        def _(real, tensor, **more):
            if (folder / "started").exists() and dist.get_rank() == 3:
                time.sleep(600)
            return real(tensor, **more)
        # As if on two hosts, so that some ranks also exchange clock readings.
        from commbench.worker.peers import Peers
        Peers.hosts = property(lambda self: ["a", "a", "a", "b"], lambda self, hosts: None)
    """
    endless = Endless(tmp_path, started, fault)
    start(started, endless, out, *endless.impatient, "--ranks", 4, "--groups", 2)
    code, errors = ending(started)
    assert code == 3 and "while measuring. Rank 3 keeps the others waiting" in errors
    assert [status for status, _ in statuses(out)] == ["ok", "ok", "failed", "failed"]


def test_ranks_listen_on_loopback_only_and_die_with_a_killed_parent(started, endless, out):
    parent, ranks = start(started, endless, out, *endless.words)
    processes = (psutil.Process(parent.pid), *ranks)
    assert {one.laddr.ip for p in processes for one in p.net_connections()} == {"127.0.0.1"}
    # Even a rank that is stopped at that moment must end.
    ranks[1].suspend()
    parent.kill()
    ending(started)
    assert statuses(out) == [("ok", "unfinished")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_rank_that_runs_out_of_memory_is_named_with_one_traceback(tmp_path, out):
    # Gloo's all-gather allocates a copy of the message in each call.
    fault = """
        import resource
        from commbench.worker.loop import TimingLoop
        rounds = []
        @around(TimingLoop, "round")
        def _(real, *arguments):
            rounds.append(None)
            if len(rounds) == 2 and dist.get_rank() == 1:
                resource.setrlimit(resource.RLIMIT_AS, (1, 1))
            return real(*arguments)
    """
    words = ("allgather", "--sizes", "8,80M", "--chunks", "none", *QUICK, "--out", out)
    done = commbench(*words, "--format", "json", env=in_ranks(tmp_path, fault), code=3)
    assert done.stderr.count("Traceback") == 1
    assert "Error: Rank 1 failed while measuring: out of memory" in done.stderr
    assert [row["status"] for row in json.loads(done.stdout)] == ["ok", "failed"]
    assert statuses(out) == FAILED


def test_a_full_disk_ends_the_run_and_what_was_saved_stays_whole(tmp_path):
    disk, kept = tmp_path / "disk", tmp_path / "kept"
    disk.mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=32k none {disk}"
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("cannot mount a small file system")
    words = (*ONE_RANK, "--sizes", "4..400:+4", "--iters", 40, "--out", disk)
    run = shlex.join(map(str, (*COMMBENCH, *words)))
    script = f"{mount}; {run}; code=$?; cp -a {disk} {kept}; exit $code"
    done = subprocess.run(
        [*private, script], capture_output=True, text=True, env=environment(), timeout=TIMEOUT_S
    )
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert "No space left on device" in done.stderr and "reads like a result" in done.stderr
    assert [path.suffix for path in kept.iterdir()] == [".journal"]
    rows = rows_of("show", kept)
    assert 1 < len(rows) < 100
    assert [(row["size_bytes"], row["samples"], row["checked"]) for row in rows] == [
        (4 + 4 * index, 4, False) for index in range(len(rows))
    ]


def test_a_rank_that_cannot_start_shows_its_output(tmp_path):
    env = in_ranks(tmp_path, "print('no luck', flush=True); os._exit(7)")
    done = commbench(*SMALL, "--out", tmp_path / "out", env=env, code=3)
    assert "no luck" in done.stderr and "died while starting: exit code 7" in done.stderr
    assert list((tmp_path / "out").iterdir()) == []


def test_two_runs_at_once_share_a_folder(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: commbench(*SMALL, "--out", tmp_path), range(2)))
    assert statuses(tmp_path) == [("ok", "complete")] * 4


def test_a_closed_pipe_changes_neither_the_run_nor_its_exit_code(tmp_path):
    env = environment(
        in_ranks(tmp_path, 'around(dist, "all_reduce")(lambda _, data: data.add_(1))')
    )
    reader, writer = os.pipe()
    os.close(reader)
    out = tmp_path / "out"
    for words, code in (((*SMALL, "--out", out, "--format", "json"), 1), (("show", out), 0)):
        command = [*COMMBENCH, *map(str, words)]
        done = subprocess.run(command, stdout=writer, stderr=writer, env=env, timeout=TIMEOUT_S)
        assert done.returncode == code
    os.close(writer)
    assert statuses(out) == [("wrong", "complete")] * 2
