from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_logs import SIZES, nccl_log

from commbench.benchmarks.pairs.spec import round_count, round_pairs
from commbench.comparing.matching import match
from commbench.diagnosis.findings import diagnose
from commbench.importers.logged import Hints
from commbench.importers.logs import read_log
from commbench.reports.diagnosis import diagnosis_lines
from driving import flat
from made_up import MIB, result, run

HOSTS = [f"n{number}" for number in range(1, 7)]


def logged(pair, gb_s=10.0, cut=False, day=0, change=str):
    text = change(nccl_log("sendrecv", pair, gb_s, SIZES[-3:]))
    text = text[: text.index(f" {SIZES[-1]} ", text.index("(B)"))] if cut else text
    when = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
    return read_log(f"{when}\n{text}", "-".join(pair), when, Hints()).records[0]


def found(runs):
    return sorted((one.kind, *one.hosts) for one in diagnose(runs).findings)


@given(st.lists(st.sampled_from("abcdefghi"), min_size=2, max_size=20), st.booleans())
def test_every_pair_meets_once_in_about_as_many_rounds_as_players(hosts, by_rank):
    between = "ranks" if by_rank else "hosts"
    players = range(len(hosts)) if by_rank else sorted(map(hosts.index, set(hosts)))
    rounds = [round_pairs(between, n, hosts) for n in range(round_count(between, hosts))]
    assert sorted(tuple(pair) for one in rounds for pair in one) == list(combinations(players, 2))
    assert len(rounds) <= len(players)
    assert all(len({rank for pair in one for rank in pair}) == 2 * len(one) for one in rounds)


@settings(max_examples=25)
@given(st.integers(3, 6), st.sets(st.sampled_from(HOSTS[:3]), max_size=2), st.randoms())
def test_exactly_the_bad_hosts_are_named(count, bad, random):
    if len(bad) > count - 2:
        return
    pairs = list(combinations(HOSTS[:count], 2))
    runs = [logged(p, random.uniform(9.1, 10) / (4 if bad & set(p) else 1)) for p in pairs]
    slow = [("slow-pair", *pair) for pair in pairs if bad & set(pair)]
    assert found(runs) == sorted([*slow, *(("suspect-host", host) for host in bad)])


def test_scattered_failures_accuse_no_host_but_the_text_names_one_that_recurs():
    cut = [("n1", "n2"), ("n1", "n3")]
    runs = [logged(pair, cut=pair in cut) for pair in combinations(HOSTS, 2)]
    assert found(runs) == [("failed-pair", *pair) for pair in cut]
    text = flat(" ".join(diagnosis_lines(diagnose(runs))))
    assert "recur among the failed pairs: n1 (2)." in text
    retested = [*runs, *(logged(pair, day=1) for pair in cut)]
    assert found(retested) == [("changed-pair", *pair) for pair in cut]
    assert diagnose(retested).faults == []


def test_racks_are_named_as_groups_and_most_hosts_may_be_bad():
    hosts = [f"n{number}" for number in range(1, 9)]
    pairs = list(combinations(hosts, 2))
    racks = [logged((a, b), 10 if (a < "n5") == (b < "n5") else 5) for a, b in pairs]
    assert [one for one in found(racks) if one[0] != "slow-pair"] == [("split-network", *hosts)]
    most = [logged((a, b), 10 if a > "n5" else 2.5) for a, b in pairs]
    assert [one[1] for one in found(most) if one[0] == "suspect-host"] == hosts[:5]


def test_neither_a_logs_later_cycle_nor_a_smaller_test_clears_a_pair():
    good = [logged(("n1", "n2")), logged(("n2", "n3"))]
    when, pair = good[0].started_at, ("n1", "n3")
    cycles = nccl_log("sendrecv", pair).replace("     0", "     7", 1) + nccl_log("sendrecv", pair)
    assert found([*good, *read_log(cycles, "a", when, Hints()).records]) == [
        ("wrong-result", *pair)
    ]
    small = read_log(nccl_log("sendrecv", pair, sizes=[32]), "b", when + timedelta(1), Hints())
    assert found([*good, logged(pair, 2), *small.records]) == [("slow-pair", *pair)]


def test_logs_of_pairs_are_compared_pair_by_pair():
    def side(*days):
        return [logged(("n1", "n2"), 10, day=days[0]), logged(("n1", "n3"), 2, day=days[1])]

    matched = match(side(0, 1), [replace(one, run_id=one.log) for one in side(1, 0)], [])
    assert len(matched.pairs) == 12 and all(a.run.hosts == b.run.hosts for a, b in matched.pairs)


