"""`import` mixes no jobs, drops no file silently, and replaces what it read before."""

import bz2
import gzip
import io
import json
import lzma
import os
import shutil
import tarfile
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import SIZES, nccl_log

from commbench import UsageError, api
from commbench.importers import superseding
from commbench.importers.log_times import LogTimes
from commbench.jobs.step_times import step_times
from commbench.render.export import as_parquet
from driving import commbench, flat
from made_up_traces import job, retimed, write

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEADY, OTHER = [100, 104, 99], [100, 160, 180]


def attempts():
    """Both ranks of a job, and rank 1 of an earlier attempt."""
    return [retimed(job(), OTHER, -40, "node")[1], *retimed(job(), STEADY, 0, "node")]


def write_all(folder, traces):
    folder.mkdir(exist_ok=True)
    for number, trace in enumerate(traces):
        (folder / f"{number}.json").write_text(json.dumps(trace))
    return folder


def jobs(runs):
    """The length of each rank's second step."""
    steps = ((run, step_times(run)["time_s"][:, 1]) for run in runs)
    found = (
        [(one.rank, round(1e3 * s)) for one, s in zip(run.ranks, own, strict=True)]
        for run, own in steps
    )
    return sorted(found)


@pytest.mark.parametrize(
    ("steps_ms", "later_s", "hosts", "is_joined"),
    [
        (STEADY, 0, ("a", "a"), True),
        (STEADY, 1, ("a", "b"), True),
        # The clocks disagree, but every collective ends at the same moment.
        (STEADY, 3600, ("a", "b"), True),
        (STEADY, 40, ("a", "a"), False),
        ([100, 102, 101], 40, ("a", "b"), False),
        ([100, 102, 101], 40, (None, None), False),
        # Two jobs at the same time.
        (OTHER, 0, ("a", "b"), False),
        (STEADY, 0.05, ("a", "a"), False),
        ([100, 135, 99], 0.3, ("a", "b"), False),
    ],
)
def test_ranks_are_joined_only_on_evidence(tmp_path, capsys, steps_ms, later_s, hosts, is_joined):
    first, second = retimed(job(), STEADY, 0, hosts[0]), retimed(job(), steps_ms, later_s, hosts[1])
    runs = api.import_logs(write(tmp_path / "in", [first[0], second[1]]), tmp_path)
    assert [len(run.ranks) for run in runs] == ([2] if is_joined else [1, 1])
    assert ("as different jobs" in flat(capsys.readouterr().err)) != is_joined


@settings(max_examples=15)
@given(st.permutations(range(9)), st.sets(st.integers(0, 8), max_size=4))
def test_attempts_are_told_apart_whichever_traces_are_missing(tmp_path_factory, order, missing):
    lengths_ms, folder = (104, 110, 120), tmp_path_factory.mktemp("attempts")
    traces = [t for n, ms in enumerate(lengths_ms) for t in retimed(job(3), [99, ms, 99], 30 * n)]
    write_all(folder / "in", [traces[n] for n in order if n not in missing])
    expected = (
        [(r, ms) for r in range(3) if 3 * n + r not in missing] for n, ms in enumerate(lengths_ms)
    )
    assert jobs(api.import_logs(folder / "in", folder)) == sorted(filter(None, expected))


def archive(texts):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as file:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.log")
            member.size = len(text)
            file.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


LOGS = [nccl_log(gb_s=gb_s, sizes=SIZES[:3]) for gb_s in (7, 8, 9)]
PACKERS = {"tar": bytes, "tgz": gzip.compress, "tar.xz": lzma.compress, "tar.bz2": bz2.compress}


