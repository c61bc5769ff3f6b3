"""What a run does with its time, and what it notices about the machine."""

import os
import sys

import pytest

from driving import QUICK, commbench, flat, in_ranks, rows_of

SMALL = ("allreduce", "--sizes", "1K", "--chunks", "none")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@on_linux
def test_a_busy_neighbor_is_reported_by_the_table_compare_and_diagnose(started, tmp_path):
    # A rank that only computes always wants its core, whatever else runs.
    computing = """
        @around(dist, "all_reduce")
        def _(real, *arguments, **more):
            (folder / "computing").touch()
            until = time.process_time() + 0.05
            while time.process_time() < until:
                pass
            return real(*arguments, **more)
    """
    # It leaves the cores to other tests until the ranks have started.
    neighbor = "while [ ! -e plant/computing ]; do sleep 0.1; done; while :; do :; done"
    two_cores = set(sorted(os.sched_getaffinity(0))[:2])
    for core in two_cores:
        os.sched_setaffinity(started.start(["sh", "-c", neighbor], cwd=tmp_path).pid, {core})
    done = commbench(
        *(*SMALL, "--iters", 8, "--warmup", 0, "--out", tmp_path / "out"),
        env=in_ranks(tmp_path, computing),
        preexec_fn=lambda: os.sched_setaffinity(0, two_cores),
    )
    for process in started.processes:
        process.kill()
    assert "Note: Other processes on" in done.stdout
    assert rows_of("show", tmp_path / "out")[0]["busy_share"] > 0.1
    assert "busy-host" in [one["kind"] for one in rows_of("diagnose", tmp_path / "out", code=1)]
    compared = commbench("compare", tmp_path / "out", tmp_path / "out")
    assert "NEW: Other processes on" in flat(compared.stdout)


def test_a_time_limit_that_is_too_short_still_gives_a_checked_round_and_says_so(tmp_path):
    slow_start, out = in_ranks(tmp_path, "time.sleep(1)"), tmp_path / "out"
    done = commbench(*SMALL, "--time", "1s", "--verbose", "--out", out, env=slow_start)
    (row,) = rows_of("show", out)
    assert (row["samples"], row["checked"]) == (1, True) and row["elapsed_s"] > 1
    assert "more than --time allows" in flat(done.stdout)
    assert "would give every time an interval" in flat(done.stdout)


@on_linux
def test_local_ranks_share_one_import_but_not_their_random_numbers(tmp_path):
    record = """
        import numpy, sys
        state = torch.initial_seed(), numpy.random.random(), "--fork" in sys.orig_argv
        (folder / f"state-{os.getpid()}").write_text(repr(state))
    """
    commbench(*SMALL, *QUICK, "--ranks", 3, "--out", tmp_path, env=in_ranks(tmp_path, record))
    states = [eval(path.read_text()) for path in (tmp_path / "plant").glob("state-*")]
    seeds, numbers, forked = map(set, zip(*states, strict=True))
    assert (len(seeds), len(numbers), forked) == (3, 3, {True})
