"""The targets of `predict`'s ranges, of --measured, and of its memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean, median

import numpy as np
from current_runs import current_runs
from later_runs import (
    BRIDGE,
    FMS,
    SIMUMAX,
    Constants,
    LaterRun,
    constants_without_own_model,
    later_runs,
)
from observing import Figure
from published import published_runs

from commbench.core.grouping import group_by
from commbench.prediction.anchor import Anchor
from commbench.prediction.cluster import Cluster, load_cluster
from commbench.prediction.iteration import Iteration, predict_iteration
from commbench.prediction.memory import TOO_LARGE
from commbench.prediction.network import DescribedNetwork
from commbench.prediction.ranges import range_over_frameworks

# A table, a run's prediction, its cluster, and its published time.
Case = tuple[str, Iteration, Cluster, float]


def predict_later(folder: Path) -> Iterator[Figure]:
    if not (given := os.environ.get("PUBLISHED")):
        print("Published runs: not compared, since PUBLISHED names no folder.")
        return
    runs = list(later_runs(Path(given)))
    constants = constants_without_own_model(runs)
    cases = [(r.table, r.predicted(constants[r]), r.cluster(constants[r]), r.time_s) for r in runs]
    cases += ((r.source, r.shipped, r.cluster, r.time_s) for r in current_runs(Path(given)))
    unfit = fmean(one.memory_verdict == TOO_LARGE for _, one, _, _ in cases)
    yield Figure(f"of {len(cases)} runs, said not to fit", 100 * unfit, "%", most=5)
    a100 = load_cluster("a100")
    for old in published_runs(Path(given)):
        one = predict_iteration(old.training, old.layout, a100, DescribedNetwork(a100))
        cases.append((old.source, one, a100, old.time_s))
    for table, own in group_by(cases, lambda case: case[0]).items():
        yield from _ranges(table, own)
    errors = [
        100 * abs(run.predicted({}).memory_bytes / size - 1)
        for run in runs
        if (size := run.memory_bytes)
    ]
    yield Figure(
        f"{SIMUMAX}: worst memory error",
        max(errors),
        "%",
        most=10,
        remark=f"mean {fmean(errors):.1f}%",
    )
    for table in (BRIDGE, SIMUMAX, FMS):
        own_runs = [
            run for run in runs if run.table == table and (run.is_blackwell or table == FMS)
        ]
        yield from _anchored(table, own_runs, constants)


def _ranges(table: str, cases: Sequence[Case]) -> Iterator[Figure]:
    held, widths, errors = [], [], []
    for _, one, cluster, time_s in cases:
        found = range_over_frameworks(one, cluster, DescribedNetwork(cluster), True)
        held.append(found.least_s <= time_s <= found.most_s)
        widths.append(found.most_s / found.least_s)
        errors.append(abs(one.predicted_s / time_s - 1))
    remark = f"{len(cases)} runs, mean error {fmean(errors):.1%}"
    yield Figure(f"{table}: runs in the range", 100 * fmean(held), "%", least=80, remark=remark)
    yield Figure("  median ratio of its ends", median(widths), "", most=1.9)


def _anchored(
    table: str, runs: Sequence[LaterRun], constants: Mapping[LaterRun, Constants]
) -> Iterator[Figure]:
    """Each run in turn corrects the others, with constants that were fitted without their model."""
    errors: dict[bool, list[float]] = {True: [], False: []}
    held = []
    for measured, run in permutations(runs, 2):
        own = constants[run]
        anchor = Anchor(measured.predicted(own), measured.cluster(own), measured.time_s, None)
        one, cluster = run.predicted(own), run.cluster(own)
        training = replace(one.training, framework=anchor.framework)
        one = anchor.corrected(
            predict_iteration(training, one.layout, cluster, DescribedNetwork(cluster))
        )
        errors[cluster.name == anchor.cluster.name].append(
            100 * abs(one.predicted_s / run.time_s - 1)
        )
        found = anchor.range_of(one, cluster)
        held.append(found.least_s <= run.time_s <= found.most_s)
    same, every = errors[True], errors[True] + errors[False]
    remark = f"{fmean(same):.1f}% on the same GPUs, 90% within {np.quantile(same, 0.9):.0f}%"
    yield Figure(f"{table}: mean error with --measured", fmean(every), "%", most=8, remark=remark)
    yield Figure("  runs in its range", 100 * fmean(held), "%", least=80)
