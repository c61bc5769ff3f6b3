import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from driving import (
    COMMBENCH,
    QUICK,
    TIMEOUT_S,
    commbench,
    endless_run,
    environment,
    flat,
    in_ranks,
    is_gone,
    rows_of,
    wait_until,
)

SMALL = ("allreduce", "--sizes", "1K,2K", "--chunks", "none", *QUICK)


def ending(parent, ranks):
    # Far below the two minutes after which a stuck rank would give up by itself.
    wait_until(lambda: all(map(is_gone, ranks)), seconds=20)
    _, errors = parent.communicate(timeout=TIMEOUT_S)
    assert "Traceback" not in errors
    return parent.returncode, errors


def statuses(folder):
    return [(row["status"], row["run_outcome"]) for row in rows_of("show", folder)]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_ranks_and_keeps_finished_cases(tmp_path, stop):
    with endless_run(tmp_path) as (parent, ranks):
        os.killpg(parent.pid, stop)
        assert ending(parent, ranks)[0] == 130
    assert statuses(tmp_path) == [("ok", "interrupted")]
    assert [path.suffix for path in tmp_path.iterdir()] == [".parquet"]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_is_named_and_finished_cases_are_kept(tmp_path, victim):
    with endless_run(tmp_path) as (parent, ranks):
        ranks[victim].kill()
        code, errors = ending(parent, ranks)
    assert code == 3 and f"Error: Rank {victim} died while" in errors
    assert statuses(tmp_path) == [("ok", "failed"), ("failed", "failed")]
    assert "It failed after 1 of 2 cases" in flat(commbench("show", tmp_path).stdout)


def test_a_stopped_rank_times_out(tmp_path):
    with endless_run(tmp_path, "--timeout", 20) as (parent, ranks):
        ranks[1].suspend()
        parent.wait(timeout=TIMEOUT_S)
        code, errors = ending(parent, ranks)
    assert code == 3 and "Rank 1 is stopped" in errors


def test_ranks_listen_on_loopback_only_and_die_with_a_killed_parent(tmp_path):
    with endless_run(tmp_path) as (parent, ranks):
        processes = (psutil.Process(parent.pid), *ranks)
        assert {one.laddr.ip for p in processes for one in p.net_connections()} == {"127.0.0.1"}
        parent.kill()
        ending(parent, ranks)
    assert statuses(tmp_path) == [("ok", "unfinished")]


def test_an_exception_in_a_rank_is_shown_once_with_its_rank(tmp_path):
    fault = """
        real = dist.all_reduce
        def faulty(tensor, **more):
            if len(tensor) == 512 and dist.get_rank() == 1:
                raise ValueError("planted")
            return real(tensor, **more)
        dist.all_reduce = faulty
    """
    words = (*SMALL, "--out", tmp_path / "out", "--format", "json")
    done = commbench(*words, env=in_ranks(tmp_path, fault), code=3)
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.endswith("Error: Rank 1 failed while measuring: ValueError: planted\n")
    assert '"status": "ok"' in done.stdout and '"status": "failed"' in done.stdout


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
    env = environment(in_ranks(tmp_path, "dist.all_reduce = lambda tensor, **more: None"))
    reader, writer = os.pipe()
    os.close(reader)
    out = tmp_path / "out"
    for words, code in (((*SMALL, "--out", out, "--format", "json"), 1), (("show", out), 0)):
        command = [*COMMBENCH, *map(str, words)]
        done = subprocess.run(command, stdout=writer, stderr=writer, env=env, timeout=TIMEOUT_S)
        assert done.returncode == code
    os.close(writer)
    assert statuses(out) == [("wrong", "complete")] * 2
