"""Figures that depend on which rank a sample came from: groups, and late arrivals."""

from dataclasses import replace

import numpy as np
import pytest

from commbench.core.case import Facts
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from made_up import MIB, result, run

ROUNDS = 8


def arriving(late_s, transfer_s=0.002, **settings):
    """All ranks end together, so long after the last has come."""
    late = np.array(late_s, float)
    late = late if late.ndim == 2 else np.tile(late[:, None], ROUNDS)
    times = (late.max(axis=0) - late) / settings.get("ops_per_sample", 1) + transfer_s
    return result(times, samples={"late_s": late}, **settings)


def row_of(one):
    (row,) = summary_rows([run(one)])
    return row


@pytest.mark.parametrize("operations", [1, 20])
def test_the_wait_is_kept_apart_from_the_transfer(operations):
    row = row_of(arriving([0, 0.001, 0.041], ops_per_sample=operations))
    assert row["time_s"] == pytest.approx(0.002 + 0.041 / operations)
    assert (row["skew_s"], row["transfer_s"]) == pytest.approx((0.041, 0.002))
    assert (row["late_rank"], row["late_s"]) == (2, pytest.approx(0.04))


@pytest.mark.parametrize(
    "innocent",
    [
        arriving([0, 0.0005]),
        arriving([0, 0.04], transfer_s=1),
        arriving([0, 0.04, 0.04]),
        arriving([[0, 0.04] * 4, [0.04, 0] * 4]),
        arriving([[0] * 5, [0.04] * 5]),
        replace(arriving([0, 0.04]), facts=Facts(clock_error_s=0.05)),
        result([0.01] * ROUNDS, samples={"late_s": [[0] * ROUNDS, [0.004] * ROUNDS]}),
    ],
    ids=["latency", "slight", "one is early", "in turns", "few rounds", "unsure clocks", "no wait"],
)
def test_no_rank_is_accused_without_cause(innocent):
    row = row_of(innocent)
    assert row["late_rank"] is None and row["skew_s"] > 0


def test_each_group_is_reported_from_its_own_ranks():
    times = np.tile([[0.001], [0.04], [0.002], [0.03]], ROUNDS)
    late = np.tile([[0.5], [0.0], [0.5], [0.01]], ROUNDS)
    made = run(result(times, samples={"late_s": late}, groups="inter-node", group_size=2))
    hosts = (replace(rank, host=host) for rank, host in zip(made.ranks, "aabb", strict=True))
    made = replace(made, ranks=tuple(hosts), expect_bit_s=8 * 1000 * MIB)
    keys = ("group_index", "group_ranks", "time_s", "expect_share", "late_rank")
    assert [tuple(row[key] for key in keys) for row in summary_rows([made])] == [
        (0, (0, 2), 0.002, pytest.approx(0.5), None),
        (1, (1, 3), 0.04, pytest.approx(0.025), 3),
    ]
    lines = run_lines(made)
    assert "  Group 1: ranks 1, 3 on a, b" in lines and max(map(len, lines)) <= 80
    assert "Rank 3 on b is consistently late in 1 of 1 case" in " ".join(lines)
