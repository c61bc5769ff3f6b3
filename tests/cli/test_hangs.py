"""`profile` on real ranks that hang or fail."""

import json
import sys
from pathlib import Path

import pytest

from commbench import api
from driving import COMMBENCH, commbench, flat, start_ranks

SCRIPT = Path(__file__).parent / "jobs" / "hanging.py"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node")
SHORT = ("--skip", 2, "--steps", 2)


def profile(out, *flags, job, code=3):
    ranks, *words = job
    return commbench(
        "profile", "--out", out, *flags, "--", *TORCHRUN, ranks, SCRIPT, *words, code=code
    )


def finding(out):
    (row,) = api.diagnose(list(out.glob("snapshot*"))).query("fault").to_dict("records")
    return row["kind"], row["ranks"], row["message"]


def test_waits_are_followed_across_groups_until_the_backend_gives_up(tmp_path):
    done = profile(tmp_path, *SHORT, "--keep-running", job=(4, "stuck", 3, 8))
    kind, ranks, message = finding(tmp_path)
    assert (kind, ranks) == ("stuck-rank", (3,))
    assert "stopped in step 8, in `fetch_batch` (hanging.py:24)" in message
    assert "rank 2 waits for it in a receive from rank 3" in message
    assert "Error: Rank 3 on" in done.stderr and "fetch_batch" in done.stdout
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} == {
        "profile",
        "snapshot",
        "traces",
    }


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("gil", "stuck-rank", "stopped in step 8, and does not answer"),
        ("killed", "stuck-rank", "died in step 8"),
    ],
)
def test_a_rank_that_cannot_answer_is_named(tmp_path, fault, kind, words):
    done = profile(
        tmp_path, "--skip", 50, "--timeout", 35, "--format", "json", job=(2, fault, 1, 6)
    )
    assert finding(tmp_path)[:2] == (kind, (1,)) and words in finding(tmp_path)[2]
    assert [row["ranks"] for row in json.loads(done.stdout) if row["at_fault"]] == [[1]]


def test_a_pause_is_reported_and_then_withdrawn(tmp_path):
    done = profile(tmp_path, "--skip", 9, "--steps", 1, job=(2, "slow", 1, 10), code=0)
    assert "stopped in step 8" in flat(done.stdout) and "that was no hang" in flat(done.stderr)
    assert not list(tmp_path.glob("snapshot*"))


def test_the_commbench_of_each_rank_gives_the_same_answer(started, tmp_path):
    words = [*COMMBENCH, "profile", "--skip", 50, "--", sys.executable, SCRIPT, "short", 0, 6]
    start_ranks(started, lambda rank: words, tmp_path)
    for done in started.ended(100):
        assert done.returncode == 3
        assert "ank 0 left the loop after step 7" in flat(done.stderr), done.stderr
    assert finding(tmp_path / "results")[:2] == ("collective-mismatch", (0,))


@pytest.mark.parametrize(("skipped", "code"), [(2, 0), (8, 3)])
def test_a_rank_that_skips_an_update_does_not_make_the_job_hang(tmp_path, skipped, code):
    script = SCRIPT.with_name("skipping.py")
    words = "--format", "json", "--out", tmp_path, "--", *TORCHRUN, 2, script, skipped
    done = commbench("profile", *words, code=code)
    assert not list(tmp_path.glob("snapshot*"))
    if code:
        assert "skipped an optimizer step that others took" in flat(done.stderr)
    else:
        calls = [row["calls"] for row in json.loads(done.stdout) if row["scope"] == "collective"]
        assert calls == [5]
