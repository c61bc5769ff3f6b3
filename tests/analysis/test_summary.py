import numpy as np
import pytest

from commbench.analysis.choice import choose_best
from commbench.analysis.overlap import timeline_overlap
from commbench.core.results import Span
from commbench.render.benchmark_row import verdicts
from commbench.reports.rows import summary_rows
from made_up import MIB, result, run, step


def verdict(choice):
    (one,) = verdicts(run(*choice.candidates))
    return f"{one.sentence} {one.code or ''}".strip()


def row_of(made):
    (row,) = summary_rows([run(made)])
    return row


def test_time_is_the_median_of_each_rounds_slowest_rank():
    row = row_of(result([[1, 9, 1], [7, 1, 2]]))
    assert (row["time_s"], row["samples"], row["time_lo_s"]) == (7, 3, None)


@pytest.mark.parametrize(
    ("benchmark", "factor"),
    [("allreduce", 1.5), ("broadcast", 1), ("allgather", 0.75), ("reduce-scatter", 0.75)],
)
def test_bandwidths_on_four_ranks(benchmark, factor):
    row = row_of(result([[0.5]] * 4, size=10**9, benchmark=benchmark))
    assert (row["algbw_gb_s"], row["busbw_gb_s"]) == (2, 2 * factor)


def test_one_rank_has_no_bus_bandwidth_and_no_overlap():
    assert row_of(step([[1.5]], 0, compute=[[1.0]], comm=[[0.1]]))["overlap"] is None
    assert row_of(result([[0.5]]))["busbw_gb_s"] is None


def test_overlap_is_paired_by_round():
    # The medians of the two series would give 2.9 - 2 = 0.9 exposed.
    row = row_of(step([1.2, 2.9, 3.3], "default", compute=[1, 2, 3]))
    assert (row["exposed_s"], row["overlap"]) == pytest.approx((0.3, 0.7))
    assert row["samples_per_s"] == pytest.approx(4 / 2.9)
    assert row["overlap_uncertain"] is True
    assert row["busbw_gb_s"] is None


def test_overlap_is_not_clamped():
    row = row_of(step([2.5] * 6, 0))
    assert (row["overlap"], row["overlap_lo"], row["overlap_uncertain"]) == (-0.5, -0.5, False)


def test_a_wrong_case_shows_no_figures():
    row = row_of(result([1.0] * 6, status="wrong"))
    assert (row["status"], row["time_s"], row["busbw_gb_s"]) == ("wrong", None, None)


def test_timeline_overlap_counts_queued_transfers_once():
    spans = [Span(0, "transfer", *times) for times in ((1, 3), (2, 4), (6, 11))]
    assert timeline_overlap([[Span(0, "backward", 0, 11), *spans]]) == 3 / 8
    assert timeline_overlap([spans[-1:]]) == 0
    assert timeline_overlap([]) is None


def noisy(seed, level, rounds=8):
    return level + np.random.default_rng(seed).normal(0, 0.01, rounds)


def test_a_real_gain_is_found_through_drift():
    drift = np.linspace(0, 1, 8)
    sweep = [
        step(noisy(seed, level) + drift, cap)
        for seed, (cap, level) in enumerate([(MIB, 1.3), (4 * MIB, 1.301), ("default", 1.5)])
    ]
    choice = choose_best(sweep)
    assert {choice.best, *choice.ties} == set(sweep[:2])
    assert choice.gain.lo < 0.1 < choice.gain.hi
    assert f"{choice.best.case.chunk_bytes // MIB} MiB is best" in verdict(choice)


def test_the_best_has_the_lowest_time_and_not_the_highest_overlap():
    flattered = step([3.0] * 6, 0, compute=[2.9] * 6)
    quick = step([2.0] * 6, MIB)
    assert choose_best([flattered, quick]).best is quick


def test_equal_caps_seldom_beat_the_default():
    rng = np.random.default_rng(1)
    caps = ["default", 0, MIB, 4 * MIB, 64 * MIB, 256 * MIB]
    sweeps = ([step(rng.lognormal(0, 0.2, 7), cap) for cap in caps] for _ in range(400))
    assert np.mean([choose_best(sweep).beats_baseline for sweep in sweeps]) <= 0.05


