import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import commbench
from commbench.core.errors import Failure, RunError, UsageError
from commbench.core.results import CaseResult, Span
from commbench.launch.events import Finished, Joined
from commbench.loading import load_results, read_results
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from commbench.store.formats import ADDED_IN, RUN, UnreadableError
from commbench.store.journal import append_results, read_journal, start_journal
from commbench.store.parquet import write_run
from commbench.store.recorder import Recorder
from commbench.store.schema import SCHEMA
from made_up import MIB, result, run, step

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN_FILES = sorted(
    set(FIXTURES.glob("*.parquet"))
    - {FIXTURES / f"format-9-{name}.parquet" for name in ("profile", "snapshot")}
)
# Format 8 stored a job as cases of a run.
COLUMNS_OF_OLD_JOBS = {
    *("participants", "members", "calls", "traced_steps", "traced_members", "stored_ranks"),
    *("mean_wait_s", "mean_transfer_s", "concurrent_share", "trace_gaps", "unprofiled_s"),
    *("synced_passes", "predicted_overlap", "traced_rank"),
}


def content(made):
    return RUN.dump_python(replace(made, path=None))


def mixed_run(**fields):
    traced = replace(step([1.5, 1.25], 0), timelines=((Span(0, "transfer", 0.1, 0.2),),) * 2)
    traced.samples["forward_s"] = traced.samples["time_s"] / 3
    skipped = CaseResult(result([1], size=8).case, 1, "skipped", "no memory")
    return run(result([[0.1, 0.2], [0.3, 1e-7]]), traced, skipped, **fields)


def write_journal(made, path):
    start_journal(replace(made, results=(), outcome="unfinished"), path)
    append_results(made.results, path)


def load(*paths):
    notes = []
    return load_results(paths, notes.append), notes


@settings(max_examples=20)
@given(label=st.none() | st.text())
def test_both_formats_keep_everything(tmp_path_factory, label):
    folder, made = tmp_path_factory.mktemp("run"), mixed_run(label=label, outcome="unfinished")
    write_run(made, folder / "a.parquet")
    write_journal(made, folder / "a.journal")
    assert content(read_results(folder / "a.parquet")[0]) == content(made)
    assert content(read_journal(folder / "a.journal")) == content(made)


def test_a_file_is_never_overwritten(tmp_path):
    first = mixed_run()
    write_run(first, tmp_path / "a.parquet")
    with pytest.raises(FileExistsError):
        write_run(mixed_run(), tmp_path / "a.parquet")
    assert read_results(tmp_path / "a.parquet")[0].run_id == first.run_id
    assert os.listdir(tmp_path) == ["a.parquet"]  # noqa: PTH208


def test_a_failed_save_keeps_the_journal(tmp_path, monkeypatch):
    def full_disk(*arguments, **keywords):
        raise OSError(28, "No space left on device")

    made = run(result([[0.1, 0.2], [0.3, 1e-7]]))
    recorder = Recorder(commbench.plan("allreduce", sizes="1M", chunks="none"), tmp_path)
    for event in (Joined(made.ranks), Finished(made.results)):
        recorder.record(event, launch=0)
    monkeypatch.setattr(pq, "write_table", full_disk)
    with pytest.raises(RunError, match="No space left"):
        recorder.finish(None, elapsed_s=1.0)
    assert content(load(tmp_path)[0][0])["results"][0]["samples"] == {
        "time_s": [[0.1, 0.2], [0.3, 1e-7]]
    }
    assert [path.suffix for path in tmp_path.iterdir()] == [".journal"]


def test_a_journal_cut_anywhere_gives_its_whole_lines(tmp_path):
    path = tmp_path / "a.journal"
    write_journal(mixed_run(), path)
    data = path.read_bytes()
    for length in range(data.index(b"\n") + 1, len(data), 37):
        path.write_bytes(data[:length])
        assert len(read_journal(path).results) == data[: length + 1].count(b"\n") - 1


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r", b"\n \n"])
def test_a_journal_that_went_through_an_editor_reads_the_same(tmp_path, line_end):
    path, made = tmp_path / "a.journal", mixed_run(outcome="unfinished")
    write_journal(made, path)
    path.write_bytes(path.read_bytes().replace(b"\n", line_end).rstrip())
    assert content(read_journal(path)) == content(made)