@settings(max_examples=120)
@given(st.sampled_from(sorted(PACKERS)), st.data())
def test_a_damaged_archive_is_whole_or_an_error(tmp_path_factory, suffix, data):
    plain, folder = archive(LOGS), tmp_path_factory.mktemp("tar")
    packed = bytearray(PACKERS[suffix](plain))
    with tarfile.open(fileobj=io.BytesIO(plain)) as file:
        headers = [member.offset + n for member in file for n in range(150)]
    if data.draw(st.booleans()):
        del packed[data.draw(st.integers(0, len(packed) - 1)) :]
    else:
        # A plain archive has checksums only for its headers.
        packed[data.draw(st.sampled_from(headers if suffix == "tar" else range(len(packed))))] ^= 4
    (path := folder / f"logs.{suffix}").write_bytes(packed)
    imported = api.import_readable(path, folder / "out", *[None] * 5)
    assert all(run.outcome == "complete" for run in imported.results)
    assert len(imported.results) == 3 or "the archive is damaged" in imported.problems[0]


def test_concatenated_archives_and_other_compressions_are_read(tmp_path):
    (tmp_path / "a.tar").write_bytes(archive(LOGS[:1]) + archive(LOGS[1:2]))
    (tmp_path / "b.log.xz").write_bytes(lzma.compress(LOGS[2].encode()))
    assert len(api.import_logs(tmp_path, tmp_path / "out")) == 3
    (tmp_path / "c.log.xz").write_bytes(lzma.compress(LOGS[2].encode())[:-20])
    with pytest.raises(UsageError, match=r"c\.log\.xz: its compressed data is cut short"):
        api.import_logs(tmp_path, tmp_path / "out")
    (tmp_path / "c.log.xz").write_bytes(lzma.compress(b"x")[:9] + bytes(99))
    with pytest.raises(UsageError, match=r"c\.log\.xz: its compression is damaged"):
        api.import_logs(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, bz2.compress])
