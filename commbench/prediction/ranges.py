"""The range of a predicted step time: what the framework and the lack of evidence leave open."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from commbench.prediction.cluster import Cluster
from commbench.prediction.frameworks import FRAMEWORKS
from commbench.prediction.iteration import Iteration, predict_iteration
from commbench.prediction.network import Network
from commbench.prediction.shapes import SWIGLU
from commbench.prediction.training import Training

# For runs in which the host was the limit, or ZeRO of 2021 was used.
WIDE_ERROR = 0.3
# What the frameworks' constants do not explain. Published runs are tuned, so others are slower.
FASTER, SLOWER = 0.1, 0.45
# How much longer a part can take where no run has validated it.
UNVALIDATED_TRANSFERS, PER_DOUBLING = 1.5, 0.05


@dataclass(frozen=True)
class Range:
    least_s: float
    most_s: float


def variants(one: Iteration) -> Iterator[Training]:
    """The same job in each framework that could run it."""
    training, layout = one.training, one.layout
    for framework in FRAMEWORKS.values():
        is_alike = framework.has_flash == training.framework.has_flash
        can_split = framework.splits_model or layout.dp == layout.gpus
        has_model = framework.has_swiglu or training.shape.mlp != SWIGLU
        if is_alike and can_split and has_model and training.zero in framework.zero_stages:
            yield replace(training, framework=framework)


def beyond_evidence_s(one: Iteration, cluster: Cluster, most_gpus: int) -> float:
    doublings = math.log2(max(one.layout.gpus / most_gpus, 1))
    across_s = one.tensor_s * one.layout.has_tp_across(cluster)
    return PER_DOUBLING * doublings * one.predicted_s + UNVALIDATED_TRANSFERS * across_s


def range_in_framework(one: Iteration, cluster: Cluster) -> Range:
    """Nine in ten of the published runs that are most like it were predicted within this."""
    framework = one.training.framework
    is_old_zero = not framework.overlaps_gradients and one.training.zero >= 2
    error = WIDE_ERROR if one.is_host_bound or is_old_zero else framework.error
    more_s = beyond_evidence_s(one, cluster, framework.most_gpus)
    return Range(one.predicted_s / (1 + error), one.predicted_s / (1 - error) + more_s)


def range_over_frameworks(
    one: Iteration, cluster: Cluster, network: Network, may_lack_overlap: bool
) -> Range:
    """`may_lack_overlap` says that the user did not ask for --tp-overlap."""
    own, others = range_in_framework(one, cluster), []
    for training in variants(one):
        overlaps = training.tp_overlap and (training.framework.overlaps_tp or not may_lack_overlap)
        others.append(
            predict_iteration(replace(training, tp_overlap=overlaps), one.layout, cluster, network)
        )
    if len(others) < 2:
        return own
    fastest_s = min(other.predicted_s for other in others)
    slowest = max(others, key=lambda other: other.predicted_s)
    more_s = beyond_evidence_s(slowest, cluster, one.training.framework.most_gpus)
    # The two causes are independent.
    spread = math.hypot(math.log(slowest.predicted_s / fastest_s), math.log1p(SLOWER))
    most_s = fastest_s * math.exp(spread) + more_s
    return Range(min(own.least_s, fastest_s / (1 + FASTER)), max(own.most_s, most_s))
