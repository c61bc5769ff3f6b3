"""Checks the step simulation on the three jobs of Lin et al., "Understanding Stragglers in Large
Model Training Using What-if Analysis" (OSDI 2025). Their files list operations, and are no traces.
"""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from observing import Figure

from commbench.core.grouping import group_by
from commbench.core.results import RankInfo
from commbench.core.world import WorldShape
from commbench.jobs.intervals import union
from commbench.jobs.record import (
    COMPUTE,
    SENDRECV,
    WORK_KINDS,
    Call,
    Job,
    RankRecord,
    Step,
    TracedGroup,
)
from commbench.jobs.simulation.model import Edit, StepModel
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.simulation.savings import stages

# The mean step, and the paper's replay with every operation of a type equally long.
PUBLISHED_S = {"AR": (46.65, 23.48), "SE": (9.11, 5.90), "ST": (2.21, 1.84)}
_COLLECTIVES = {
    "params-all-gather": "allgather",
    "grads-reduce-scatter": "reduce-scatter",
    "embedding-grads-all-reduce": "allreduce",
    "optimizer-clip-main-grad": "allreduce",
}


def _call(row: Any, step: int, ranks: pd.DataFrame) -> Call:
    """`ranks` has a row for each replica, and a column for each stage. The kernel is its type."""
    times = row.start_ts, row.start_ts + row.duration, row.start_ts, step, row.start_ts
    own = ranks.loc[row.dp_rank].tolist()
    if row.optype in _COLLECTIVES:
        members = {"embedding": [own[0], own[-1]], "optimizer": own}.get(
            row.optype.partition("-")[0], ranks[row.stage].tolist()
        )
        group = _group(row.optype, tuple(members))
        return Call(*times, _COLLECTIVES[row.optype], group=group, kernel=row.optype)
    direction, verb = row.optype.split("-")
    peer = own[row.stage + (1 if (direction == "forward") == (verb == "send") else -1)]
    peers: Any = {"sends_to" if verb == "send" else "receives_from": (peer,)}
    group = _group(direction, tuple(own))
    return Call(*times, SENDRECV, group=group, kernel=row.optype, role="pp", **peers)


@cache
def _group(name: str, members: tuple[int, ...]) -> TracedGroup:
    return TracedGroup(name, len(members), members)


def _job(table: pd.DataFrame) -> Job:
    """The files have a sample of steps. This puts them one after the other, a second apart."""
    table = table.assign(end_ts=table.start_ts + table.duration)
    extents = table.groupby("step").agg(first=("start_ts", "min"), last=("end_ts", "max"))
    ends_s = (extents["last"] - extents["first"] + 1).cumsum()
    shifts_s = ends_s - 1 - extents["last"]
    table = table.assign(
        **{name: table[name] + table.step.map(shifts_s) for name in ("start_ts", "end_ts")}
    )
    windows = zip(extents["first"] + shifts_s, ends_s - 1, extents.index, strict=True)
    steps, numbers = (
        tuple(starmap(Step, windows)),
        {n: index for index, n in enumerate(extents.index)},
    )
    ranks = table.groupby(["dp_rank", "stage"])["rank"].first().unstack()
    is_call = table.optype.isin(list(_COLLECTIVES)) | table.optype.str.endswith(("send", "recv"))
    records = {}
    for rank in sorted(set(table["rank"])):
        own = table["rank"] == rank
        rows: Any = table[own & is_call].sort_values("start_ts").itertuples()
        calls = tuple(_call(row, numbers[row.step], ranks) for row in rows)
        compute = union(table[own & ~is_call][["start_ts", "end_ts"]].to_numpy())
        work = dict.fromkeys(WORK_KINDS, union()) | {COMPUTE: compute}
        records[rank] = RankRecord(0.0, steps, calls, work, None)
    return Job(
        run_id="published",
        started_at=datetime.now(UTC),
        label=None,
        command="",
        world=WorldShape("nccl", "cuda", max(records) + 1),
        ranks=tuple(RankInfo(rank, "", "", None, None, None, {}, {}) for rank in records),
        trace_gaps=(),
        records=records,
    )


def _without_stragglers(job: Job, model: StepModel) -> Edit:
    """As in the paper: equal compute, the median transfer of each type, and no delays between."""
    compute_s = model.own_s[COMPUTE].copy()
    mean_s = compute_s.mean()
    for places in stages(job):
        compute_s[places] *= mean_s / compute_s[places].mean(axis=0)
    factors: dict[Call, float] = {}
    for calls in group_by(model.calls, lambda call: call.kernel).values():
        times_s = np.clip(list(map(model.transfer_s, calls)), 1e-9, None)
        factors |= dict(zip(calls, np.median(times_s) / times_s, strict=True))
    return Edit({COMPUTE: compute_s, HOST: 0 * compute_s}, factors, balanced=stages(job))


def published_pipelines(folder: Path) -> Iterator[Figure]:
    if not (root := os.environ.get("PIPELINES")):
        print("Published pipelines: not measured, since PIPELINES names no folder.")
        return
    for name, (step_s, even_s) in PUBLISHED_S.items():
        job = _job(pd.read_parquet(Path(root, f"trace-{name}.parquet")))
        model = StepModel(job)
        found_s = model.steps_s([Edit(), _without_stragglers(job, model)]).mean(axis=1)
        for what, own_s, published_s, most in (
            ("unchanged", found_s[0], step_s, 2),
            ("without stragglers", found_s[1], even_s, 5),
        ):
            error, remark = 100 * (own_s / published_s - 1), f"{own_s:.2f} s vs. {published_s} s"
            yield Figure(f"{name}, {what}: error", error, "%", -most, most, remark)
