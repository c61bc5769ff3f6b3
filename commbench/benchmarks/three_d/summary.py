"""The bubble of a pipeline, from the time that each rank worked and waited."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from commbench.core.results import Floats


def bubble_by_round(samples: Mapping[str, Floats]) -> Floats:
    """Idle over busy time, of all ranks together, until the last backward pass ends."""
    return np.asarray(idle_by_round(samples) / _busy_s(samples).mean(axis=0))


def idle_by_round(samples: Mapping[str, Floats]) -> Floats:
    """A rank's mean idle time. One that ends early waits for the last."""
    busy_s = _busy_s(samples)
    return np.asarray((busy_s + samples["idle_s"]).max(axis=0) - busy_s.mean(axis=0))


def _busy_s(samples: Mapping[str, Floats]) -> Floats:
    return samples["forward_s"] + samples["backward_s"]
