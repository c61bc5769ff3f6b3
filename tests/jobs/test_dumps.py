"""Flight recorder dumps of made-up hangs, and of real ones where those are at hand."""

import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_hangs import KINDS, Op, dump_of, hang

import commbench
from commbench.diagnosis.findings import diagnose
from commbench.reports.rows import summary_rows
from driving import commbench as run
from driving import flat, rows_of

HANGS = Path(os.environ.get("HANGS", Path(__file__).parents[3] / "shared" / "hangs"))
BOTH = (0, 1)


def findings(folder, *more):
    commbench.import_logs([folder, *more], folder.parent / "out")
    return diagnose(commbench.load(folder.parent / "out")).findings


def write(folder, dumps):
    folder.mkdir(exist_ok=True)
    for rank, dump in dumps.items():
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump))
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_only_the_rank_with_the_planted_fault_is_named(tmp_path, kind, seed):
    made = hang(seed, kind)
    (found,) = findings(made.write(tmp_path / "dumps", as_json=seed == 1))
    assert set(found.ranks) == made.culprits
    assert found.kind == (
        "stuck-rank" if kind in ("stuck", "dead", "gpu") else "collective-mismatch"
    )


def test_a_job_that_has_finished_has_no_fault(tmp_path):
    assert findings(hang(1, "none").write(tmp_path / "dumps")) == []


@pytest.mark.parametrize(("name", "ranks"), [("gpu-error", (12, 14)), ("lock-gil", (9, 14))])
def test_real_dumps_give_the_ranks_that_were_given_a_fault(tmp_path, name, ranks):
    if not (HANGS / name).is_dir():
        pytest.skip("HANGS does not name the folder of real dumps")
    (found,) = diagnose(commbench.import_logs(HANGS / name, tmp_path)).findings
    assert (found.kind, found.ranks) == ("stuck-rank", ranks)


def test_of_several_missing_dumps_none_is_blamed(tmp_path):
    made = hang(0, "dead", (1, 1, 8))
    del made.dumps[min(made.dumps)]
    (found,) = findings(made.write(tmp_path / "dumps"))
    assert (found.kind, found.ranks) == (
        "hang",
        (),
    ) and "There is no dump of ranks" in found.message


def test_ranks_that_all_made_the_call_are_not_blamed(tmp_path):
    program = [Op("all_reduce", "default_pg", BOTH)] * 9
    (found,) = findings(write(tmp_path / "dumps", {n: dump_of(n, program, 5, 7 + n) for n in BOTH}))
    assert (found.kind, found.ranks) == ("hang", ())
    assert "Ranks 0-1 wait in all-reduce 6 of the default group" in found.message


@pytest.mark.parametrize("is_hung", [False, True])
def test_batched_sends_have_the_state_of_their_batch(tmp_path, is_hung):
    def batches(rank, count):
        batch = [Op(name, "default_pg", BOTH, peer=1 - rank) for name in ("send", "recv")]
        dump = dump_of(rank, [*batch, Op("coalesced", "default_pg", BOTH)] * count, 0, 99)
        for number, entry in enumerate(dump["entries"]):
            entry |= {"collective_seq_id": 0, "p2p_seq_id": number // 3 + 1}
            entry["state"] = "completed" if number in (2, 5) else "scheduled"
        return dump

    found = findings(write(tmp_path / "dumps", {0: batches(0, 2 + is_hung), 1: batches(1, 2)}))
    assert [one.ranks for one in found] == [(1,)] * is_hung


def test_an_earlier_jobs_dump_does_not_stand_in_for_a_dead_rank(tmp_path):
    made, earlier = hang(3, "dead", (1, 1, 4)), hang(1, "none", (1, 1, 4))
    (dead,) = made.culprits
    made.dumps[dead] = next(iter(earlier.dumps.values()))
    made.dumps[dead]["entries"][-1]["time_created_ns"] -= 3600 * 10**9
    (found,) = findings(made.write(tmp_path / "dumps"))
    assert found.ranks == (dead,) and "left no readable dump" in found.message


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_that_asks_for_a_function_is_refused_by_name(tmp_path):
    folder = hang(0, "stuck", (1, 1, 4)).write(tmp_path / "dumps")
    (folder / "comm_lib_trace_rank_9").write_bytes(pickle.dumps(_Touch(tmp_path / "ran")))
    (folder / "model.pkl").write_bytes(pickle.dumps(_Touch(tmp_path / "ran")))
    said = flat(run("import", folder, "--out", tmp_path / "out", code=2).stderr)
    assert "comm_lib_trace_rank_9: it is a pickle that asks for" in said and "io.open" in said
    assert "Skipped" in said and not (tmp_path / "ran").exists()


@settings(max_examples=40)
@given(data=st.data())
def test_a_damaged_dump_is_refused_or_read(tmp_path_factory, data):
    program = [Op("all_reduce", "default_pg", BOTH), Op("send", "default_pg", BOTH, peer=1)] * 2
    dump = dump_of(0, program, 2, 4)
    values = st.none() | st.integers() | st.text(max_size=4) | st.lists(st.integers(), max_size=2)
    parts = [dump, dump["pg_config"]["0"], *dump["entries"]]
    part = data.draw(st.sampled_from(parts))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(values)
    folder = write(tmp_path_factory.mktemp("damaged") / "dumps", {0: dump})
    try:
        assert all(one.message for one in findings(folder))
    except commbench.UsageError as error:
        assert "nccl_trace_rank_0" in str(error)


def test_the_log_names_the_hosts_and_every_command_takes_the_result(tmp_path):
    made = hang(0, "stuck", (2, 1, 2))
    (stuck,) = made.culprits
    lines = (f"node-{n}:7:9 [0] NCCL INFO comm 0x5 rank {n} nranks 4 cudaDev 0\n" for n in range(4))
    (log := tmp_path / "slurm-1.out").write_text("".join(lines))
    words, out = (made.write(tmp_path / "dumps"), log), tmp_path / "out"
    assert f"Rank {stuck} on node-{stuck} never entered" in flat(
        run("import", *words, "--out", out).stdout
    )
    (found,) = rows_of("diagnose", out, code=1)
    assert (found["kind"], found["ranks"], found["hosts"]) == (
        "stuck-rank",
        [stuck],
        [f"node-{stuck}"],
    )
    (stored,) = commbench.load(out)
    assert summary_rows([stored]) == summary_rows(commbench.import_logs(words, out))
    first, *others = summary_rows([stored])
    assert (first["ranks"], first["at_fault"]) == ([stuck], True)
    assert {(row["rank_state"], row["at_fault"]) for row in others} == {("waiting", False)}
    assert "never entered" in commbench.report(out).read_text()
    assert len(list(out.glob("*.parquet"))) == 1 and b"/home/ada" not in stored.path.read_bytes()
    for command in (commbench.plot, lambda folder: commbench.compare(folder, folder)):
        with pytest.raises(commbench.UsageError):
            command(out)
