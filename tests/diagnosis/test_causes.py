"""Why a run is slow, and whether its number is good."""

from dataclasses import replace
from itertools import combinations

import pytest
from made_up_logs import nccl_log
from random_clusters import random_cluster

from commbench import UsageError, api
from commbench.core.errors import Failure
from commbench.diagnosis.findings import diagnose
from commbench.loading import read_results
from commbench.reports.comparison import side_lines
from commbench.reports.diagnosis import diagnosis_lines
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from commbench.store.parquet import write_run
from driving import flat
from made_up import imported, run, step

H100 = "NVIDIA H100 80GB HBM3"
CARDS = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:192.0.2.1<0>"
SEND = "Channel 01/0 : 1[1] -> 2[0] [send] via NET/"
LOCAL = "Channel 00/0 : 0[0] -> 1[1] via "
HEALTHY = [
    CARDS,
    "Using network IB",
    "NET/IB : GPU Direct RDMA Disabled for HCA 1 'mlx5_1'",
    SEND + "IB/1/GDRDMA",
    LOCAL + "P2P/CUMEM",
]
ETHERNET = ["NET/IB : No device found.", "Using network Socket", SEND + "Socket/0"]
NO_GPUDIRECT = [CARDS, "Using network IB", SEND + "IB/1", LOCAL + "P2P/CUMEM"]
NO_P2P = ["NCCL_P2P_DISABLE set by environment to 1.", LOCAL + "SHM/direct/direct"]


def logged(first, second=None, gpu=H100, hosts="aabb", gb_s=10.0, sizes=(2**28,)):
    by_host = {"a": first, "b": first if second is None else second}
    lines = (f"{host}:7:9 [0] NCCL INFO {text}\n" for host, own in by_host.items() for text in own)
    text = nccl_log("allreduce", hosts, gb_s, sizes).replace("GPU X", gpu)
    (made,) = imported(text.replace("#        out-of", "".join(lines) + "#        out-of"))
    return made


def said(*runs):
    return flat(" ".join(diagnosis_lines(diagnose(runs))))


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (logged(HEALTHY), None),
        (logged([*HEALTHY, LOCAL + "SHM/direct/direct"]), None),
        (logged(ETHERNET[:2], [], hosts="aaaa"), None),
        (logged(ETHERNET, gpu="NVIDIA A100-SXM4-80GB"), ("socket-fallback", "ab", False)),
        (logged(HEALTHY, ETHERNET), ("socket-fallback", "b", True)),
        (
            logged(["NET/OFI Selected Provider is tcp", SEND + "OFI/0"]),
            ("socket-fallback", "ab", True),
        ),
        (logged(NO_GPUDIRECT), ("gpudirect-off", "ab", True)),
        (logged(NO_GPUDIRECT, gpu="GeForce RTX 4090"), ("gpudirect-off", "ab", False)),
        (logged(NO_GPUDIRECT, HEALTHY, gpu="L40S"), ("gpudirect-off", "a", True)),
        (logged(NO_P2P), ("p2p-off", "ab", True)),
        (logged(NO_P2P[1:], gpu="NVIDIA A100 80GB PCIe"), ("p2p-off", "ab", False)),
        (logged(HEALTHY, ["NET/IB : Using [0]mlx5_0:1/IB [RO]"]), ("missing-nics", "b", True)),
    ],
)
def test_nccls_own_lines_name_the_cause(made, expected):
    found = [(one.kind, "".join(one.hosts), one.fault) for one in diagnose([made]).findings]
    assert found == list(filter(None, [expected]))
    assert not expected or any(
        f'"{line.text}"' in said(made) for rank in made.ranks for line in rank.nccl_lines or ()
    )


