import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from commbench.analysis.statistics import median, trimmed_mean
from commbench.analysis.stopping import MAX_ROUNDS, more_rounds


def test_five_samples_have_no_interval_and_six_have_their_range():
    assert median(np.arange(5.0)).lo is None
    six = median(np.arange(6.0))
    assert (six.value, six.lo, six.hi) == (2.5, 0, 5)


@given(st.integers(6, 3000))
def test_the_interval_is_scipys(count):
    samples = np.random.default_rng(count).lognormal(size=count)
    theirs = stats.quantile_test(samples).confidence_interval(0.95)
    ours = median(samples)
    assert (ours.lo, ours.hi) == (theirs.low, theirs.high)


@pytest.mark.parametrize("count", [5, 6, 10, 50])
def test_trimmed_interval_holds_the_true_difference_95_times_in_100(count):
    rng = np.random.default_rng(0)
    noise = rng.lognormal(size=(2000, count)) - rng.lognormal(size=(2000, count))
    found = [trimmed_mean(3 + row) for row in noise]
    assert found[0].value == pytest.approx(stats.trim_mean(3 + noise[0], 0.2))
    assert 0.93 <= np.mean([one.lo <= 3 <= one.hi for one in found]) <= 0.98


def test_sampling_stops_at_precision_budget_or_limit():
    steady = [{"time_s": np.ones((2, 20))}]
    noisy = [{"time_s": np.random.default_rng(0).lognormal(size=(2, 20))}]
    assert more_rounds(steady, elapsed_s=1, budget_s=10) == 0
    assert more_rounds(steady + noisy, elapsed_s=1, budget_s=10) == 10
    assert more_rounds(noisy, elapsed_s=10, budget_s=11) == 2
    assert more_rounds(noisy, elapsed_s=12, budget_s=11) == 0
    long = [{"time_s": np.tile([1.0, 2.0], (2, MAX_ROUNDS // 2))}]
    assert more_rounds(long, elapsed_s=1, budget_s=10) == 0
