"""Compares `predict` with published runs that use FlashAttention. Run on its own, it refits.

PUBLISHED names a folder with the tables of LLM Foundry, NVIDIA's Llama 3.1 and torchtitan.
"""

from __future__ import annotations

import csv
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from commbench.core.units import GIB
from commbench.prediction.cluster import Cluster, load_cluster
from commbench.prediction.forecast import make_forecast
from commbench.prediction.iteration import Iteration, predict_iteration
from commbench.prediction.network import DescribedNetwork

FOUNDRY, NVIDIA, TITAN = "llm-foundry", "NVIDIA's Llama 3.1", "torchtitan"
_SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq", "gpus", "global_batch")
# Each GPU's shipped cluster, and what its data sheet or its source says beyond that.
_GPUS: dict[str, tuple[str, dict[str, Any]]] = {
    "a100_40gb": ("a100", {"memory_gib": 40, "memory_rate": 1555e9}),
    "a100_80gb": ("a100", {}),
    "h100_80gb": ("h100", {}),
    "H100-80GB": ("h100", {}),
    "H100-96GB-HBM2e-500W": (
        "h100",
        {"name": "h100-500w", "peak_tflops": 860, "memory_gib": 96, "memory_rate": 2400e9},
    ),
    "H200": ("h200", {}),
}
# By whose constant it is: a guess from the hardware, which the fit is drawn to, and its bounds.
FITTED = {
    ("a100 h100 h200 h100-500w", "overlap_slowdown"): (0.2, 0.01, 1),
    ("h100 h200 h100-500w", "matmul_efficiency"): (0.72, 0.5, 0.85),
    ("h100 h200 h100-500w", "flash_efficiency"): (0.35, 0.2, 0.7),
    ("h100 h200 h100-500w", "fp8_speedup"): (1.8, 1.2, 2),
    ("h100 h200 h100-500w", "rowwise_speedup"): (1.4, 1.01, 2),
    ("h100 h200 h100-500w", "speed_spread"): (0.02, 0.001, 0.1),
    # Its power limit lowers its clock, by an amount that its source does not give.
    ("h100-500w", "peak_tflops"): (900, 700, 989),
    ("llm-foundry", "traffic"): (1.0, 0.3, 4),
    ("llm-foundry", "attention_speed"): (0.6, 0.3, 1.1),
    ("llm-foundry", "cast_bytes"): (6.0, 1, 30),
    ("nemo", "traffic"): (0.6, 0.3, 4),
    ("nemo", "attention_speed"): (1.7, 1, 2.2),
    ("nemo", "cast_bytes"): (4.0, 1, 30),
    # Some of each transfer must come before or after its product.
    ("nemo", "tp_hidden"): (0.75, 0.1, 0.8),
    ("torchtitan", "traffic"): (1.0, 0.3, 4),
    ("torchtitan-eager", "traffic"): (2.0, 0.3, 5),
    ("torchtitan torchtitan-eager", "cast_bytes"): (6.0, 1, 30),
    ("torchtitan torchtitan-eager", "tp_hidden"): (0.5, 0.1, 0.95),
    ("torchtitan torchtitan-eager", "cp_imbalance"): (0.5, 0.01, 1),
    ("torchtitan torchtitan-eager", "reserved"): (1.1, 1, 1.4),
}
# A constant that is twice its guess counts as a table's error of about 1%.
_PULL = 0.07
Constants = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class CurrentRun:
    source: str
    model: str
    # With the shipped constants.
    shipped: Iteration
    cluster: Cluster
    time_s: float
    memory_bytes: float | None = None

    def predicted(self, constants: Constants) -> Iteration:
        def changed(owner: Any) -> Any:
            own = (item for item in constants.items() if owner.name in item[0][0].split())
            return replace(owner, **{name: value for (_, name), value in own})

        cluster, training = changed(self.cluster), self.shipped.training
        training = replace(training, framework=changed(training.framework))
        return predict_iteration(training, self.shipped.layout, cluster, DescribedNetwork(cluster))

    @property
    def mfu(self) -> float:
        flop = self.shipped.training.flop(recomputed=False) / self.shipped.layout.gpus
        return flop / self.time_s / self.cluster.peak_tflops / 1e12


