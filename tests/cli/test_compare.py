import json

from commbench import api
from commbench.store.parquet import write_run
from driving import QUICK, commbench, flat, in_ranks, needs_pacing, rows_of
from made_up import result, run


@needs_pacing
def test_launches_are_new_processes_and_a_far_slower_link_fails_the_gate(tmp_path):
    out, env = tmp_path / "out", in_ranks(tmp_path, "")
    words = ("allreduce", "--sizes", "1M", "--chunks", "none", "--link", "400mbit,20mbit")
    done = commbench(*words, *QUICK, "--launches", 2, "--out", out, env=env)
    assert len(list((tmp_path / "plant").glob("ran-*"))) == 4
    assert commbench("show", out).stdout == done.stdout
    assert [(row["launches"], row["samples"]) for row in rows_of("show", out)] == [(2, 4)] * 2
    (stored,) = api.load(out)
    assert [one.launch for one in stored.results] == [0, 0, 1, 1]

    compared = commbench("compare", out, "--across", "link", "--format", "json", code=1)
    (row,) = json.loads(compared.stdout)
    assert (row["link"], row["verdict"]) == ("20mbit", "slower")
    assert "At a threshold of 5%: 1 slower." in compared.stderr
    assert "2 same" in commbench("compare", out, out).stdout


def test_exit_codes(tmp_path):
    kinds = {"fine": {}, "wrong": {"status": "wrong"}, "other": {"dtype": "int8"}}
    for name, settings in kinds.items():
        write_run(run(result([1.0] * 6, **settings)), tmp_path / f"{name}.parquet")
    assert (
        "BROKE"
        in commbench("compare", "fine.parquet", "wrong.parquet", cwd=tmp_path, code=1).stdout
    )
    done = commbench("compare", "fine.parquet", "other.parquet", cwd=tmp_path, code=2)
    assert "no case in common" in done.stderr and "--across dtype" in flat(done.stderr)
    twice = ("--across", "dtype", "--across", "link")
    done = commbench("compare", "fine.parquet", "other.parquet", *twice, cwd=tmp_path)
    assert "dtype float32 -> int8" in flat(done.stdout)
    assert "Give NEW too" in commbench("compare", "fine.parquet", cwd=tmp_path, code=2).stderr
