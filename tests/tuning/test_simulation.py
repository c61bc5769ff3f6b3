from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commbench.benchmarks.tune.costs import BackwardTimes, Loaded, fit_costs
from commbench.benchmarks.tune.spec import TUNE_PICKS
from commbench.tuning.buckets import BucketRule, Gradient
from commbench.tuning.search import CapSearch
from commbench.tuning.simulation import QueuedCosts, StepCosts, predict_step_s

MIB = 2**20
APART, JOINED = ((0,), (1,)), ((0, 1),)


def line(latency_s, mib_s):
    sizes = (0, MIB, 1024 * MIB)
    return QueuedCosts(sizes, tuple(latency_s + mib_s * size / MIB for size in sizes))


def costs(sizes_mib=(1, 1), ready_s=(2, 4), **changed):
    gradients = tuple(Gradient((int(size * MIB) // 4,), "float32", 4) for size in sizes_mib)
    plain = StepCosts(gradients, 1.0, tuple(ready_s), 0.0, 0.5, line(0, 1), line(0, 1), 0.0)
    return replace(plain, **changed)


def search(made):
    return CapSearch(made, BucketRule())


@pytest.mark.parametrize(
    ("changed", "apart_s", "joined_s"),
    [
        # The first transfer hides; the second, or both, follow the last gradient.
        ({}, 5.5, 6.5),
        # Transfers queue: 2 to 5, then 5 to 8.
        ({"alone": line(0, 3), "beside_compute": line(0, 3)}, 8.5, 10.5),
        ({"alone": line(4, 1), "beside_compute": line(4, 1)}, 12.5, 10.5),
        # Half of the first transfer is left at 4, and then runs at its speed alone.
        ({"beside_compute": line(0, 4)}, 6.0, 6.5),
        ({"compute_loss": 0.25}, 5.75, 6.5),
        # The first bucket is unpacked while the second travels.
        ({"unpack_s": 1.0}, 6.0, 7.5),
        ({"blocking": True}, 6.5, 6.5),
        ({"compress": "fp16"}, 5.0, 5.5),
        # Only compression needs a hook.
        ({"compress": "fp16", "hook_s": 0.25}, 5.5, 5.75),
        ({"hook_s": 0.25}, 5.5, 6.5),
    ],
)
def test_steps_worked_out_by_hand(changed, apart_s, joined_s):
    assert predict_step_s(costs(**changed), APART) == pytest.approx(apart_s)
    assert predict_step_s(costs(**changed), JOINED) == pytest.approx(joined_s)


def test_drift_moves_the_compute_and_not_the_link():
    assert predict_step_s(costs().with_forward_s(2.0), JOINED) == pytest.approx(8 + 2 + 1)


def test_a_curve_goes_on_at_its_last_rate():
    assert QueuedCosts((10, 20), (3.0, 4.0)).at([1, 15, 60]) == [3.0, 3.5, 12.0]


def passes(last_s):
    """Two ranks that agree: a forward pass of 1 s, and gradients from 1.5 s on."""
    ready_s = np.tile([1.5, 2.0, last_s], (2, 3, 1))
    return BackwardTimes(
        np.ones((2, 3)),
        np.full((2, 3, 3), 0.1),
        ready_s,
        ready_s[..., -1] + 0.2,
        ready_s[..., -1] + 0.5,
    )


@pytest.mark.parametrize(
    ("count", "last_s", "queue_end_s"),
    [
        # 1 s of transfers takes 2 s beside compute, and costs it 0.5 s.
        (10, 5.0, 3.5),
        # Of 4 s of transfers, 2 s are served in the 4 s that compute lasts, and 2 s after it.
        (40, 5.5, 7.5),
    ],
)
def test_the_fit_finds_known_slowdowns(count, last_s, queue_end_s):
    load = Loaded(MIB, count, passes(last_s), np.full((2, 3), queue_end_s))
    alone = QueuedCosts((MIB, 8 * MIB), (0.1, 0.7))
    found = fit_costs(costs((1, 1, 1)).gradients, passes(4.5), alone, [load])
    assert (found.forward_s, found.ready_s) == (1.0, (1.5, 2.0, 4.5))
    assert (found.unpack_s, found.optimizer_s) == pytest.approx((0.2, 0.3))
    assert found.compute_loss == pytest.approx(0.5)
    assert found.beside_compute.at([MIB, 8 * MIB]) == pytest.approx([0.2, 1.4])


def test_the_cost_of_calling_the_hook_for_each_tensor_is_taken_out():
    load = Loaded(MIB, 10, passes(5.0), np.full((2, 3), 3.5))
    found = fit_costs(costs((1, 0.001, 1)).gradients, passes(4.5), line(0, 0.1), [load])
    assert (found.hook_s, *found.ready_s) == pytest.approx((0.1, 1.4, 1.8, 4.2))


@st.composite
def any_costs(draw):
    sizes = draw(st.lists(st.sampled_from([0.002, 0.3, 1, 4, 30]), min_size=1, max_size=14))
    gaps = [draw(st.floats(0.001, 0.1)) for _ in sizes]
    curve = line(draw(st.floats(1e-5, 0.03)), draw(st.floats(1e-4, 0.01)))
    loss = draw(st.floats(0, 0.9))
    return costs(sizes, np.cumsum(gaps), alone=curve, beside_compute=curve, compute_loss=loss)


@settings(max_examples=25)
@given(any_costs(), st.integers(0, 64))
def test_the_search_beats_any_whole_cap_and_picks_distinct_buckets(made, cap_mb):
    found = search(made)
    picks = found.picks(["default"], uneven=True)
    layouts = [found.layout(cap) for cap in ("default", *picks)]
    assert len(set(layouts)) == len(layouts) <= 1 + TUNE_PICKS
    assert min(map(found.predicted_s, ["default", *picks])) <= found.predicted_s(cap_mb * MIB)
    assert not any(isinstance(cap, tuple) for cap in found.picks(["default"], uneven=False))
    # A step lasts at least as long as its compute, and at most as long as nothing overlapped.
    sent_s = sum(made.alone.at(found.bucket_bytes(cap_mb * MIB)))
    assert -1e-9 <= found.predicted_s(cap_mb * MIB) - made.ready_s[-1] - 0.5 <= sent_s + 1e-9


def test_uneven_caps_win_where_the_link_should_start_early_and_send_few():
    curve = line(0.05, 0.02)
    found = search(costs([1] * 64, np.linspace(0.01, 0.64, 64), alone=curve, beside_compute=curve))
    even, uneven = found.picks(["default"], uneven=True)[:2]
    assert isinstance(even, int) and uneven[0] < uneven[-1]
    assert found.predicted_s(uneven) < 0.97 * found.predicted_s(even)
