"""Published runs that the constants of the A100, the H100 and the frameworks were not fitted to.

PUBLISHED names a folder with the tables in TABLES. Run on its own, this refits Blackwell.
"""

from __future__ import annotations

import csv
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from commbench.core.units import GIB
from commbench.prediction.cluster import Cluster
from commbench.prediction.forecast import Forecast, make_forecast
from commbench.prediction.frameworks import MEGATRON, NEMO
from commbench.prediction.iteration import Iteration, predict_iteration
from commbench.prediction.network import DescribedNetwork

BRIDGE, SIMUMAX, FMS = "megatron_bridge", "simumax_b200", "fms_fsdp"
TABLES = (BRIDGE, SIMUMAX, FMS, "llama3_table4", "megatron_lm_2024")
_NUMBERS = (
    *("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq", "gpus", "global_batch"),
    *("tp", "pp", "cp", "zero", "shard_size"),
)
_FRAMEWORKS = {BRIDGE: NEMO, SIMUMAX: MEGATRON}
_ALL = "b200 gb200 gb300"
# By whose constant it is: a guess from the hardware, which the fit is drawn to, and its bounds.
FITTED = {
    ("b200", "matmul_efficiency"): (0.62, 0.4, 0.85),
    (_ALL, "flash_efficiency"): (0.32, 0.15, 0.7),
    (_ALL, "fp8_speedup"): (1.9, 1.2, 2),
    (_ALL, "mxfp8_speedup"): (1.8, 1.2, 2),
    ("gb200", "matmul_efficiency"): (0.62, 0.4, 0.85),
    ("gb300", "matmul_efficiency"): (0.7, 0.4, 0.9),
}
_PULL = 0.07
Constants = Mapping[tuple[str, str], float]


@dataclass(frozen=True, eq=False)
class LaterRun:
    table: str
    model: str
    options: dict[str, Any]
    time_s: float
    memory_bytes: float | None

    @cached_property
    def forecast(self) -> Forecast:
        return make_forecast(self.options, None)

    @property
    def is_blackwell(self) -> bool:
        return self.options["cluster"] in _ALL.split()

    def cluster(self, constants: Constants) -> Cluster:
        cluster = self.forecast.question.cluster
        own: dict[str, Any] = {
            name: value
            for (owners, name), value in constants.items()
            if cluster.name in owners.split()
        }
        return replace(cluster, **own)

    def predicted(self, constants: Constants, in_own_framework: bool = False) -> Iteration:
        one, cluster = self.forecast.shown()[0].iteration, self.cluster(constants)
        framework = _FRAMEWORKS.get(self.table) if in_own_framework else None
        training = replace(one.training, framework=framework or one.training.framework)
        return predict_iteration(training, one.layout, cluster, DescribedNetwork(cluster))


def later_runs(folder: Path) -> Iterator[LaterRun]:
    """Without those in FP4, which `predict` lacks."""
    for table in TABLES:
        with (folder / f"{table}.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if "fp4" not in row["precision"]]
        for row in rows:
            options: dict[str, Any] = {key: int(row[key]) for key in _NUMBERS if row.get(key)}
            options |= {
                "mlp": row["mlp"],
                "tie_embeddings": row["tie"] == "1",
                "attention": "flash",
                "sequence_parallel": True,
                "recompute": row["recompute"],
                "precision": row["precision"].removesuffix("-cs"),
                "cluster": row["gpu"].lower(),
                "inter_node": row.get("inter_node"),
                "microbatch_size": int(row.get("micro_batch") or 1),
                "interleave": int(row.get("vp") or 1),
                "tp_overlap": False if table == SIMUMAX else None,
            }
            memory_bytes = float(row["mem_alloc_gib"]) * GIB if table == SIMUMAX else None
            yield LaterRun(table, row["model"], options, float(row["step_s"]), memory_bytes)


def refit(runs: Sequence[LaterRun]) -> Constants:
    """Each table weighs alike. An error over 3% counts by its size, and not by its square."""
    runs = [run for run in runs if run.is_blackwell]
    weights = np.array([sum(one.table == run.table for one in runs) ** -0.5 for run in runs])
    guess, least, most = np.log(list(FITTED.values())).T

    def constants(logs: np.ndarray) -> Constants:
        return dict(zip(FITTED, np.exp(logs).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        tried = constants(logs)
        errors = np.log([run.predicted(tried, True).predicted_s / run.time_s for run in runs])
        return np.append(weights * errors / (errors**2 + 0.03**2) ** 0.25, _PULL * (logs - guess))

    return constants(least_squares(residuals, guess, bounds=(least, most), diff_step=1e-3).x)


def constants_without_own_model(runs: Sequence[LaterRun]) -> dict[LaterRun, Constants]:
    models = {run.model for run in runs if run.is_blackwell}
    fits = {model: refit([run for run in runs if run.model != model]) for model in models}
    return {run: fits.get(run.model, {}) for run in runs}


if __name__ == "__main__":
    for (owners, name), value in refit(list(later_runs(Path(os.environ["PUBLISHED"])))).items():
        print(f"{owners}: {name} = {value:.3g}")