def test_the_defaults_own_layout_cannot_beat_it():
    sweep = [step(noisy(0, 1), MIB, buckets=(9,)), step(noisy(1, 2), "default", buckets=(9,))]
    assert "Nothing is measurably faster than the default" in verdict(choose_best(sweep))


def test_caps_that_did_not_take_turns_are_ranked_by_exposed_time():
    in_a_slow_minute = step(noisy(0, 2.2), MIB, compute=[2.0] * 8, group=0)
    in_a_fast_minute = step(noisy(1, 1.6), "default", group=1)
    choice = choose_best([in_a_slow_minute, in_a_fast_minute])
    assert choice.best is in_a_slow_minute
    # Slower compute hides more of a transfer, so exposed time is no proof of a gain.
    assert choice.gain is None and "not timed in the same rounds" in verdict(choice)


def test_a_much_slower_size_is_no_tie_however_it_scatters():
    scattered = step([6.73, 5.83, 2.0, 2.36, 6.51, 4.41], "default")
    choice = choose_best([scattered, step([0.96, 1.07, 0.95, 0.89, 0.83, 0.96], MIB)])
    assert choice.ties == () and choice.beats_baseline


def rankings(*sweep):
    return [row["ranking"] for row in summary_rows([run(*sweep)])]


def test_no_row_is_called_best_while_nothing_beats_the_default():
    rng = np.random.default_rng(2)
    levels = {"default": 1.06, 0: 1.1, MIB: 1.0, 4 * MIB: 1.05, 64 * MIB: 1.1}
    claims = []
    for _ in range(100):
        sweep = [step(rng.normal(at, 0.04, 7), cap) for cap, at in levels.items()]
        claims.append("Nothing is measurably faster than" not in verdict(choose_best(sweep)))
        assert ("best" in rankings(*sweep)) == claims[-1]
    assert set(claims) == {True, False}


def test_a_tie_is_shown_to_be_close_and_too_much_noise_is_unclear():
    best, close = step(noisy(0, 1), "default"), step(noisy(1, 1.01), MIB)
    assert rankings(best, close) == ["fastest", "tie"]
    scattered = step([0.7, 1.5, 0.8, 1.4, 1.0, 1.3, 0.9, 1.2], MIB)
    assert rankings(best, scattered) == ["fastest", "unclear"]
    assert "compare bucket size 1 MiB with the default" in verdict(choose_best([best, scattered]))


def test_the_verdict_gives_the_cost_first_and_then_the_ranking():
    times = {MIB: 1.6, "default": 1.6, 256 * MIB: 2.0}
    sweep = [step([time] * 6, cap, comm=[0.8] * 6) for cap, time in times.items()]
    assert verdict(choose_best(sweep)) == (
        "On the native link, the step takes 1.60 s, and communication adds 600 ms to it (38%). "
        "Compute hides 25% of the transfer time. Nothing is measurably faster than the default. "
        "Bucket size 1 MiB and the default are equally good (within 5%). A single bucket is 25% "
        "slower than bucket size 1 MiB."
    )
    assert summary_rows([run(*sweep)])[1]["exposed_share"] == pytest.approx(0.375)


def test_negligible_communication_is_called_that():
    made = step(noisy(0, 1.002), "default", comm=[0.001] * 8)
    assert "communication is negligible" in verdict(choose_best([made]))
    assert row_of(made)["comm_negligible"] is True


def test_the_cap_to_paste_is_never_zero():
    sentence = verdict(choose_best([step(noisy(0, 1), 0), step(noisy(1, 2), "default")]))
    assert "One bucket per tensor is best" in sentence
    assert sentence.endswith("DistributedDataParallel(model, bucket_cap_mb=0.000001)")


def test_too_few_rounds_claim_no_gain():
    sweep = [step([1, 1], MIB), step([2, 2], "default")]
    assert "Nothing is measurably faster than" in verdict(choose_best(sweep))
    assert rankings(*sweep) == ["unclear", "unclear"]


def test_a_wrong_case_is_never_the_best():
    right = step([2.0] * 6, "default")
    assert choose_best([step([1.0] * 6, 0, status="wrong"), right]).best is right