def current_runs(folder: Path) -> Iterator[CurrentRun]:
    def rows(name: str) -> Iterator[dict[str, str]]:
        with (folder / f"{name}.csv").open() as file:
            yield from csv.DictReader(file)

    for row in rows("llm_foundry_fsdp"):
        zero = 3 if row["sharding"] == "FULL_SHARD" else 2
        flags = {"zero": zero, "recompute": row["recompute"], "tp": 1, "pp": 1}
        yield _run(FOUNDRY, row, microbatch_size=int(row["micro_batch"]), **flags)
    for row in rows("dgxc_llama31_h100"):
        flags = {key: int(row[key]) for key in ("tp", "pp", "cp")} | {"microbatch_size": 1}
        yield _run(NVIDIA, row, mlp="swiglu", interleave=int(row["vp"] or 1), **flags)
    for row in rows("torchtitan"):
        flags = {key: int(row[key]) for key in ("tp", "pp", "cp")} | {
            # At that commit, a pipeline had one microbatch per rank, and interleaved two stages.
            "microbatch_size": int(row["local_batch"]) // int(row["pp"]),
            "interleave": 2 if "interleaved" in row["schedule"] else 1,
            "framework": "torchtitan" if row["compile"] == "1" else "torchtitan-eager",
            "tp_overlap": row["async_tp"] == "1",
            "recompute": row["recompute"],
        }
        yield _run(TITAN, row, mlp="swiglu", zero=3, sequence_parallel=True, **flags)


def _run(source: str, row: Mapping[str, str], **flags: Any) -> CurrentRun:
    name, changes = _GPUS[row["gpu"]]
    options = {key: int(row[key]) for key in _SHAPE} | flags | {"attention": "flash"}
    options |= {"cluster": name, "precision": row["precision"].removeprefix("amp_")}
    one, cluster = make_forecast(options, None).shown()[0].iteration, load_cluster(name)
    memory_bytes = float(row["memory_gib"]) * GIB if row.get("memory_gib") else None
    cluster = replace(cluster, **changes)
    one = predict_iteration(one.training, one.layout, cluster, DescribedNetwork(cluster))
    return CurrentRun(
        source, row["model"].lower(), one, cluster, float(row["step_s"]), memory_bytes
    )


def refit(runs: Sequence[CurrentRun]) -> Constants:
    """Each source weighs alike. An error over 3% counts by its size, and not by its square."""
    weights = [sum(one.source == run.source for one in runs) ** -0.5 for run in runs]
    guess, least, most = np.log(list(FITTED.values())).T

    def constants(logs: np.ndarray) -> Constants:
        return dict(zip(FITTED, np.exp(logs).tolist(), strict=True))

    def residuals(logs: np.ndarray) -> np.ndarray:
        ratios, tried = [], constants(logs)
        for run, weight in zip(runs, weights, strict=True):
            one = run.predicted(tried)
            ratios.append((one.predicted_s / run.time_s, weight))
            if run.memory_bytes:
                ratios.append((one.memory_bytes / run.memory_bytes, weight))
        errors, scales = np.log([ratio for ratio, _ in ratios]), [scale for _, scale in ratios]
        return np.append(scales * errors / (errors**2 + 0.03**2) ** 0.25, _PULL * (logs - guess))

    found = least_squares(residuals, guess, bounds=(least, most), diff_step=1e-3, ftol=1e-3)
    return constants(found.x)


def left_out(runs: Sequence[CurrentRun]) -> dict[CurrentRun, Iteration]:
    """Each run's prediction from constants that were fitted without its model, in any table."""
    found: dict[CurrentRun, Iteration] = {}
    for model in dict.fromkeys(run.model for run in runs):
        constants = refit([run for run in runs if run.model != model])
        found |= {run: run.predicted(constants) for run in runs if run.model == model}
    return found


if __name__ == "__main__":
    for (owners, name), value in refit(list(current_runs(Path(os.environ["PUBLISHED"])))).items():
        print(f"{owners}: {name} = {value:.3g}")
