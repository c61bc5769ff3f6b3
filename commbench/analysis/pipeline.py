"""The bubble of a pipeline, from the time that each rank worked and waited."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from commbench.spec.results import Floats


def bubble_by_round(samples: Mapping[str, Floats]) -> Floats:
    """Idle over busy time, of all ranks together, until the last backward pass ends."""
    busy_s = samples["forward_s"] + samples["backward_s"]
    length_s = (busy_s + samples["idle_s"]).max(axis=0)
    return np.asarray(length_s / busy_s.mean(axis=0) - 1)
