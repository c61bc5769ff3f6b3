"""`show` and `plot` on a sweep of 1,024 ranks. Its samples are made up, for this purpose alone."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from observing import Figure, observe

from commbench.benchmarks.collectives.case import CollectiveCase
from commbench.core.plan import Sampling
from commbench.core.results import LATE, CaseResult, RankInfo, Run
from commbench.core.world import World
from commbench.store.parquet import write_run

RANKS = 1024
# Cases and rounds: 10 million samples in two shapes, and a quarter of the second.
SHAPES = ((10, 1000), (100, 100), (25, 100))


def large_results(folder: Path) -> Iterator[Figure]:
    seconds = {}
    for cases, rounds in SHAPES:
        name = f"large-{cases}"
        # In a process of its own, whose memory the commands then do not inherit.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write, folder / name, cases, rounds).result()
        for command in ("show", "plot"):
            observed = observe(f"{command} {name}", folder)
            seconds[command, cases] = observed.seconds
            yield Figure(
                f"{command}, {cases} cases x {rounds} rounds", observed.seconds, "s", most=10
            )
            yield Figure("  memory", observed.peak_gb, "GB", most=2)
    for command in ("show", "plot"):
        growth = seconds[command, 100] / seconds[command, 25]
        yield Figure(f"{command}, time for 4 times the samples", growth, "x", most=4)


def _write(folder: Path, cases: int, rounds: int) -> None:
    random = np.random.default_rng(0)
    versions = {"torch": "2.13.0", "python": "3.11.7", "system": "Linux", "commbench": "0.1.0"}
    variables = {f"NCCL_SETTING_{number}": "value" for number in range(8)}
    ranks = tuple(
        RankInfo(
            rank, f"node{rank // 8}", "GPU", "ib0", tuple(range(12)), None, versions, variables
        )
        for rank in range(RANKS)
    )
    results = tuple(
        CaseResult(
            CollectiveCase(
                benchmark="allreduce", size_bytes=(index + 1) << 20, dtype="float32", op="sum"
            ),
            index,
            "ok",
            samples={
                "time_s": (index + 1) * 1e-4 * random.lognormal(0, 0.05, (RANKS, rounds)),
                LATE: random.exponential(1e-5, (RANKS, rounds)),
            },
        )
        for index in range(cases)
    )
    world, sampling = World("nccl", "cuda", RANKS, False, 1), Sampling(rounds, 0, 120)
    started_at = datetime.now(UTC)
    run = Run(
        run_id="synthetic",
        started_at=started_at,
        label="synthetic",
        command="",
        world=world,
        sampling=sampling,
        planned_cases=cases,
        ranks=ranks,
        results=results,
        outcome="complete",
    )
    folder.mkdir()
    write_run(run, folder / "synthetic.parquet")