def test_two_clusters_are_not_compared_with_each_other_but_one_round_is_judged():
    fast, slow = (list(combinations(half, 2)) for half in (HOSTS[:3], HOSTS[3:]))
    assert found([*(logged(pair, 40) for pair in fast), *(logged(pair) for pair in slow)]) == []
    one_round = [logged(("n1", "n2")), logged(("n3", "n4"), 2), logged(("n5", "n6"))]
    assert found(one_round) == [("slow-pair", "n3", "n4")]


def test_a_lone_pair_is_judged_only_against_an_expected_rate():
    alone = logged(("n1", "n2"))
    assert "No link was checked" in flat(" ".join(diagnosis_lines(diagnose([alone]))))
    assert found([replace(alone, expect_bit_s=100 * 10**9)]) == []
    assert found([replace(alone, expect_bit_s=200 * 10**9)]) == [("slow-pair", "n1", "n2")]


def test_mismatches_name_the_odd_host():
    made = run(result(np.ones((3, 6))))
    ranks = [replace(rank, host=host) for rank, host in zip(made.ranks, "abc", strict=True)]
    ranks[1] = replace(ranks[1], environment={"NCCL_ALGO": "Tree"})
    assert found([replace(made, ranks=tuple(ranks))]) == [("mismatch", "b")]
    older = logged(("n3", "n4"), change=lambda text: text.replace("22807", "22105"))
    assert found([logged(("n1", "n3")), logged(("n2", "n3")), older]) == [("mismatch", "n3")]


def test_wrong_results_late_ranks_and_failed_runs_are_faults():
    late = result([[0.11] * 20, [0.01] * 20], samples={"late_s": [[0] * 20, [0.1] * 20]})
    runs = {
        "wrong-result": run(result([1.0], status="wrong")),
        "late-rank": run(late),
        "failed-run": run(result([1.0]), outcome="failed", outcome_reason="Rank 1 died."),
    }
    for kind, one in runs.items():
        assert [(fault.kind, fault.hosts) for fault in diagnose([one]).faults] == [
            (kind, ("node",))
        ]


@pytest.mark.parametrize("gap", [1.05, 2.0])
def test_advice_needs_a_clear_gap_and_is_no_fault(gap):
    def timed(time_s, size=MIB, chunk=None, **settings):
        return result(time_s * np.linspace(0.9, 1.1, 8), size, chunk, **settings)

    jitter = np.tile([0.9, 1.1], 4)
    runs = [
        run(timed(1), timed(2 * gap, 2 * MIB), timed(4, 4 * MIB)),
        run(timed(4 * gap, 4 * MIB, benchmark="reduce-scatter")),
        run(result(gap * jitter, dtype="int8"), timed(1, chunk=1024, dtype="int8")),
    ]
    kinds = [one.kind for one in diagnose(runs).findings if not one.fault]
    assert kinds == ["bandwidth-dip", "chunking-gain", "slow-collective"] * (gap > 1.5)
    assert diagnose(runs).faults == []


def test_two_rounds_are_too_few_for_advice():
    runs = [run(result([1, 1], MIB), result([9, 9], 2 * MIB))]
    assert diagnose(runs).findings == []


@pytest.mark.parametrize(
    ("command", "outcome", "is_forgotten"),
    [
        ("--pp 2 --tp 4", "complete", True),
        ("--tp 2 --pp 4", "complete", False),
        ("--tp 4 --pp 2", "interrupted", False),
    ],
)
def test_only_the_same_command_clears_a_failure(command, outcome, is_forgotten):
    failed = run(result([1]), command="commbench 3d-step --tp 4 --pp 2", outcome="failed")
    later = run(result([1]), command=f"commbench 3d-step {command}", outcome=outcome)
    assert len(diagnose([failed, later]).faults) == (not is_forgotten)


@pytest.mark.parametrize("hosts", [("n1", "n2"), ("n1", "n2", "n3")])
def test_a_test_of_another_type_does_not_clear_a_failed_log(hosts):
    other = logged(hosts, day=1, change=lambda text: text.replace("float", "int32"))
    assert len(diagnose([logged(hosts, cut=True), other]).faults) == 1
    assert diagnose([logged(hosts, cut=True), logged(hosts, day=1)]).faults == []