@pytest.mark.parametrize(
    "name", ["format-1-ddp-step.parquet", "format-1-killed.journal", "format-2-tune.parquet"]
)
@settings(max_examples=150)
@given(where=st.floats(0, 1), byte=st.integers(0, 255))
def test_a_damaged_file_is_refused_or_still_shows(tmp_path_factory, name, where, byte):
    data = bytearray((FIXTURES / name).read_bytes())
    data[int(where * (len(data) - 1))] = byte
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(data)
    with contextlib.suppress(UsageError):
        assert run_lines(load(path)[0][0])


@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 2, 4, 0], [0, 3], [1, 0]])
def test_a_file_with_rows_missing_is_refused(tmp_path, kept):
    write_run(mixed_run(), tmp_path / "a.parquet")
    pq.write_table(pq.read_table(tmp_path / "a.parquet").take(kept), tmp_path / "b.parquet")
    with pytest.raises(UnreadableError, match="missing"):
        read_results(tmp_path / "b.parquet")[0]


def test_bad_files_in_a_folder_are_named_and_passed_over(tmp_path):
    write_run(mixed_run(), tmp_path / "good.parquet")
    table = pq.read_table(tmp_path / "good.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "good.parquet").read_bytes()[:900])
    (tmp_path / "empty.parquet").touch()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "other.journal").write_text("[1]\n")
    (tmp_path / "gone.parquet").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.parquet")
    pq.write_table(pa.table({"a": [1]}), tmp_path / "foreign.parquet")
    newer = table.set_column(0, "commbench_format", pa.array([99] * len(table)))
    pq.write_table(newer, tmp_path / "newer.parquet")
    pq.write_table(table.drop_columns("time_s"), tmp_path / "partial.parquet")

    runs, notes = load(tmp_path)
    assert len(runs) == 1
    for path in tmp_path.iterdir():
        assert sum(str(path) in note for note in notes) == (path.name != "good.parquet")
    assert any("newer.parquet" in note and "upgrade" in note for note in notes)
    with pytest.raises(UsageError, match="not a commbench result"):
        load(tmp_path / "foreign.parquet")


def test_sub_folders_are_read_only_when_the_folder_has_no_runs(tmp_path):
    (tmp_path / "inner").mkdir()
    inner, own = mixed_run(), mixed_run()
    write_run(inner, tmp_path / "inner" / "a.parquet")
    runs, notes = load(tmp_path)
    assert runs[0].run_id == inner.run_id and "subfolders" in notes[0]
    write_run(own, tmp_path / "b.parquet")
    runs, notes = load(tmp_path)
    assert ([one.run_id for one in runs], notes) == ([own.run_id], [])


def test_copies_and_a_left_over_journal_are_one_run(tmp_path):
    made = mixed_run()
    write_run(made, tmp_path / "a.parquet")
    shutil.copy(tmp_path / "a.parquet", tmp_path / "b.parquet")
    write_journal(made, tmp_path / "z.journal")
    assert [one.outcome for one in load(tmp_path)[0]] == ["complete"]


def test_the_documented_query_agrees_with_the_summary(tmp_path):
    made = [run(result([[1, 9, 1], [7, 1, 2]])), run(step([1, 2, 4], 4 * MIB))]
    for index, one in enumerate(made):
        write_run(one, tmp_path / f"{index}.parquet")
    page = (FIXTURES.parents[1] / "docs" / "results.md").read_text()
    query = page.split("```sql")[1].split("```")[0].replace("results/", f"{tmp_path}/")
    found = {row[0]: row[-1] for row in duckdb.sql(query).fetchall()}
    assert found == {row["run_id"]: row["time_s"] for row in summary_rows(made)}


