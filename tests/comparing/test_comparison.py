from dataclasses import replace

import numpy as np
import pytest
from made_up_logs import nccl_log

from commbench import UsageError, api
from commbench.core.plan import Sampling
from commbench.reports.comparison import comparison_lines, conclusion_lines, side_lines
from commbench.reports.rows import summary_rows
from driving import flat
from made_up import MIB, imported, result, run

STEADY = np.array([1, 1.002, 0.998, 1.001, 0.999])


def launched(*medians_by_size, rounds=10, **settings):
    """A run with a case for each list of its launches' medians."""
    results = [
        replace(result([median] * rounds, MIB << index, **settings), launch=launch)
        for index, medians in enumerate(medians_by_size)
        for launch, median in enumerate(medians)
    ]
    return run(*results, sampling=Sampling(None, None, 120.0, len(medians_by_size[0])))


def rows(*sides, **options):
    return api.compare(*sides, **options).to_dict("records")


def words(*sides, across=None):
    gate = api.match_and_compare(*sides, across, "5%")
    lines = [
        *comparison_lines(gate.comparisons),
        *side_lines(gate.matching),
        *conclusion_lines(gate),
    ]
    assert max(map(len, lines)) <= 80
    return flat(" ".join(lines))


def test_launches_make_one_row_whose_interval_is_from_their_spread():
    (row,) = summary_rows([launched([1.0, 1.3, 0.9, 1.1, 5.0])])
    assert (row["launches"], row["samples"], row["time_s"]) == (5, 50, 1.1)
    # From scipy: exp(t.ppf(0.975, 2) * sqrt(5 / 6 * var(log([1, 1, 1.1, 1.3, 1.3])))).
    assert (
        row["time_hi_s"] / 1.1
        == pytest.approx(1.1 / row["time_lo_s"])
        == pytest.approx(1.59088, 1e-4)
    )


def test_one_wrong_launch_makes_the_case_wrong_and_one_that_failed_hides_nothing():
    made = launched([1.0, 1.0, 1.0])
    for status, statuses in (("wrong", ["wrong"]), ("failed", ["ok", "failed"])):
        results = (*made.results[:2], replace(made.results[2], status=status))
        found = summary_rows([replace(made, results=results)])
        assert [row["status"] for row in found] == statuses


@pytest.mark.parametrize(
    ("factor", "verdict"),
    [(1.1, "slower"), (1.05, "unclear"), (1.03, "same"), (0.97, "same"), (0.9, "faster")],
)
def test_a_verdict_needs_the_whole_interval_on_one_side_of_the_threshold(factor, verdict):
    (row,) = rows(launched(STEADY), launched(factor * STEADY))
    assert (row["verdict"], row["regression"]) == (verdict, verdict == "slower")
    assert row["ratio_lo"] < row["ratio"] == pytest.approx(factor) and row["ratio_hi"] > factor


@pytest.mark.parametrize("threshold", ["20%", "20", 0.2])
def test_the_threshold_can_be_set(threshold):
    assert (
        rows(launched(STEADY), launched(1.1 * STEADY), threshold=threshold)[0]["verdict"] == "same"
    )


def test_one_disturbed_launch_hides_no_regression():
    (row,) = rows(launched(STEADY), launched(1.1 * STEADY * [1, 1, 1.4, 1, 1]))
    assert row["verdict"] == "slower"


@pytest.mark.parametrize("launches", [1, 2])
def test_few_launches_rest_on_an_assumed_spread_and_say_so(launches):
    base = launched([1, 1.2][:launches])
    for factor, verdict in ((1.15, "unclear"), (3, "slower")):
        new = launched([factor, 0.9 * factor][:launches])
        (row,) = rows(base, new)
        assert (row["verdict"], row["spread_assumed"]) == (verdict, True)
        assert "assumes that launches differ" in words(base, new)
        assert ("on both sides may give a verdict" in words(base, new)) == (verdict == "unclear")


def test_one_launch_can_settle_what_an_emulated_link_dictates():
    wire_s = 8 * MIB / 1e9
    base, new = launched([wire_s], link="1gbit"), launched([wire_s / 0.8], link="800mbit")
    (row,) = rows(base, new, across="link")
    assert (row["verdict"], row["link"], row["base_settings"]) == (
        "slower",
        "800mbit",
        {"link": "1gbit"},
    )