def test_the_set_up_is_stored_shown_and_compared(tmp_path):
    secret = "NCCL_AUTH_TOKEN set by environment to hunter2"
    write_run(logged([*HEALTHY, secret, "NCCL_ALGO set by environment to Tree"]), tmp_path / "a")
    (base,) = read_results(tmp_path / "a")
    assert (
        "NCCL: network IB, GPUDirect RDMA on, cards per host 2, P2P within a host, NCCL_ALGO=Tree"
    ) in flat(" ".join(run_lines(base))) and "hunter2" not in repr(base.ranks)
    gate = api.match_and_compare(base, logged(NO_GPUDIRECT, gb_s=5), None, "5%")
    assert {"  GPUDirect RDMA: on -> off", "  NCCL_ALGO: Tree -> unset"} <= {
        *side_lines(gate.matching)
    }


def test_sockets_are_a_fault_if_more_was_expected_and_then_no_cable_is_blamed():
    text = said(*api.load(logged(ETHERNET, gb_s=1), "400gbit"))
    assert text.startswith("NCCL uses TCP (1)") and "cables" not in text


def on_a_dgx(busbw_gb_s, size_gib=16):
    return logged([], hosts="a" * 8, gb_s=busbw_gb_s / 1.75, sizes=[size_gib * 2**30])


@pytest.mark.parametrize(
    ("platform", "made", "start"),
    [
        ("dgx-h100", on_a_dgx(470), "No fault found"),
        ("DGX H100", on_a_dgx(400), "Less bandwidth than expected"),
        ("Standard_ND96isr_H100_v5", on_a_dgx(450), "Less bandwidth than expected"),
        ("nd96isr-h100-v5", on_a_dgx(450, 1), "There is no baseline"),
        ("nd96isr-h100-v5", on_a_dgx(250, 1), "Less bandwidth than expected"),
        ("a3-megagpu-8g", on_a_dgx(470), "There is no baseline"),
    ],
)
def test_a_platforms_figure_judges_only_its_own_test(platform, made, start):
    text = said(*api.load(made, platform))
    assert text.startswith(start) and "(source: " in text


def test_a_platform_gives_the_expected_column_and_a_mistake_a_hint():
    (row, _), (other, _) = (
        summary_rows(api.load(on_a_dgx(240), n)) for n in ("dgx-h100", "a4-highgpu-8g")
    )
    assert row["expect_share"] == pytest.approx(0.5, 1e-2) and other["expect_share"] is None
    with pytest.raises(UsageError, match="Did you mean DGX H100"):
        api.load(on_a_dgx(240), "dgx-h10")


def test_known_figures_are_given_unasked_and_accuse_nobody():
    found = diagnose([on_a_dgx(240)])
    assert [one.kind for one in found.findings] == ["known-figure"] * 2 and not found.faults
    assert "50% of a published figure: NVIDIA measured 479.9 GB/s on DGX H100" in said(
        on_a_dgx(240)
    )


def test_with_nothing_to_judge_by_it_does_not_say_that_there_is_no_fault():
    text = said(logged([]))
    assert "No fault" not in text and "checked for failed tests, wrong results" in text
    assert "--expect" in text and "NCCL_DEBUG=INFO" in text


def test_an_error_in_a_model_is_not_blamed_on_the_network():
    made = run(step([1.0], 0, model="net.py:build"), outcome="failed")
    text = said(replace(made, outcome_failure=Failure("exception", (0,), ("node",))))
    assert "in the model" in text.partition("To try:")[2][:60]


# In about one cluster in a hundred, an odd pair makes two bad hosts look like a rack.
@pytest.mark.parametrize("seed", range(19))
def test_planted_hosts_and_racks_are_named_in_spite_of_odd_pairs(seed):
    cluster = random_cluster(seed, most_hosts=16)
    assert cluster.named() == cluster.planted


def pairs_at(rate_of, hosts):
    names = [f"n{number}" for number in range(hosts)]
    pairs = [(a, b) for a in range(hosts) for b in range(a + 1, hosts)]
    logs = (nccl_log("sendrecv", (names[a], names[b]), rate_of(a, b), [2**30]) for a, b in pairs)
    return imported(*logs)


