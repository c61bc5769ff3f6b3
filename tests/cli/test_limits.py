"""Input that would take too long is refused by a stated limit, and secrets are not stored."""

import gzip
import subprocess
from itertools import combinations, islice

import pytest
from made_up_logs import nccl_log

from commbench import UsageError, api
from commbench.core.variables import recordable
from driving import COMMBENCH, TIMEOUT_S, commbench, environment, flat, rows_of, suite_of

LOG = nccl_log()


@pytest.mark.parametrize("part", [".a", ' . "a b"'])
@pytest.mark.parametrize("form", ["a{} = 1", "[a{}]", "b = {{a{} = 1}}"])
def test_a_key_with_many_dots(tmp_path, form, part):
    (tmp_path / "deep.toml").write_text(form.format(part * 30_000))
    with pytest.raises(UsageError, match="limit of 16 dotted parts"):
        api.run_suite(tmp_path / "deep.toml")


def test_a_suite_with_too_many_cases(tmp_path):
    table = {"name": "allreduce", "sizes": "4..4000:+4", "iters": list(range(1, 1001))}
    suite = suite_of(tmp_path, table, chunks="none")
    assert "limit of 20,000 cases" in commbench("run", suite, "--dry-run", code=2).stderr


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: LOG + "\n" * 10 * 2**20, "limit of 2,000,000 lines"),
        (lambda: LOG + "x" * 20 * 2**20, "line longer than the limit"),
        (lambda: LOG.replace("Rank 3", "Rank 131071") * 1000, "1000 files or tests"),
        (lambda: nccl_log("broadcast").replace("Rank 3", "Rank 131071") * 1000, "250,000 ranks"),
    ],
)
def test_an_absurd_log(tmp_path, make, cause):
    (tmp_path / "log.gz").write_bytes(gzip.compress(make().encode(), 1))
    with pytest.raises(UsageError, match=cause):
        api.import_logs(tmp_path / "log.gz", tmp_path / "out")


def test_many_carriage_returns(tmp_path):
    (tmp_path / "log").write_text(LOG.replace("# Using", "\r" * 200_000 + "# Using"))
    assert len(api.import_logs(tmp_path / "log", tmp_path / "out")[0].results) == 20


def test_a_search_with_too_many_layouts():
    model = {"layers": 96, "hidden": 12288, "heads": 96, "global_batch": 720720}
    with pytest.raises(UsageError, match=r"limit of 50,000 layouts"):
        api.predict(**model, gpus=720720, interleave="1..64:+1")


@pytest.mark.parametrize(
    ("redirect", "code"),
    [(">&-", 0), ("2>&-", 0), (">&- 2>&- <&-", 0), ("2>/dev/full", 0), (">/dev/full", 3)],
)
def test_a_closed_or_full_stream_loses_no_result(tmp_path, redirect, code):
    (tmp_path / "a.log").write_text(LOG)
    (tmp_path / "notes.txt").touch()
    command = ["sh", "-c", f'"$@" {redirect}', "sh", *COMMBENCH, "import", "."]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_S, env=environment()
    )
    assert done.returncode == code and "Traceback" not in done.stderr
    assert ("No space left" in done.stderr) == bool(code) and api.load(tmp_path / "results")


def test_a_large_import_shares_files_and_is_recognized_again(tmp_path):
    (tmp_path / "logs").mkdir()
    for index, pair in enumerate(islice(combinations(range(30), 2), 300)):
        hosts = [f"n{number}" for number in pair] * (1 + index % 2)
        (tmp_path / "logs" / str(index)).write_text(nccl_log("sendrecv", hosts, 1 + index, [2**20]))
    first = api.import_logs(tmp_path / "logs", tmp_path / "out")
    api.import_logs(tmp_path / "logs" / "7", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 1
    stored, fresh = (
        api.summarize(one).sort_values(["run_id", "in_place"]).to_json(orient="records", lines=True)
        for one in (tmp_path / "out", first)
    )
    assert len(stored.splitlines()) == 600 and stored.splitlines() == fresh.splitlines()


def test_a_suites_private_values_are_told_apart_but_not_stored(tmp_path):
    env = {
        "HTTPS_PROXY": "http://u:hunter2@p",
        "GITHUB_PAT": "hunter2",
        "DB_PWD": ["hunter2", "hunter3"],
    }
    env |= {"NCCL_ALGO": "Tree", "MY_FLAG": 1}
    table = {"name": "barrier", **{f"env.{name}": value for name, value in env.items()}}
    rows = rows_of("run", suite_of(tmp_path, table, iters=2), "--out", tmp_path / "out")
    assert [(row["env"]["NCCL_ALGO"], row["env"]["MY_FLAG"]) for row in rows] == [("Tree", "1")] * 2
    assert rows[0]["env"] != rows[1]["env"] == recordable(rows[1]["env"])
    # The exit code must not depend on the times.
    across = ("--across", "env", "--threshold", "100000000%")
    shown = flat(commbench("compare", tmp_path / "out", *across).stdout)
    runs = api.load(tmp_path / "out")
    before, after = (row["env"]["DB_PWD"] for row in rows)
    assert before.startswith("hidden:")
    assert f"; env DB_PWD={before} -> DB_PWD={after} size" in shown
    assert f"The environments differ: DB_PWD: {before} -> {after}" in shown
    assert "hunter" not in f"{runs}{[run.ranks for run in runs]}{api.report(runs).read_text()}"
