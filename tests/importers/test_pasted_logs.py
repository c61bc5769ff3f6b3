"""Logs as people paste them: shortened, mixed, without marks, or in other formats."""

import json
import re
from datetime import UTC, datetime

import pytest
from made_up_logs import nccl_log, osu_log, time_us

from commbench.diagnosis.findings import diagnose
from commbench.importers.logged import Hints
from commbench.importers.logs import read_log
from commbench.reports.rows import summary_rows

SIZES = (2**24, 2**25, 2**26)
HOSTS = [f"n{rank // 4}" for rank in range(16)]


def read(text, **hints):
    return read_log(text, "a.log", datetime(2026, 1, 1, tzinfo=UTC), Hints(**hints))


def rows(text, **hints):
    reading = read(text, **hints)
    assert reading.problems == []
    return summary_rows(reading.records)


def shape(found):
    return {(row["benchmark"], row["world_size"], row["hosts"], row["status"]) for row in found}


def log(collective="allreduce", hosts=HOSTS, **more):
    return nccl_log(collective, hosts, sizes=SIZES, **more)


def keeping(text, ranks, mark="...\n"):
    """Each run of the other ranks' lines becomes `mark`."""
    dropped = "|".join(str(rank) for rank in range(16) if rank not in ranks)
    return re.sub(rf"(?:#  Rank (?:{dropped}) .*\n)+", mark, text)


@pytest.mark.parametrize("mark", ["...\n", "# [snip]\n", "…\n", ""])
@pytest.mark.parametrize("ranks", [[15], [0, 15], [0, 1]])
def test_a_shortened_list_of_ranks(ranks, mark):
    text = keeping(log(), ranks, mark)
    assert shape(rows(text, ranks=16)) == {("allreduce", 16, None, "ok")}
    if 15 in ranks:
        assert f"lists {len(ranks)} of 16 ranks" in read(text).notes[0]
    elif mark:
        assert "busbw / algbw = 1.87 fits only allreduce on 16" in read(text).notes[0]


def test_a_cut_list_is_not_taken_for_the_whole_where_any_number_of_ranks_fits():
    text = keeping(log("broadcast"), [0, 1])
    assert "cut after 2; give --ranks" in read(text).problems[0]
    assert shape(rows(text, ranks=16)) == {("broadcast", 16, None, "ok")}


def test_a_paste_that_starts_at_its_last_rank_is_a_test_of_its_own():
    second = log("broadcast")
    text = (
        log("broadcast", ["a", "b"]) + "And on four hosts:\n" + second[second.index("#  Rank 15") :]
    )
    assert shape(rows(text)) == {("broadcast", 2, 2, "ok"), ("broadcast", 16, None, "ok")}


def test_a_table_alone_has_the_only_number_of_ranks_that_fits():
    few, many = (
        text[text.index("#        out-of") :] for text in (log(hosts="abcd"), log(hosts="a" * 64))
    )
    assert shape(rows(few)) == {("allreduce", 4, None, "ok")}
    assert read(few).notes[0].endswith("busbw / algbw = 1.5 fits only allreduce on 4 ranks")
    assert re.search(r"give --ranks .* fits allreduce on \d+ to \d+ ranks", read(many).problems[0])


@pytest.mark.parametrize("text", [log(), osu_log()])
def test_a_log_without_its_hash_marks_is_the_same_run(text):
    bare = re.sub("^#", "", text, flags=re.MULTILINE)
    assert rows(bare, ranks=16) == rows(text, ranks=16)


def test_a_missing_footer_is_a_failure_only_before_the_last_size():
    whole = log().partition("# Out of")[0]
    assert {row["status"] for row in rows(whole)} == {"ok"}
    for cut in (whole.rstrip().rpartition("\n")[0], whole[:-20], whole + "Segmentation fault\n"):
        assert rows(cut)[-1]["status"] == "failed"


def test_an_unnamed_test_whose_algbw_is_not_size_over_time_is_refused():
    text = log("allgather", "abcd", layout="unnamed")
    hypercube = re.sub(r"[0-9.]+( +[0-9.]+)( +0\b)", r"\1\1\2", text)
    assert hypercube != text and "match no collective" in read(hypercube).problems[0]


def test_blocking_and_later_words_about_rccl():
    text = log().replace("# Using", "# Blocking Enabled: wait for completion\n# Using")
    found = rows(text + "On AMD, use rccl-tests, with RCCL version 2.20.5.\n")
    assert {(row["mode"], row["backend"], row["device"]) for row in found} == {
        ("blocking", "nccl", "cuda")
    }


def test_an_average_that_the_log_marks_as_failed_is_a_fault():
    (fault,) = diagnose(read(log().replace(": 1.0", ": 18.5 FAILED")).records).faults
    assert fault.kind == "below-expected" and "averages 18.5 GB/s" in fault.message


