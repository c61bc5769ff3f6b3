import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from commbench.analysis.ratios import Ratios
from commbench.analysis.statistics import median, median_among, median_over_time, trimmed_mean
from commbench.analysis.stopping import Precision, precision
from made_up import MIB, result, step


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


@given(st.integers(1, 60))
def test_the_trimmed_mean_is_scipys(count):
    values = np.random.default_rng(count).lognormal(size=count)
    assert trimmed_mean(values) == pytest.approx(stats.trim_mean(values, 0.2))


def noise(random, *shape):
    """Mostly small, with an occasional disturbed round."""
    return random.normal(0, 0.02, shape) * np.where(random.random(shape) < 0.1, 5, 1)


@pytest.mark.parametrize(("cases", "rounds"), [(2, 6), (6, 3), (6, 6), (6, 40)])
def test_a_slowdowns_interval_holds_the_true_one_through_drift(cases, rounds):
    random, holds = np.random.default_rng(0), []
    for _ in range(400):
        times = np.exp(noise(random, cases, rounds)) * np.linspace(1, 2, rounds)
        times[0] *= 1.2
        sweep = [result(one, chunk=n + 1) for n, one in enumerate(times)]
        found = Ratios(sweep).slowdown(*sweep[:2])
        holds.append(found.lo <= 0.2 <= found.hi)
    assert 0.92 <= np.mean(holds) < 1


def test_shared_noise_narrows_a_medians_interval_and_keeps_its_coverage():
    sweeps = noise(np.random.default_rng(0), 600, 6, 6)
    found = [median_among(own, others) for own, *others in sweeps]
    assert 0.92 <= np.mean([one.lo <= 0 <= one.hi for one in found]) < 1
    own_width = np.mean([median(own).width for own, *_ in sweeps])
    assert np.mean([one.width for one in found]) < 0.75 * own_width


def test_an_interval_spans_a_slow_period():
    samples = np.repeat([1.0, 1.0, 1.5, 1.0, 1.0, 1.0], 100)
    assert (median(samples).hi, median_over_time(samples).hi) == (1, 1.5)


@pytest.mark.parametrize(
    ("spread", "level"),
    [(0.01, Precision.PRECISE), (0.08, Precision.SUFFICIENT), (0.3, Precision.ROUGH)],
)
def test_precision_goes_by_the_widest_interval(spread, level):
    assert precision([step([1.5 - spread, 1.5 + spread] * 3, MIB)]) == level