def test_a_damaged_second_stream_is_an_error(tmp_path, pack):
    first, second = (bytearray(pack(text.encode())) for text in LOGS[:2])
    second[len(second) // 2] ^= 4
    (tmp_path / "a.log").write_bytes(first + second)
    with pytest.raises(UsageError, match="its compress"):
        api.import_logs(tmp_path, tmp_path / "out")


def test_a_member_that_became_zeros_and_a_trace_cut_early_are_errors(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(data := bytearray(archive(LOGS)))) as file:
        _, start, end = (member.offset for member in file)
    data[start:end] = bytes(end - start)
    (tmp_path / "a.tar").write_bytes(data)
    (tmp_path / "rank-0.json").write_text(json.dumps(job()[0])[:50])
    imported = api.import_readable(tmp_path, tmp_path / "out", *[None] * 5)
    assert (len(imported.results), len(imported.problems)) == (2, 2)


@pytest.mark.parametrize("value", ["NaN", "-inf", 1e300])
@pytest.mark.parametrize("key", ["ts", "dur"])
def test_a_time_that_is_no_number_is_named(tmp_path, key, value):
    traces = job()
    traces[0]["traceEvents"][4][key] = value
    with pytest.raises(UsageError, match=r"rank-0\.json: .*ts or dur is not a time"):
        api.import_logs(write(tmp_path, traces), tmp_path / "out")


def test_what_an_earlier_release_misread_is_replaced_and_keeps_its_label(tmp_path):
    """The fixtures are what format 8 stored for these files. It joined the wrong traces."""
    (out := tmp_path / "out").mkdir()
    for path in FIXTURES.glob("format-8-imported-*.parquet"):
        (run,) = api.load(path)
        shutil.copy(
            path, out / f"{'import' if run.log == 'a.log' else 'profile'}-{run.run_id}.parquet"
        )
    write_all(tmp_path / "in", attempts())
    (tmp_path / "in" / "a.log").write_text(f"2026-03-02 10:00:00\n{LOGS[0]}")
    done = commbench("import", "in", "--out", out, "--label", "new", cwd=tmp_path)
    assert "replaced: 3 earlier results" in flat(done.stdout) and "Already" not in done.stdout
    *traced, logged = runs = api.load(out)
    assert jobs(traced) == [[(0, 104), (1, 104)], [(1, 160)]]
    assert logged.started_at == datetime(2026, 3, 2, 10, tzinfo=UTC)
    assert [run.label for run in runs] == ["old"] * 3
    done = commbench("import", "in", "--out", out, cwd=tmp_path)
    assert "left unchanged: 3 runs" in flat(done.stdout) and "replaced" not in done.stdout


@pytest.mark.parametrize("single_files", [256, 1])
def test_a_log_that_has_grown_replaces_its_start_and_nothing_else(
    tmp_path, monkeypatch, single_files
):
    monkeypatch.setattr(superseding, "MAX_SINGLE_FILES", single_files)
    paths = [tmp_path / name / "nccl.log" for name in "abc"]
    for path, text in zip(paths, (LOGS[0][:-200], *LOGS[1:]), strict=True):
        path.parent.mkdir()
        path.write_text(text)
    api.import_logs(paths, tmp_path / "out", label="first")
    assert sorted(run.outcome for run in api.load(tmp_path / "out"))[-1] == "failed"
    (finished := paths[0].with_name("done.log")).write_text(LOGS[0])
    api.import_logs(finished, tmp_path / "out")
    found = [(run.outcome, run.label) for run in api.load(tmp_path / "out")]
    assert found == [("complete", "first")] * 3


def test_a_job_is_replaced_only_by_all_of_its_ranks(tmp_path):
    first, _ = sorted(write(tmp_path / "in", job()).iterdir())
    for paths, ranks in ((first, [1]), (first.parent, [2]), (first, [1, 2])):
        api.import_logs(paths, tmp_path / "out")
        assert sorted(len(run.ranks) for run in api.load(tmp_path / "out")) == ranks


@pytest.mark.parametrize(
    "line",
    [
        "Mon Mar  2 15:04:05 UTC 2026",
        "Mon Mar  2 04:04:05 PM CET 2026",
        "Mon 02 Mar 2026 07:04:05 AM PST",
        "Mon, 02 Mar 2026 16:04:05 +0100",
        "Job started at 2026-03-02T10:04:05-05:00 on n1",
        "[2026-03-02 15:04:05] n1:7:7 NCCL INFO",
        '{"version":1,"start_time":"2026/03/02 15:04:05","args":[]',
    ],
)
def test_a_log_is_dated_by_its_own_words(line):
    others = "Last login: Sun Mar  1 09:00:00 2026\nBuilt on Tue_Aug_15 2023-08-15 22:02:13\n"
    assert LogTimes(others).at(1) is None
    assert LogTimes(f"{line}\n{others}").at(9) == datetime(2026, 3, 2, 15, 4, 5, tzinfo=UTC)


@pytest.mark.parametrize("slow_is_newer", [False, True])
@pytest.mark.parametrize("are_dated", [False, True])
def test_file_times_never_decide_a_diagnosis(tmp_path, slow_is_newer, are_dated):
    tests = [(f"{a}{b}", (a, b), 10, 2) for a, b in combinations("abcd", 2)]
    for name, hosts, gb_s, day in (*tests, ("again", ("a", "b"), 3, 1)):
        date = f"2026-03-0{day} 10:00:00\n" if are_dated else ""
        (path := tmp_path / f"{name}.log").write_text(date + nccl_log("sendrecv", hosts, gb_s))
        os.utime(path, (2e9 if (gb_s == 3) == slow_is_newer else 1e9,) * 2)
    api.import_logs(tmp_path, tmp_path / "out")
    found = api.diagnose(tmp_path / "out")
    assert list(found.kind) == (["changed-pair"] if are_dated else ["slow-pair", "changed-pair"])
    assert ("The tests disagree" in found.message.iloc[-1]) != are_dated


def test_uneven_caps_survive_the_export_to_parquet():
    rows = [{"bucket_cap_mb": cap} for cap in (None, 25.0, (1.0, 8.0))]
    table = pq.read_table(io.BytesIO(as_parquet(rows)))
    assert table["bucket_cap_mb"].to_pylist() == [None, [25], [1, 8]]
