"""Compares `predict` with published runs on A100s. Run on its own, it refits the constants.

PUBLISHED names a folder with the tables of Narayanan et al. 2021 and Korthikanti et al. 2022, and
vTrain's single-node measurements, as CSV files.
"""

from __future__ import annotations

import csv
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from commbench.core.settings import parse_options
from commbench.prediction.cluster import Cluster, load_cluster
from commbench.prediction.iteration import predict_iteration
from commbench.prediction.layouts import Layout
from commbench.prediction.network import DescribedNetwork
from commbench.prediction.options import DEFAULT_CLUSTER, OPTIONS
from commbench.prediction.training import Training, trainings_of

TABLE_1, TABLE_2, KORTHIKANTI, SINGLE_NODE = "Table 1", "Table 2", "Korthikanti", "single node"
# Each constant's start and bounds.
FITTED = {
    "matmul_efficiency": (0.8, 0.5, 1),
    "idle_outputs": (1e6, 0, 1e7),
    "memory_efficiency": (0.7, 0.3, 1),
    "layer_launch_us": (400, 0, 2000),
    "collective_launch_us": (50, 0, 2000),
    "speed_spread": (0.01, 0, 0.1),
}


@dataclass(frozen=True)
class Published:
    source: str
    training: Training
    layout: Layout
    time_s: float
    # Whether it helps to set the constants.
    is_fitted: bool

    def predicted_s(self, cluster: Cluster) -> float:
        network = DescribedNetwork(cluster)
        return predict_iteration(self.training, self.layout, cluster, network).predicted_s


def gpt(layers: int, hidden: int, heads: int, batch: int, seq: int | None = None) -> Training:
    given = {"layers": layers, "hidden": hidden, "heads": heads, "global_batch": batch, "seq": seq}
    options = parse_options(OPTIONS, given | {"gpus": 1})
    return trainings_of(options, None, load_cluster(DEFAULT_CLUSTER))[0]


def published_runs(folder: Path) -> Iterator[Published]:
    def rows(name: str) -> Iterator[tuple[int, dict[str, str]]]:
        with (folder / f"{name}.csv").open(encoding="utf-8-sig") as file:
            yield from enumerate(csv.DictReader(file))

    def whole(row: dict[str, str], *keys: str) -> list[int]:
        return [int(row[key]) for key in keys]

    def by_rate(training: Training, layout: Layout, row: dict[str, str]) -> float:
        return training.flop() / layout.gpus / float(row["tflops_per_gpu"]) / 1e12

    shapes = {}
    for number, row in rows("megatron2021_table1"):
        layers, hidden, heads, batch = whole(row, "layers", "hidden", "heads", "batch")
        gpus, tp, pp, size = whole(row, "gpus", "tp", "pp", "microbatch")
        chunks = layers // pp // int(row["layers_per_virtual_stage"] or layers // pp)
        training, layout = (
            gpt(layers, hidden, heads, batch),
            Layout(gpus, tp, pp, size, chunks),
        )
        shapes[row["params_b"]] = training
        yield Published(TABLE_1, training, layout, by_rate(training, layout, row), number % 2 == 0)
    shapes["174.6"] = gpt(96, 12288, 96, 1)
    for _, row in rows("megatron2021_table2"):
        batch, gpus, split, size = whole(row, "batch", "gpus", "model_parallel", "microbatch")
        training = replace(shapes[row["params_b"]], global_batch=batch, zero=3 * (split == 1))
        # The table does not say how it splits; tensors go over a node, as the paper advises.
        layout = Layout(gpus, min(split, 8), max(split // 8, 1), size, 1)
        yield Published(TABLE_2, training, layout, by_rate(training, layout, row), False)
    for _, row in rows("korthikanti2022_table5"):
        layers, hidden, heads, batch = whole(row, "layers", "hidden", "heads", "batch")
        full = gpt(layers, hidden, heads, batch)
        layout = Layout(*whole(row, "gpus", "tp", "pp", "microbatch", "interleave"))
        selective = replace(full, recompute="selective", sequence_parallel=True)
        for key, training in (("full_recompute", full), ("seqpar_selective", selective)):
            if printed := row[f"iter_s_{key}"]:
                is_fitted = row["model"] in ("22B", "530B") and layout.dp == 1
                yield Published(KORTHIKANTI, training, layout, float(printed), is_fitted)
    for number, row in rows("vtrain_single_node"):
        keys = "# layers", "hidden size", "attention heads", "global batch", "sequence length"
        layers, hidden, heads, batch, seq = whole(row, *keys)
        keys_of_layout = "# GPUs", "tensor parallelism", "pipeline parallelism", "micro batch"
        gpus, tp, pp, size = whole(row, *keys_of_layout)
        training, layout = (
            gpt(layers, hidden, heads, batch, seq),
            Layout(gpus, tp, pp, size, 1),
        )
        time_s = float(row["iteration time (ms)"]) / 1e3
        yield Published(SINGLE_NODE, training, layout, time_s, number % 2 == 0)


def refit(runs: list[Published]) -> Cluster:
    """Each source weighs alike. An error over 3% counts by its size, and not by its square."""
    fitted, base = [run for run in runs if run.is_fitted], load_cluster(DEFAULT_CLUSTER)
    weights = np.array([1 / sum(one.source == run.source for one in fitted) for run in fitted])

    def cluster_of(values: np.ndarray) -> Cluster:
        return replace(base, **dict(zip(FITTED, values.tolist(), strict=True)))

    def residuals(values: np.ndarray) -> np.ndarray:
        cluster = cluster_of(values)
        errors = np.log([run.predicted_s(cluster) / run.time_s for run in fitted])
        return np.asarray(np.sqrt(weights) * errors / (errors**2 + 0.03**2) ** 0.25)

    start, least, most = np.array(list(FITTED.values())).T
    return cluster_of(least_squares(residuals, start, bounds=(least, most), x_scale=start).x)


if __name__ == "__main__":
    all_runs = list(published_runs(Path(os.environ["PUBLISHED"])))
    best = refit(all_runs)
    print(*(f"{name} = {float(f'{getattr(best, name):.3g}'):g}" for name in FITTED), sep="\n")