def test_hosts_at_three_quarters_are_named_where_a_rack_leaves_few_healthy_pairs():
    def rate_of(a, b):
        return min(5 if a < 4 <= b else 10, *({9: 7.6, 10: 7.6, 11: 2}.get(n, 10) for n in (a, b)))

    faults = diagnose(pairs_at(rate_of, 12)).faults
    assert [one.hosts for one in faults if one.kind != "slow-pair"] == [
        ("n0", "n1", "n2", "n3"),
        ("n9",),
        ("n10",),
        ("n11",),
    ]


@pytest.mark.parametrize("size", [2, 3])
def test_a_group_that_rests_on_one_pair_is_to_be_tested_again(size):
    found = diagnose(pairs_at(lambda a, b: 5 if a < size <= b else 10, 8)).faults
    (split,) = (one for one in found if one.kind == "split-network")
    assert ("test that pair again" in split.remedy) == (size == 2)


def test_one_normal_pair_does_not_hide_a_rack_and_two_fast_ones_condemn_nobody():
    racked = pairs_at(lambda a, b: 5 if a < 4 <= b and (a, b) != (0, 9) else 10, 12)
    causes = [(one.kind, one.hosts) for one in diagnose(racked).faults if one.kind != "slow-pair"]
    assert causes == [("split-network", ("n0", "n1", "n2", "n3"))]
    assert (
        diagnose(pairs_at(lambda a, b: 15 if (a, b) in ((0, 1), (2, 3)) else 10, 32)).faults == []
    )


def test_many_slow_hosts_are_summed_up():
    lines = diagnosis_lines(diagnose(pairs_at(lambda a, b: 3 if a < 17 else 10, 34)))
    assert len(lines) < 20 and "n15, n16." in flat(" ".join(lines))


def test_a_host_that_never_met_a_rack_may_be_in_it():
    rack, rest = "abx", "defgh"
    inside = ["ab", *map("".join, combinations(rest, 2))]
    across = [one + other for one in rack for other in rest[:3]]
    rates = dict.fromkeys(inside, 10) | dict.fromkeys(across, 3)

    def diagnosed(rates):
        return imported(*(nccl_log("sendrecv", *item, [2**30]) for item in rates.items()))

    text = said(*diagnosed(rates))
    assert "in a group or faulty: x." in text and "Suspect" not in text
    assert "x is the likely cause" in said(*diagnosed(rates | {"ax": 3}))
    del rates["ab"]
    assert "First test these hosts with each other" in said(*diagnosed(rates))


def test_tcp_does_not_explain_a_slow_host_if_the_fast_pairs_use_it_too():
    def log(pair):
        lines = (f"{host}:7:9 [0] NCCL INFO {text}\n" for host in pair for text in ETHERNET)
        return "".join(lines) + nccl_log("sendrecv", pair, 0.3 if "d" in pair else 3, [2**30])

    found = diagnose(imported(*map(log, combinations("abcd", 2))))
    assert {one.kind for one in found.faults} == {"suspect-host", "slow-pair"}
    assert found.faults[0].hosts == ("d",) and "cable" in found.faults[0].remedy


def test_one_good_node_does_not_clear_a_slow_one():
    text = said(on_a_dgx(475), on_a_dgx(90))
    assert "No fault" not in text and "1 run fell short of a published figure" in text


@pytest.mark.parametrize(
    ("rate", "start"),
    [("3200gbit", "No fault"), ("400gbit", "There is no baseline"), ("6400gbit", "Less bandwidth")],
)
def test_a_rate_is_for_a_whole_host_and_does_not_judge_alltoall(rate, start):
    hosts = "".join(8 * host for host in "abc")
    logs = nccl_log("allreduce", hosts, 190, [2**33]), nccl_log("alltoall", hosts, 50, [2**33])
    runs = api.load(imported(*logs), rate)
    assert said(*runs).startswith(start)
    assert not any("alltoall" in one.message for one in diagnose(runs).faults)
