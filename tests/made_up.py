"""Runs with chosen samples, for tests of what is derived from samples."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from commbench.benchmarks.ddp.spec import DdpCase
from commbench.core.plan import Sampling
from commbench.core.registry import benchmarks
from commbench.core.results import CaseResult, RankInfo, Run
from commbench.core.world import World
from commbench.importers.logged import Hints
from commbench.importers.logs import read_log

MIB = 2**20
_numbers = itertools.count()


def case(benchmark="allreduce", size=MIB, dtype="float32", **settings):
    return benchmarks()[benchmark].case(
        benchmark=benchmark, size_bytes=size, dtype=dtype, **settings
    )


def result(times, size=MIB, chunk=None, group=0, status="ok", samples=None, **settings):
    """`times` has a row per rank; a flat list stands for two ranks that agree."""
    defaults = {} if "model" in settings else {"op": "sum"}
    made = case(size=size, **defaults | settings).chunked("none" if chunk is None else chunk)
    arrays = {}
    for name, values in {"time_s": times, **(samples or {})}.items():
        array = np.array(values, dtype=float)
        arrays[name] = array if array.ndim == 2 else np.array([array, array])
    return CaseResult(
        made, group, status, None if status == "ok" else "some cause", arrays, (), made.facts()
    )


def step(times, cap, compute=None, comm=None, buckets=None, **settings):
    compute = [1.0] * len(times) if compute is None else compute
    samples = {"compute_s": compute, "comm_s": comm or [1.0] * len(times)}
    shape = {"benchmark": "ddp-step", "model": "60m", "batch": 2, "seq": 8, "precision": "float32"}
    made = result(times, 200 * MIB, cap, samples=samples, **(shape | settings))
    length = made.case.nominal_chunk_bytes + 1
    layout = buckets or ((length,) if length > 200 * MIB else (length, 200 * MIB - length))
    facts = {"bucket_bytes": layout} if isinstance(made.case, DdpCase) else {}
    return replace(made, facts=replace(made.facts, params=50 * MIB, **facts))


def run(*results, **fields):
    ranks = len(results[0].samples["time_s"])
    number = next(_numbers)
    made = Run(
        run_id=f"run{number}",
        started_at=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=number),
        label=None,
        command="commbench allreduce",
        world=World("gloo", "cpu", ranks, True, 1),
        sampling=Sampling(None, None, 120.0),
        planned_cases=len(results),
        ranks=tuple(
            RankInfo(rank, "node", "some cpu", "lo", (rank,), "SCHED_BATCH", {"torch": "2"}, {})
            for rank in range(ranks)
        ),
        results=results,
        outcome="complete",
    )
    return replace(made, **fields)


def imported(*logs):
    now = datetime(2026, 1, 1, tzinfo=UTC)
    return [run for log in logs for run in read_log(log, "a", now, Hints()).records]