@pytest.mark.parametrize("order", ["by line", "by paragraph", "one after the other"])
def test_processes_that_ran_alone(order):
    logs = [log(hosts=[host]).splitlines(keepends=True) for host in ("a", "b")]
    step = {"by line": 1, "by paragraph": 6, "one after the other": 100}[order]
    text = "".join("".join(one[at : at + step]) for at in range(0, 100, step) for one in logs)
    (fault,) = diagnose(read(text).records).faults
    assert (fault.kind, fault.hosts) == ("ranks-alone", ("a", "b")) and "MPI=1" in fault.remedy


def test_one_rank_sent_nothing_and_a_hang_is_not_a_lone_rank():
    (advice,) = diagnose(read(log(hosts=["a"])).records).findings
    assert not advice.fault and "nothing was sent" in advice.message
    hung = log(hosts="ab").partition("#        out-of")[0] + log(hosts="cd")
    assert [one.kind for one in diagnose(read(hung).records).faults] == ["failed-pair"]


def test_osus_barrier_has_a_heading_without_a_mark():
    text = (
        "# OSU MPI Non-blocking Barrier Latency Test v5.7\n"
        "   Overall(us)   Compute(us)   Pure Comm.(us)   Overlap(%)\n"
        "         12.50          8.25             7.75        45.00\n"
    )
    assert [row["time_s"] for row in rows(text, ranks=4)] == [pytest.approx(7.75e-6)]


def osu_pair(name, heading, value, hosts=None):
    start = f"$ mpirun -np 2 -H {hosts} ./osu_x\n" if hosts else ""
    return f"{start}# OSU MPI {name} Test v7.4\n# Size      {heading}\n4194304   {value:.2f}\n"


@pytest.mark.parametrize(
    ("name", "heading", "value", "mode"),
    [
        ("Bandwidth", "Bandwidth (MB/s)", 20000, "one-way"),
        ("Bi-Directional Bandwidth", "Bandwidth (MB/s)", 40000, "back-to-back"),
        ("Latency", "Latency (us)", 209.72, "ping-pong"),
        ("Latency", "Avg Latency(us)", 209.72, "ping-pong"),
    ],
)
def test_osus_point_to_point_tests(name, heading, value, mode):
    (row,) = rows(osu_pair(name, heading, value), hosts=("a", "b"))
    assert (row["benchmark"], row["mode"], row["hosts"]) == ("sendrecv", mode, 2)
    assert row["busbw_gb_s"] == pytest.approx(20, 1e-4)


def test_osus_pairs_are_diagnosed():
    rates = {"a,b": 20000, "a,c": 5000, "b,c": 5100}
    text = "".join(osu_pair("Bandwidth", "Bandwidth (MB/s)", *pair[::-1]) for pair in rates.items())
    assert diagnose(read(text).records).faults[0].hosts == ("c",)


def half(size, extra_us=0):
    spent_us = time_us(size, 10) + extra_us
    return spent_us, size / spent_us / 1e3, 1.5 * size / spent_us / 1e3


def test_the_json_of_nccl_tests_equals_its_table():
    def result(size):
        halves = {
            name: dict(zip(("time", "alg_bw", "bus_bw"), half(size, extra), strict=True), nwrong=0)
            for extra, name in enumerate(("out_of_place", "in_place"))
        }
        return {"size": size, "count": size // 4, "type": "float", "redop": "sum", **halves}

    output = {
        "args": ["build/all_reduce_perf"],
        "env": ["NCCL_ALGO=Tree", "DB_PWD=hunter2"],
        "config": {"devices": [{"rank": n, "hostname": host} for n, host in enumerate("aabb")]},
        "results": list(map(result, SIZES)),
    }
    text, keys = json.dumps(output, indent=1), ("size_bytes", "in_place", "time_s", "hosts", "op")
    ours, table = (
        [[row[key] for key in keys] for row in rows(t)] for t in (text, log(hosts="aabb"))
    )
    assert ours == table and read(text).records[0].ranks[0].environment == {"NCCL_ALGO": "Tree"}


def test_the_json_lines_of_rccl_tests():
    shared = {"name": "AllReduce", "gpus": 4, "type": "float", "redop": "sum", "#wrong": "0"}
    lines = [
        shared
        | dict(zip(("time", "algBw", "busBw"), half(size), strict=True), size=size, inPlace=n)
        for size in SIZES
        for n in (0, 1)
    ]
    for text in ("\n".join(map(json.dumps, lines)), json.dumps(lines)):
        assert len(found := rows(text)) == 6 and len(read(text).records) == 1
        assert shape(found) == {("allreduce", 4, None, "ok")} and found[0]["backend"] == "rccl"
