from types import SimpleNamespace

import numpy as np

from commbench.worker.host_clocks import EXCHANGES, HostClocks, _Reading


def test_a_clock_that_is_off_and_drifts_makes_no_rank_late(monkeypatch):
    def theirs(ours_s):
        return 1000 + 1.01 * ours_s

    # Of each comparison's exchanges, only the quickest is right.
    slow = [_Reading(0.5, 0.0, 0.0)] * (EXCHANGES - 1)
    readings = iter(one for at in (0, 10) for one in (*slow, _Reading(1e-4, theirs(at), at)))
    monkeypatch.setattr(HostClocks, "_read", lambda self, speaker: next(readings))
    clocks = HostClocks(
        SimpleNamespace(rank=0, hosts=["a", "b", "b"], control=None, is_fully_connected=True)
    )
    clocks.compare()
    clocks.compare()
    ours = np.array([1.0, 5.0, 9.0])
    late = clocks.lateness_s([ours, theirs(ours), theirs(ours + 0.25)])
    np.testing.assert_allclose(late, [[0] * 3, [0] * 3, [0.25] * 3], atol=1e-9)
    assert clocks.error_s == 1e-4