@pytest.mark.parametrize("path", RUN_FILES, ids=lambda path: path.name)
def test_the_derived_schema_has_the_columns_and_types_that_each_format_stored(path):
    version = int(path.name.split("-")[1])
    expected = {one.name: one.type for one in SCHEMA if ADDED_IN.get(one.name, 1) <= version}
    stored = {one.name: one.type for one in pq.read_schema(path)}
    if version == 8:
        # Format 9 has added fields to each line.
        assert (
            list(stored.pop("nccl_lines").value_type)
            == list(expected.pop("nccl_lines").value_type)[:2]
        )
    assert expected.items() <= stored.items()
    assert stored.keys() - expected.keys() == (COLUMNS_OF_OLD_JOBS if version == 8 else set())


def test_files_of_format_1_open_whole():
    runs, notes = load(FIXTURES)
    assert notes == []
    by_name = {one.path.name: summary_rows([one]) for one in runs}
    # Worked out from the files' raw samples with DuckDB.
    steps = by_name["format-1-ddp-step.parquet"]
    assert [row["time_s"] for row in steps] == pytest.approx(
        [0.00944948, 0.0047655605, 0.012198264, 0.0080785215]
    )
    assert [row["overlap"] for row in steps] == pytest.approx(
        [-0.066494062, -1.0981322, -0.11479571, -0.32812359]
    )
    for row in steps:
        assert (row["accumulate"], row["compress"], row["static_graph"]) == (1, "none", False)
        assert row["wire_bytes"] == row["size_bytes"]
    gathered, skipped = by_name["format-1-allgather.parquet"]
    assert (gathered["size_bytes"], gathered["label"]) == (996, "three ranks")
    assert (gathered["time_s"], skipped["status"]) == (pytest.approx(0.0006975675), "skipped")
    (killed,) = by_name["format-1-killed.journal"]
    assert (killed["time_s"], killed["run_outcome"]) == (pytest.approx(0.0002007985), "unfinished")


def test_a_file_of_format_2_opens_whole():
    path = FIXTURES / "format-2-tune.parquet"
    rows = summary_rows(load(path)[0])
    timed = [row for row in rows if row["source"] == "measured"]
    assert len(rows) == 16 and {(row["compress"], row["accumulate"]) for row in rows} == {
        ("fp16", 2)
    }
    assert [row["bucket_cap_mb"] for row in timed] == [0.4, 0.5, None, (0.4, 0.53)]
    # Worked out from the file's raw samples with DuckDB.
    assert [row["time_s"] for row in timed] == pytest.approx(
        [0.017725737, 0.0178460025, 0.0179240535, 0.017395764]
    )
    assert timed[2]["predicted_s"] == pytest.approx(0.0194256025)


def test_a_file_of_format_3_opens_whole():
    path = FIXTURES / "format-3-across-hosts.parquet"
    rows = summary_rows(load(path)[0])
    assert [(row["algo"], row["group_ranks"]) for row in rows] == [
        (algo, ranks) for algo in ("native", "ring") for ranks in ((0, 2), (1, 3))
    ]
    # Worked out from the file's raw samples with DuckDB.
    assert [row["time_s"] for row in rows] == pytest.approx(
        [0.00066798875, 0.00051874475, 0.0008455565, 0.00092778275]
    )
    for row in rows:
        assert (row["launcher"], row["hosts"], row["launches"]) == ("mpirun", 2, 2)
        assert (row["suite"], row["env"]) == ("across", {"NCCL_ALGO": "Ring"})
        assert row["expect_bit_s"] == 10**9 and row["skew_s"] > 0


def test_a_file_of_format_4_opens_whole():
    path = FIXTURES / "format-4-pipeline.parquet"
    rows = summary_rows(load(path)[0])
    assert [row["schedule"] for row in rows] == ["gpipe", "1f1b", "interleaved"]
    assert [row["sent_by_collective"] for row in rows] == [{"send": n * 2**20} for n in (1, 1, 3)]
    # As the run printed them.
    assert [round(row["bubble"], 2) for row in rows] == [0.32, 0.31, 0.20]
    assert round(rows[1]["peak_memory_bytes"] / 2**20, 1) == 535.7


