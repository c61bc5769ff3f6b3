"""What `compare` must not let pass, and what it must not call a regression."""

import random
from dataclasses import replace
from itertools import combinations

import pytest
from made_up_logs import SIZES, nccl_log

from commbench import api
from commbench.store.parquet import write_run
from driving import commbench
from made_up import MIB, imported, result, run


def timed(time_s, host="ci-a", **settings):
    made = run(result([time_s] * 8, **settings))
    return replace(made, ranks=tuple(replace(rank, host=host) for rank in made.ranks))


def gate(base, new, strict=False):
    return api.match_and_compare(base, new, None, "5%", strict)


def test_different_tests_from_different_hosts_are_still_compared():
    base = [timed(1), timed(1, "ci-b", benchmark="broadcast")]
    judged = gate(base, [timed(1), timed(11.7, benchmark="broadcast")])
    assert [one.verdict for one in judged.comparisons] == ["unclear", "slower"]


@pytest.mark.parametrize("outcome", ["failed", "interrupted", "unfinished"])
def test_a_new_side_that_ended_before_bases_cases_fails(outcome):
    base = [timed(1), timed(1, size=2 * MIB)]
    assert not gate(base, replace(timed(1), outcome=outcome)).passes
    assert gate(base, [replace(timed(1), outcome=outcome), timed(1, size=2 * MIB)]).passes


@pytest.mark.parametrize("status", ["wrong", "failed"])
def test_a_bad_case_that_base_lacks_fails(status):
    bad = timed(1, size=8, status=status)
    assert not gate(timed(1), [timed(1), bad]).passes and not gate(timed(1), bad).passes
    assert gate([timed(1), timed(1, size=8, status=status)], [timed(1), bad]).passes


def test_a_damaged_file_and_strict_through_the_command_line(tmp_path):
    for name, runs in (("base", [timed(1), timed(1, size=8)]), ("new", [timed(1)])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").touch()
        for made in runs:
            write_run(made, tmp_path / name / f"{made.run_id}.parquet")
    commbench("compare", "base", "new", cwd=tmp_path)
    shown = commbench("compare", "base", "new", "--strict", cwd=tmp_path, code=1).stdout
    assert "no time for 1 case" in shown and "unclear for 1 case" in shown
    (tmp_path / "new" / "cut.parquet").write_bytes(b"PAR1")
    assert (
        "cut.parquet: damaged" in commbench("compare", "base", "new", cwd=tmp_path, code=2).stderr
    )


def pair_logs(gb_s, seed, hosts=10):
    draw, pairs = random.Random(seed), combinations([f"n{n}" for n in range(hosts)], 2)
    return imported(
        *(nccl_log("sendrecv", p, gb_s * draw.gauss(1, 0.005), SIZES[-6:]) for p in pairs)
    )


@pytest.mark.parametrize(("gb_s", "verdict"), [(5, "slower"), (8.3, "slower"), (20, "faster")])
def test_a_clusters_logs_show_a_change_in_every_case(gb_s, verdict):
    judged = gate(pair_logs(10, 0), pair_logs(gb_s, 1))
    assert [one.verdict for one in judged.comparisons] == [verdict] * 540
    assert judged.verdict == verdict and judged.ratio.value == pytest.approx(10 / gb_s, 0.01)


def test_logs_with_equal_times_are_the_same():
    text = nccl_log(sizes=SIZES[-6:])
    judged = gate(*imported(text, text.replace("Pid 7", "Pid 8")), strict=True)
    assert {one.verdict for one in judged.comparisons} == {judged.verdict} == {"same"}
    assert judged.passes and gate(pair_logs(10, 0), pair_logs(10, 1)).verdict == "same"


@pytest.mark.parametrize(("factor", "passes"), [(1.4, True), (10, False)])
def test_one_size_of_a_log_needs_a_large_change(factor, passes):
    base, odd = nccl_log().splitlines(), nccl_log(gb_s=10 / factor).splitlines()
    new = [*base[:-6], odd[-6], *base[-5:]]
    assert gate(*imported("\n".join(base), "\n".join(new))).passes == passes


@pytest.mark.parametrize(("gb_s", "verdict"), [(8.9, "unclear"), (8.3, "slower")])
def test_one_launch_that_is_a_little_slower_is_no_regression(gb_s, verdict):
    judged = gate(*imported(*(nccl_log(gb_s=rate, sizes=SIZES[-4:]) for rate in (10, gb_s))))
    assert {one.verdict for one in judged.comparisons} == {judged.verdict} == {verdict}


@pytest.mark.parametrize(
    ("before", "after"), [("skipped", "wrong"), ("skipped", "failed"), ("failed", "wrong")]
)
def test_a_bad_case_that_base_has_no_time_for_fails(before, after):
    base, new = ([timed(1), timed(1, size=8, status=status)] for status in (before, after))
    assert not gate(base, new).passes


def logs_of(rates_gb_s):
    """A key's letters are the hosts of the ranks."""
    return imported(*(nccl_log("sendrecv", *item, SIZES[-4:]) for item in rates_gb_s.items()))


def all_pairs(hosts, slow=""):
    return {
        one + other: 10 if {one, other} & {*slow} else 20 for one, other in combinations(hosts, 2)
    }


@pytest.mark.parametrize(
    ("base", "new", "slower"),
    [
        (all_pairs("abcd"), all_pairs("abcd", "a"), {"ab", "ac", "ad"}),
        (all_pairs("abcd"), all_pairs("efgh", "e"), {"ef", "eg", "eh"}),
        (all_pairs("abcd", "a"), all_pairs("efgh", "g"), set()),
        ({"ab": 20, "ac": 20}, {"ab": 2, "ad": 20}, {"ab"}),
        ({"ab": 20, "ac": 20}, {"ad": 2, "ab": 20}, {"ad"}),
        ({"ab": 20}, {"ab": 20, "ac": 2}, set()),
        ({"aa": 20}, {"aa": 2, "bb": 20}, {"a"}),
        ({"aa": 20}, {"bb": 2, "aa": 20}, {"b"}),
    ],
)
def test_no_slow_host_hides_behind_the_others(base, new, slower):
    judged = gate(logs_of(base), logs_of(new))
    found = {"".join(one.new.run.hosts) for one in judged.comparisons if one.is_regression}
    assert (found, judged.passes, judged.matching.outdated) == (slower, not slower, 0)


def test_a_measured_run_on_other_hosts_is_a_repeat():
    judged = gate(timed(1), [timed(9), timed(1, "ci-b")])
    assert judged.passes and judged.matching.outdated == 1
