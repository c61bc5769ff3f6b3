import json
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

from commbench import api
from driving import (
    COMMBENCH,
    QUICK,
    TIMEOUT_S,
    commbench,
    flat,
    in_ranks,
    rows_of,
    stored_rows,
    wait_until,
)

SHIPPED = ["chunking-60m", "collectives", "compute-ratio", "overlap", "quick", "strategies"]
SUITE = """
sizes = [1024, "2K"]
chunks = "none"
ranks = 1

[[benchmark]]
name = ["allreduce", "broadcast"]
env.NCCL_ALGO = ["Ring", ""]
"""


def test_a_killed_suite_resumes_on_reused_ranks_without_repeating_a_finished_case(
    started, tmp_path
):
    suite, out, log = tmp_path / "mine.toml", tmp_path / "out", tmp_path / "log"
    suite.write_bytes(SUITE.replace("\n", "\r\n").encode("utf-16"))
    watch = f"""
        for name in ("all_reduce", "broadcast"):
            @around(dist, name)
            def _(real, tensor, name=name, **more):
                algo = os.environ.get("NCCL_ALGO")
                if "STALL" in os.environ and (name, len(tensor)) == ("broadcast", 512):
                    time.sleep(600)
                if dist.get_rank() == 0:
                    with open({str(log)!r}, "a") as file:
                        print(os.getpid(), name, tensor.nbytes, algo, file=file)
                return real(tensor, **more)
    """
    env = in_ranks(tmp_path, watch) | {"NCCL_ALGO": "FromTheShell"}
    words = ("run", suite, *QUICK, "--out", out)
    parent = started.start([*COMMBENCH, *words], env | {"STALL": 1})
    wait_until(lambda: any(p.read_text().count("\n") == 2 for p in out.glob("broadcast*.journal")))
    started.family()
    parent.kill()
    started.ended()
    assert [row["checked"] for row in stored_rows(out)] == [True, True, False]
    assert len(rows_of(*words, "--resume", "--dry-run")) == 6

    done = commbench(*words, "--resume", "--format", "json", env=env)
    assert "2 of 8 cases finished with these settings, 6 left" in flat(done.stderr)
    cases = [
        (name, size, algo)
        for algo in ("Ring", "")
        for name in ("allreduce", "broadcast")
        for size in (1024, 2048)
    ]
    for rows in (json.loads(done.stdout), [row for row in stored_rows(out) if row["checked"]]):
        found = [(row["benchmark"], row["size_bytes"], row["env"]["NCCL_ALGO"]) for row in rows]
        assert sorted(found) == sorted(cases) and {row["status"] for row in rows} == {"ok"}
    calls = [line.split() for line in log.read_text().splitlines()]
    # Two samples and a check of each case, by three launches: the first, and one for each value.
    # The unchecked case had one sample before it began again.
    assert sorted(Counter(tuple(call[1:]) for call in calls).values()) == [3] * 7 + [4]
    assert {call[3] for call in calls} == {"Ring", "None"}
    assert len({call[0] for call in calls}) == 3
    assert len({run.suite_id for run in api.load(out)}) == 1

    again = commbench(*words, "--resume", env=env)
    assert "none left" in flat(again.stderr) and len(stored_rows(out)) == 9


def test_a_mistake_names_the_file_and_the_key(tmp_path):
    (tmp_path / "bad.toml").write_text('[[benchmark]]\nname = "allreduce"\nsizes = "1Q"')
    done = commbench("run", "bad.toml", cwd=tmp_path, code=2)
    assert done.stderr.startswith("Error: bad.toml, benchmark 1 (allreduce): sizes: '1q' is not")
    assert not (tmp_path / "results").exists()


def test_the_wheel_holds_the_shipped_suites(tmp_path):
    root = Path(__file__).parents[2]
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=root, check=True, capture_output=True, timeout=TIMEOUT_S)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert sorted(path.stem for path in (tmp_path / "site/commbench/suites").iterdir()) == SHIPPED
    # A suite that only the wheel's copy has shows which copy answered.
    (tmp_path / "site/commbench/suites/extra.toml").write_text('[[benchmark]]\nname = "barrier"')
    env = {"PYTHONPATH": tmp_path / "site"}
    assert "barrier: 1 case" in commbench("run", "extra", "--dry-run", env=env, cwd=tmp_path).stdout