def test_the_advised_launches_do_settle_it():
    noisy = np.array([0.9, 0.95, 1, 1.05, 1.1])
    (row,) = rows(launched(noisy), launched(1.15 * noisy))
    assert row["verdict"] == "unclear"
    assert f"--launches {row['launches_needed']} on both" in words(
        launched(noisy), launched(1.15 * noisy)
    )
    more = np.tile(noisy, row["launches_needed"] // 5)
    assert rows(launched(more), launched(1.15 * more))[0]["verdict"] == "slower"
    assert "Not even 100 launches" in words(launched(noisy), launched(1.05 * noisy))


def test_many_noisy_cases_raise_few_false_alarms_even_at_no_threshold():
    random = np.random.default_rng(0)
    alarms = 0
    for _ in range(40):
        base, new = (launched(*random.lognormal(0, 0.1, (10, 5)), rounds=1) for _ in range(2))
        alarms += api.match_and_compare(base, new, None, 0).fails
    # Each case on its own at 95% would raise one in about 9 of the 40.
    assert alarms <= 2


def test_a_case_that_broke_is_a_regression_and_one_that_was_broken_is_not():
    fine, wrong, failed = (launched([1.0], status=s) for s in ("ok", "wrong", "failed"))
    pairs = ((fine, wrong), (fine, failed), (wrong, wrong), (wrong, fine))
    assert [rows(*pair)[0]["regression"] for pair in pairs] == [True, True, False, False]
    assert "BROKE" in words(fine, wrong)


def test_other_environments_and_unmatched_cases_are_listed():
    base, new = launched(STEADY, STEADY), launched(STEADY)
    changed = {"versions": {"torch": "3"}, "environment": {"NCCL_ALGO": "Tree"}}
    new = replace(new, ranks=tuple(replace(rank, **changed) for rank in new.ranks))
    text = words(base, new)
    assert "torch: 2 -> 3" in text and "NCCL_ALGO: unset -> Tree" in text
    assert "Only in BASE, 1 case:" in text and "gloo: 2 MiB" in text


@pytest.mark.parametrize("name", ["mode", "statistic"])
def test_unlike_times_are_compared_only_when_asked(name):
    base = launched(STEADY)
    other = {"mode": launched(STEADY, mode="back-to-back", ops_per_sample=20)}.get(
        name, replace(launched(STEADY), statistic="mean")
    )
    with pytest.raises(UsageError, match=f"no case in common.* add --across {name}"):
        rows(base, other)
    assert len(rows(base, other, across=name)) == 1


@pytest.mark.parametrize(
    ("world", "case", "hint"),
    [
        ({"backend": "nccl", "device": "cuda", "pin": False}, {}, "backend"),
        ({}, {"benchmark": "broadcast", "op": None, "root": 0}, "benchmark"),
        ({"backend": "mpi", "pin": False}, {"dtype": "int32"}, "dtype,backend"),
        ({"pin": False}, {}, "pin"),
    ],
)
def test_the_hint_names_the_fewest_settings_that_make_cases_match(world, case, hint):
    base, new = launched(STEADY), launched(STEADY, **case)
    new = replace(new, world=replace(new.world, **world))
    with pytest.raises(UsageError, match=rf"add --across {hint}\.$"):
        rows(base, new)
    assert len(rows(base, new, across=hint)) == 1


def test_a_swept_setting_is_held_against_its_first_value():
    native, ring = launched(STEADY), launched(STEADY / 3, algo="ring")
    both = replace(native, results=native.results + ring.results)
    (row,) = rows(both, across="algo")
    assert (row["algo"], row["verdict"]) == ("ring", "faster")
    assert "algo native -> ring" in words(both, None, across="algo")


def test_of_several_measurements_on_one_side_the_latest_counts():
    sides = [launched(9 * STEADY), launched(STEADY)], launched(STEADY)
    assert rows(*sides)[0]["verdict"] == "same" and "the latest counts" in words(*sides)


def test_more_launches_never_lose_sight_of_a_large_regression():
    noisy = np.array([0.85, 0.9, 1, 1.1, 1.15])
    for count in (1, 4, 5):
        base, new = (launched(*[factor * noisy[:count]] * 40) for factor in (1, 2.5))
        assert {row["verdict"] for row in rows(base, new)} == {"slower"}


def test_a_run_in_the_base_folder_is_not_compared_with_itself():
    old, new = launched(STEADY), launched(10 * STEADY)
    assert rows([old, new], new)[0]["verdict"] == "slower"
    assert "compared with themselves" in words(new, new)


def test_a_launch_that_failed_breaks_the_new_side_and_leaves_the_base_its_times():
    whole = launched(STEADY)
    between_launches = replace(launched(STEADY), results=whole.results[:4], outcome="failed")
    failure = replace(whole.results[4], status="failed")
    within_one = replace(between_launches, results=(*whole.results[:4], failure))
    for failed in (between_launches, within_one):
        assert rows(whole, failed)[0]["regression"] and "BROKE" in words(whole, failed)
        assert rows(failed, launched(10 * STEADY))[0]["verdict"] == "slower"


def test_cases_that_across_leaves_out_are_listed():
    def both():
        native = launched(STEADY)
        return replace(native, results=native.results + launched(STEADY, algo="ring").results)

    text = words(both(), both(), across="algo")
    assert "Only in BASE, 1 case" in text and "Only in NEW, 1 case" in text


def test_no_launches_are_advised_for_a_log():
    base, new = (imported(nccl_log(sizes=[2**30], gb_s=gb_s)) for gb_s in (10, 9))
    found = {(row["verdict"], row["launches_needed"]) for row in rows(base, new)}
    assert found == {("unclear", None)}
    assert "A log is a single launch" in words(base, new) and "--launches" not in words(base, new)
