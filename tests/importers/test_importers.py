import gzip
import io
import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import SIZES, nccl_log, osu_log, time_us

from commbench.benchmarks.collectives.nccl_format import layout_lines
from commbench.benchmarks.collectives.nccl_format import tests_of as laid_out
from commbench.core.collectives import NCCL_TESTS_NAMES
from commbench.core.errors import InputError
from commbench.diagnosis.findings import diagnose
from commbench.importers.importing import IMPORTERS
from commbench.importers.logged import Hints
from commbench.importers.logs import LOGS, read_log
from commbench.importers.sources import Source
from commbench.loading import read_results
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from commbench.store.parquet import write_run
from made_up import result, run

NOW = datetime(2026, 1, 1, tzinfo=UTC)
SHORT = nccl_log(sizes=SIZES[:3])
CUT = SHORT[: SHORT.rindex(f"\n{SIZES[2]:12}") + 1]


def reading(text, **hints):
    data = text if isinstance(text, bytes) else text.encode()
    source = Source(Path("a.log"), True, io.BufferedReader(io.BytesIO(data)), 0, NOW)
    _, content = source.read(IMPORTERS, ())
    return read_log(content.take_text(), "a.log", NOW, Hints(**hints))


def rows(text, **hints):
    read = reading(text, **hints)
    assert read.problems == []
    return [row | {"started_at": None} for row in summary_rows(read.records)]


def test_both_placements_are_kept_with_our_definitions_and_nothing_invented():
    found = rows(nccl_log("allgather", sizes=[0, 2**20]))
    assert [(row["size_bytes"], row["in_place"]) for row in found] == [
        (2**20, False),
        (2**20, True),
    ]
    for row, spent_us in zip(found, (124.86, 125.86), strict=True):
        assert row["time_s"] == pytest.approx(spent_us / 1e6)
        assert row["busbw_gb_s"] == pytest.approx(0.75 * 2**20 / spent_us / 1e3)
        assert (row["source"], row["statistic"]) == ("imported", "mean-over-ranks")
        assert (row["world_size"], row["hosts"], row["dtype"]) == (4, 2, "float32")
        assert (row["samples"], row["time_lo_s"], row["pin"], row["op"]) == (0, None, None, None)


@pytest.mark.parametrize("layout", ["named", "unnamed", "old"])
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("collective", NCCL_TESTS_NAMES)
def test_a_collective_is_inferred_rightly_or_asked_for(collective, ranks, layout):
    text = nccl_log(collective, ["n"] * ranks, layout=layout)
    read = reading(text)
    # These two print the same.
    assert bool(read.problems) == (collective in ("gather", "scatter") and layout != "named")
    assert all("give --collective" in problem for problem in read.problems)
    found = rows(text, collective=collective) if read.problems else summary_rows(read.records)
    assert [(row["benchmark"], row["status"]) for row in found] == [(collective, "ok")] * 20


def test_what_a_log_does_not_say_is_asked_for():
    unchecked = nccl_log(hosts=["a", "b"], layout="unnamed").replace("     0", "   N/A")
    assert "could be allreduce or sendrecv" in reading(unchecked).problems[0]
    assert "does not fit --collective reduce" in reading(unchecked, collective="reduce").problems[0]
    assert {row["checked"] for row in rows(unchecked, collective="sendrecv")} == {False}
    assert "give --ranks" in reading(osu_log()).problems[0]
    assert "--ranks is not used" in reading(SHORT, ranks=8).notes[0]


@pytest.mark.parametrize(
    ("name", "ours", "size_bytes"),
    [
        ("Allgather", "allgather", 8192),
        ("All-to-All Personalized Exchange", "alltoall", 8192),
        ("Reduce_scatter", "reduce-scatter", 1024),
        ("Broadcast", "broadcast", 1024),
    ],
)
def test_osus_sizes_become_those_of_the_full_buffer(name, ours, size_bytes):
    *_, row = rows(osu_log(name), ranks=8)
    assert (row["benchmark"], row["size_bytes"], row["hosts"]) == (ours, size_bytes, None)
    assert row["time_s"] == pytest.approx(21.02e-6)


def test_osus_other_layouts():
    listed = "[0] MPI startup(): Rank Pid Node name\n[0] MPI startup(): 0 5 a {0}\n"
    listed += "[0] MPI startup(): 1 6 b {0}\n"
    nonblocking = (
        "# OSU MPI-CUDA Non-blocking Allreduce Latency Test v7.2\n# Datatype: MPI_FLOAT.\n"
        "# Size Overall(us) Compute(us) Pure Comm.(us) Overlap(%)\n8 9.00 5.00 4.00 0.00\n"
    )
    (row,) = rows(listed + nonblocking)
    assert (row["time_s"], row["hosts"], row["device"]) == (4e-6, 2, "cuda")
    assert (row["algo"], row["dtype"]) == ("non-blocking", "float32")
    (row,) = rows("# OSU MPI Barrier Latency Test v7.2\n# Avg Latency(us)\n   3.50\n", ranks=4)
    assert (row["benchmark"], row["time_s"]) == ("barrier", 3.5e-6)
    assert "no collective like" in reading(osu_log("Allgatherv"), ranks=2).problems[0]