def test_files_of_format_5_open_whole():
    path = FIXTURES / "format-5-pairs.parquet"
    rows = summary_rows(load(path)[0])
    assert [row["group_ranks"] for row in rows[::2]] == [(1, 2), (0, 2), (0, 1)]
    # Worked out from the file's raw samples with DuckDB.
    assert [row["time_s"] for row in rows[1::2]] == pytest.approx(
        [0.0006427715, 0.0005959395, 0.0004891425]
    )
    *timed, failed = summary_rows(load(FIXTURES / "format-5-imported.parquet")[0])
    assert [(row["in_place"], row["time_s"]) for row in timed] == [
        (False, pytest.approx(124.86e-6)),
        (True, pytest.approx(125.86e-6)),
    ]
    assert (failed["status"], failed["log"], failed["pin"]) == ("failed", "cut.log", None)


def test_a_file_of_format_6_opens_whole():
    (stored,), _ = load(FIXTURES / "format-6-failed.parquet")
    timed, failed = summary_rows([stored])
    # Worked out from the file's raw samples with DuckDB.
    assert (timed["time_s"], failed["status"]) == (pytest.approx(0.000241897), "failed")
    assert stored.outcome_failure == Failure("exception", (1,), ("vm",))
    assert [one.failure for one in stored.results] == [None, stored.outcome_failure]


def test_an_earlier_format_gets_its_failures_from_the_reasons(tmp_path):
    table = pq.read_table(FIXTURES / "format-6-failed.parquet")
    table = table.drop_columns(["failure", "outcome_failure"])
    table = table.set_column(0, "commbench_format", pa.array([5] * len(table)))
    pq.write_table(table, tmp_path / "old.parquet")
    stored = read_results(tmp_path / "old.parquet")[0]
    assert stored.outcome_failure == stored.results[1].failure == Failure("other", (1,), ("vm",))


@given(st.floats(0, 1), st.integers(0, 7))
def test_a_journal_with_one_changed_bit_is_refused(tmp_path_factory, place, bit):
    path = tmp_path_factory.mktemp("flipped") / "a.journal"
    write_journal(mixed_run(), path)
    changed = bytearray(path.read_bytes())
    changed[round(place * (len(changed) - 1))] ^= 1 << bit
    path.write_bytes(changed)
    with pytest.raises(UsageError, match="Cannot read"):
        load(path)


def test_files_of_formats_7_and_8_open_whole():
    rows = {one.path.name: summary_rows([one]) for one in load(FIXTURES)[0]}
    for name in ("format-7-ddp-step.parquet", "format-8-fsdp-step.parquet"):
        query = f"""select median(slowest) from (
            select case_id, round, max(time) as slowest from (
                select case_id, unnest(time_s) as time, generate_subscripts(time_s, 1) as round
                from '{FIXTURES / name}'
            ) group by all
        ) group by case_id"""
        expected = sorted(time_s for (time_s,) in duckdb.sql(query).fetchall())
        assert sorted(row["time_s"] for row in rows[name]) == pytest.approx(expected)
    (row,) = rows["format-8-fsdp-step.parquet"]
    assert (row["lora"], row["accumulate"], row["checked_against"]) == (2, 2, "one-process")


def test_a_log_is_dated_only_from_format_9_on():
    (old,), (new,) = (read_results(FIXTURES / f"format-{n}-imported-log.parquet") for n in (8, 9))
    assert (old.undated, old.source_files, new.undated) == (True, None, False)
    assert (new.started_at.isoformat(), len(new.source_files)) == ("2026-03-02T10:00:00+00:00", 1)
    assert [one.facts for one in old.results] == [one.facts for one in new.results]


def test_an_fsdp_step_from_before_it_could_accumulate_has_one_pass():
    (row,) = summary_rows(read_results(FIXTURES / "format-5-fsdp-step.parquet"))
    assert (row["accumulate"], row["compile"], row["global_batch"]) == (None, False, 2)
