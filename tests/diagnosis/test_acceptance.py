"""Accepting a cluster: no healthy one is accused, and no bad one passes."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations

import pytest
from made_up_logs import nccl_log

from commbench import UsageError
from commbench.diagnosis.findings import diagnose
from commbench.diagnosis.scatter import parse_tolerance
from commbench.importers.logged import Hints
from commbench.importers.logs import read_log
from commbench.reports.comparison import _environment

H100, GIB = "NVIDIA H100 80GB HBM3", 2**30


def imported(text):
    return read_log(text, "a.log", datetime(2026, 1, 1, tzinfo=UTC), Hints()).records[0]


def logged(hosts, gb_s, *lines, gpu="GPU X", sizes=(GIB,)):
    info = "".join(
        f"{host}:7:9 [0] NCCL INFO {text}\n" for host in sorted(set(hosts)) for text in lines
    )
    text = nccl_log("allreduce", hosts, gb_s, sizes).replace("GPU X", gpu)
    return imported(text.replace("#        out-of", f"{info}#        out-of"))


def found(*runs, threshold=None):
    findings = diagnose(runs, parse_tolerance(threshold)).findings
    return [(one.kind, "".join(one.hosts), one.fault) for one in findings]


def suspects(rates, **options):
    runs = (logged(pair, min(map(rates.get, pair))) for pair in combinations(rates, 2))
    return [hosts for kind, hosts, _ in found(*runs, **options) if kind == "suspect-host"]


def test_a_host_is_judged_by_the_scatter_of_its_peers():
    rates = dict.fromkeys("abcde", 40.0)
    assert suspects(rates | {"f": 33}) == ["f"]
    assert suspects(rates | {"f": 38}) == []
    assert suspects(dict(zip("abcdef", (44, 40, 37, 35, 33, 31), strict=True))) == []
    assert suspects(rates | {"f": 33}, threshold="25%") == []
    assert suspects(rates | {"f": 38}, threshold="3%") == ["f"]
    assert suspects({"a": 40, "b": 40, "c": 30}) == ["c"]
    with pytest.raises(UsageError, match="below 100%"):
        parse_tolerance("100%")


@pytest.mark.parametrize(
    ("rates", "slow"), [((400, 200), "b"), ((400, 404, 330, 398), "c"), ((400, 380, 410), "")]
)
def test_single_hosts_are_compared_at_a_size_that_they_share(rates, slow):
    runs = [
        logged(2 * host, gb_s, sizes=(GIB, 2 * GIB)[: 1 + (host == "a")])
        for host, gb_s in zip("abcd", rates, strict=False)
    ]
    assert found(*runs) == [("slow-host", host, True) for host in slow]


def test_tcp_is_a_fault_on_gpus_that_come_with_rdma_unless_nvlink_carries_the_data():
    tcp, sent = "Using network Socket", "Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0"
    nvlink = "Channel 00/0 : 1[1] -> 2[0] via P2P/MNNVL"
    assert found(logged("aabb", 2, tcp, sent, gpu=H100)) == [("socket-fallback", "ab", True)]
    assert [one[2] for one in found(logged("aabb", 2, tcp, sent, gpu="NVIDIA L4"))] == [False]
    assert found(logged("aabb", 500, tcp, nvlink, gpu="NVIDIA GB200")) == []
    assert found(logged("aabb", 500, tcp, gpu="NVIDIA GB200")) == []
    assert found(logged("aabb", 2, gpu=H100)) == [("below-expected", "ab", True)]


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ((30, 5, 5, 5), ("bandwidth-collapse", "ab", True)),
        ((30, 5, 5, 31), ("bandwidth-dip", "ab", False)),
        ((30, 31, 31, 5), ("bandwidth-dip", "ab", False)),
    ],
)
def test_a_fall_that_lasts_is_a_collapse(rates, expected):
    logs = [nccl_log("allreduce", "aabb", gb_s, [GIB << n]) for n, gb_s in enumerate(rates)]
    head, _, footer = logs[0].partition("# Out of")
    rows = "".join(log.partition("# Out of")[0].splitlines(keepends=True)[-1] for log in logs[1:])
    assert found(imported(f"{head}{rows}# Out of{footer}")) == [expected]


@pytest.mark.parametrize(
    ("algbw", "lines", "kinds"),
    [
        (92, (), ["slow-pair"]),
        (92, ("NCCL_ALGO set by environment to Ring",), []),
        (125, (), ["unproven-pair"]),
        (180, (), []),
    ],
)
def test_half_the_network_does_not_pass_on_two_hosts(algbw, lines, kinds):
    run = replace(logged(8 * "a" + 8 * "b", algbw, *lines), expect_bit_s=1600 * 10**9)
    assert [kind for kind, *_ in found(run)] == kinds


@pytest.mark.parametrize(
    ("name", "algbw", "kinds"),
    [("alltoall", 87, []), ("alltoall", 44, ["slow-pair"]), ("sendrecv", 43, [])],
)
def test_only_what_crosses_between_two_hosts_counts_against_their_rate(name, algbw, kinds):
    run = imported(nccl_log(name, 8 * "a" + 8 * "b", algbw, [GIB]))
    assert [kind for kind, *_ in found(replace(run, expect_bit_s=3200 * 10**9))] == kinds


def test_a_logs_driver_is_part_of_its_environment():
    assert _environment([logged("ab", 9, "cudaDriverVersion 12080")])["cuda-driver"] == {"12.8"}