def prefixed(prefix):
    return lambda text: "".join(
        prefix.format(n) + line for n, line in enumerate(text.splitlines(True))
    )


DISGUISES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "colors": lambda text: re.sub(r"(\S+)", "\x1b[1;32m\\1\x1b[0m", text),
    "from a web page": lambda text: text.replace(" ", "\xa0"),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "srun": prefixed(" 0: "),
    "date": prefixed("2026-01-01T10:00:{:02}.5Z "),
    "syslog": prefixed("Jan  1 10:00:{:02} login job[7]: "),
    "seconds": prefixed("17000000{:02} "),
    "torchrun": prefixed("[rank0]:"),
    "clock": prefixed("[10:00:{:02}]"),
    "no last newline": lambda text: text.rstrip(),
    "chatter": lambda text: "+ mpirun ./x\n" + text.replace("\n", "\nn1:7:7 [0] NCCL INFO 1 2 a\n"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("text", [SHORT, nccl_log("alltoall", layout="old"), osu_log()])
def test_a_disguised_log_is_the_same_run(text, disguise):
    assert rows(DISGUISES[disguise](text), ranks=4) == rows(text, ranks=4)


@pytest.mark.parametrize(
    "between",
    ["n1:7:7 [0] NCCL INFO Launch mode\n", "[1,0]<stdout>:", "[17.1] [n1:7 :0] UCX WARN\n"],
)
@pytest.mark.parametrize("layout", ["named", "old"])
def test_a_row_that_other_output_broke_into_is_put_together(between, layout):
    text = nccl_log(layout=layout)
    assert rows(re.sub(r"(sum +-1|sum)(?= +[0-9])", rf"\1{between}", text)) == rows(text)


def test_output_that_pdsh_mixed_goes_to_its_own_host():
    logs = {host: nccl_log(hosts=[host] * 2, gb_s=rate) for host, rate in (("a", 200), ("b", 50))}
    lines = ([f"{host}: {line}" for line in log.splitlines()] for host, log in logs.items())
    mixed = "\n".join(line for two in zip(*lines, strict=True) for line in two)
    assert rows(mixed) == rows(logs["a"]) + rows(logs["b"])


def test_only_a_tests_own_failure_outlasts_its_last_lines():
    harmless = SHORT.replace("# Using", "slurmstepd: error: couldn't chdir\n# Using")
    assert rows(harmless + "srun: error: n1: task 0: Killed\n") == rows(SHORT)
    failure = "n2 pid 7: Test failure common.cu:1"
    assert rows(f"{SHORT} .. {failure}\n")[-1]["reason"] == failure


def test_two_hangs_of_one_pair_are_two_runs():
    hung = SHORT[: SHORT.index("     2097152 ")]
    assert rows(hung)[0]["run_id"] != rows(hung.replace("Pid 7", "Pid 8"))[0]["run_id"]


def test_columns_go_by_their_headings():
    more = re.sub(r"(?m)^( +[0-9].*)$", r"\1 2026-01-01 10:00:00", SHORT)
    assert rows(more.replace("#wrong\n", "#wrong timestamp\n")) == rows(SHORT)
    (amd,) = reading(SHORT.replace("# Using", "rccl-tests: Version develop:1\n# Using")).records
    assert (amd.world.backend, amd.world.device) == ("rccl", "rocm")


def test_split_groups_set_the_bus_factor():
    half = nccl_log(hosts=["a", "b"])
    ranks = (f"# Rank {n} Group {n % 2} Pid 1 on h{n // 2} device 0 [0x0] X\n" for n in range(4))
    row = rows(re.sub(r"(#  Rank.*\n)+", "".join(ranks), half))[0]
    assert (row["world_size"], row["group_size"]) == (4, 2)
    assert row["busbw_gb_s"] == row["algbw_gb_s"]


def test_wrong_values_count_and_the_old_error_does_not():
    text = SHORT.replace("      0\n", "      3\n", 1).replace("0 OK", "3 FAILED")
    assert [row["status"] for row in rows(text)] == ["ok", "wrong", "ok", "ok", "ok", "ok"]
    old = nccl_log(layout="old", sizes=[1024])
    assert [row["status"] for row in rows(old.replace("0 OK", "3 FAILED"))] == ["ok", "ok", "wrong"]


def test_a_log_cut_anywhere_keeps_only_true_rows_and_is_failed():
    whole = [row["time_s"] for row in rows(SHORT)]
    for end in range(SHORT.index("# nThread"), SHORT.index("0\n# Out of")):
        *kept, last = rows(SHORT[:end])
        assert [row["time_s"] for row in kept] == whole[: len(kept)]
        assert len(kept) >= 2 * len(re.findall(r"float.*\n", SHORT[:end]))
        assert (last["status"], last["run_outcome"]) == ("failed", "failed")
    assert [row["status"] for row in rows(osu_log()[:-15], ranks=2)] == ["ok", "failed"]


def test_no_row_is_dropped_silently():
    spoiled = SHORT.replace(f"{time_us(SIZES[1], 10):.2f}", "1.00")
    assert "line 14 contradict" in rows(spoiled)[-1]["reason"]
    assert {row["run_outcome"] for row in rows(spoiled)} == {"complete"}
    touched = (
        osu_log(sizes=(4, 8, 16, 32))
        .replace("\n8 ", "\nWARN # x\nUCX8 ")
        .replace("\n32", "[1] x\n32")
    )
    assert [row["status"] for row in rows(touched, ranks=2)] == ["ok", "ok", "ok", "skipped"]
    assert "line 14 is not a complete row" in rows(SHORT.replace("439.43", "4x9"))[-1]["reason"]
    repeated = reading(SHORT + CUT + nccl_log(sizes=[64, 64])).records
    assert sum(one.has_times for each in repeated for one in each.results) == 6 + 4 + 4
    assert [each.outcome for each in repeated[:2]] == ["complete", "failed"]
    assert len({each.run_id for each in repeated}) == len(repeated)


def test_a_log_is_limited_also_when_compressed(monkeypatch):
    monkeypatch.setitem(vars(LOGS), "max_bytes", 2**20)
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        reading(gzip.compress(bytes(2**24)))


@pytest.mark.parametrize("algo", ["native", "ring"])
def test_our_runs_in_the_layout_of_nccl_tests_read_back(algo):
    sizes = (8, 2**20, 2**30)
    made = run(*(result([size / 1e9 + 1e-5] * 6, size, link="1gbit", algo=algo) for size in sizes))
    (test,) = laid_out(made)
    text = "\n".join(layout_lines(made, test))
    start, untimed, timed = "1073741824 268435456 float sum -1", 4 * "N/A ", "1073752 1.00 1.00 0"
    assert text.split("\n")[-6].split() == f"{start} {untimed} {timed}".split()
    for theirs, ours in zip(rows(text), summary_rows([made]), strict=True):
        assert theirs["in_place"]
        assert theirs["time_s"] == pytest.approx(ours["time_s"], rel=1e-3)
        assert all(theirs[key] == ours[key] for key in ("size_bytes", "link", "mode"))
        assert (theirs["algo"], theirs["statistic"]) == (algo, "mean-over-ranks")


def test_the_layout_of_nccl_tests_has_the_mean_over_ranks():
    made = run(result([[0.001] * 6, [0.003] * 6], 2**20, benchmark="allgather", op=None))
    (row,) = rows("\n".join(layout_lines(made, *laid_out(made))))
    assert (row["time_s"], row["in_place"]) == (pytest.approx(0.002), False)


def test_dockers_json_lines_and_a_table_without_its_check_read_like_the_plain_log():
    text, times = nccl_log(), lambda text: [row["time_s"] for row in rows(text)]
    lines = text.splitlines(keepends=True)
    wrapped = "".join(json.dumps({"log": line, "stream": "stdout"}) + "\n" for line in lines)
    unchecked = re.sub(r"(\.[0-9]{2}) +0\b(?!\.)", r"\1", text.replace(" #wrong", ""))
    assert times(wrapped) == times(unchecked) == times(text) != []
    assert {row["checked"] for row in rows(unchecked)} == {False}


JUNK = st.sampled_from(
    ["", "0", "-1", "#", "\n", "N/A", "9" * 30, "1e+99", "0.00", "nan", "\0", "size"]
)


@settings(max_examples=100)
@given(
    st.sampled_from([SHORT * 2, nccl_log("alltoall", sizes=[64], layout="old"), osu_log() * 2]),
    st.lists(st.tuples(st.floats(0, 0.999), JUNK | st.text(max_size=3)), max_size=5),
)
def test_any_damage_gives_a_clear_refusal_or_runs_that_all_commands_take(
    tmp_path_factory, text, edits
):
    words = re.split(r"(\s+)", text)
    for place, junk in edits:
        words[int(place * len(words))] = junk
    try:
        runs = reading("".join(words), ranks=4).records
    except InputError:
        return
    path = tmp_path_factory.getbasetemp() / "fuzzed.parquet"
    for one in runs:
        write_run(one, path)
        stored = read_results(path)[0]
        path.unlink()
        assert summary_rows([stored]) == summary_rows([one]) and run_lines(stored)
    assert all(finding.message for finding in diagnose(runs).findings)


UNFINISHED = SHORT[: SHORT.index("# Out of")]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (SHORT + SHORT, ["log-eb99c689565d-6203", "log-62d78441bbb2-6203"]),
        (SHORT.replace("n1", "n\u00e9"), ["log-b58880a8c0d7-16cd"]),
        (CUT, ["log-5d9eff58baec-75b4"]),
        (UNFINISHED + "n2 pid 7: Test failure common.cu:893\n", ["log-7a0526c2fc32-ebae"]),
        (osu_log(), ["log-01b7811ccefa-0040"]),
        (osu_log()[:-14], ["log-112bbe7242d2-6fae"]),
    ],
    ids=["repeated", "non-ascii", "cut off", "failed", "osu", "osu cut off"],
)
def test_run_ids_equal_the_released_ones_so_that_no_log_is_imported_twice(text, ids):
    assert [one.run_id for one in reading(text, ranks=4).records] == ids
