"""The targets of `predict`."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
from current_runs import FOUNDRY, NVIDIA, TITAN, current_runs, left_out
from later_predictions import predict_later
from observing import COMMBENCH, TIMEOUT_S, Figure, observe
from published import KORTHIKANTI, SINGLE_NODE, TABLE_1, TABLE_2, published_runs

import commbench
from commbench.prediction.cluster import load_cluster
from commbench.prediction.options import DEFAULT_CLUSTER

GPT_3 = {"layers": 96, "hidden": 12288, "heads": 96}


def predict_published(folder: Path) -> Iterator[Figure]:
    if not (given := os.environ.get("PUBLISHED")):
        print("Published runs: not compared, since PUBLISHED names no folder.")
        return
    runs, cluster = list(published_runs(Path(given))), load_cluster(DEFAULT_CLUSTER)
    errors = {run: 100 * abs(run.predicted_s(cluster) / run.time_s - 1) for run in runs}
    for source, most in ((TABLE_1, 4), (KORTHIKANTI, 3.6), (SINGLE_NODE, 8), (TABLE_2, None)):
        own = [run for run in runs if run.source == source]
        parts = {
            "all": own,
            "left out": [run for run in own if not run.is_fitted and not run.training.zero],
            "ZeRO-3": [run for run in own if run.training.zero],
        }
        for name, part in parts.items():
            if found := [errors[run] for run in part]:
                remark = f"{len(found)} runs, worst {max(found):.1f}%"
                mean, limit = fmean(found), most or float("inf")
                yield Figure(f"{source}, {name}: mean error", mean, "%", most=limit, remark=remark)
    for run in runs:
        if run.source != SINGLE_NODE:
            name = f"  {run.source}, {run.training.shape.params / 1e9:.1f}B on {run.layout.gpus}"
            remark = f"published {run.time_s:.2f} s" + (", fitted" if run.is_fitted else "")
            yield Figure(name, run.predicted_s(cluster), "s", remark=remark)


def predict_current(folder: Path) -> Iterator[Figure]:
    if not (given := os.environ.get("PUBLISHED")):
        print("Published runs: not compared, since PUBLISHED names no folder.")
        return
    runs = list(current_runs(Path(given)))
    unseen = left_out(runs)
    for source, most in ((FOUNDRY, 8), (NVIDIA, 6), (TITAN, 10)):
        own = [run for run in runs if run.source == source]
        errors = [100 * abs(unseen[run].predicted_s / run.time_s - 1) for run in own]
        remark = (
            f"{len(own)} runs, 90% within {np.quantile(errors, 0.9):.0f}%, worst {max(errors):.0f}%"
        )
        yield Figure(
            f"{source}, left out: mean error", fmean(errors), "%", most=most, remark=remark
        )
        shipped = (100 * abs(run.shipped.predicted_s / run.time_s - 1) for run in own)
        yield Figure("  with the shipped constants", fmean(shipped), "%")
        usual = [fmean(one.mfu for one in own if one.model != run.model) for run in own]
        constant = (100 * abs(run.mfu / mfu - 1) for run, mfu in zip(own, usual, strict=True))
        yield Figure("  a constant MFU, left out", fmean(constant), "%")
    for name, predicted in (("left out", unseen), ("shipped", {run: run.shipped for run in runs})):
        ratios = [
            one.memory_bytes / size for run, one in predicted.items() if (size := run.memory_bytes)
        ]
        error = fmean(100 * abs(ratio - 1) for ratio in ratios)
        yield Figure(f"{TITAN}'s memory, {name}: mean error", error, "%", most=10)


def predict_conclusions(folder: Path) -> Iterator[Figure]:
    found = commbench.predict(None, **GPT_3, gpus=1024, global_batch=1536)
    yield Figure("175B on 1,024 GPUs: the best tp", found.tp[0], "", most=8)
    layout = {"gpus": 96, "tp": 8, "pp": 12, "microbatch_size": 1}
    for batch in (24, 36, 48, 60):
        plain, interleaved = (
            commbench.predict(None, **GPT_3, **layout, global_batch=batch, interleave=chunks)
            for chunks in (1, 2)
        )
        gain = 100 * (plain.predicted_s[0] / interleaved.predicted_s[0] - 1)
        yield Figure(f"175B, batch {batch}: interleaving gains", gain, "%", 5, 20)
    search = "predict --layers 128 --hidden 25600 --heads 160 --gpus 3072 --global-batch 3072"
    seconds = median(observe(search, folder).seconds for _ in range(5))
    yield Figure("a search over 3,072 GPUs", seconds, "s", most=2)
    search = "predict --model llama3-405b --cluster h100 --gpus 4096 --global-batch 2048"
    seconds = median(observe(search, folder).seconds for _ in range(5))
    yield Figure("a full search over 4,096 GPUs", seconds, "s", most=3)


def predict_fit(folder: Path) -> Iterator[Figure]:
    if not (given := os.environ.get("LOGS")):
        print("The fit of real logs: not measured, since LOGS names no folder.")
        return
    logs = [log for word in ("abci", "h100") for log in Path(given).glob(f"nccl-tests/*{word}*")]
    command = [COMMBENCH, "import", *map(str, logs), "--out", str(folder / "fitted")]
    subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT_S)
    for row in commbench.fit(folder / "fitted").to_dict("records"):
        name = f"fit of {row['benchmark']} on {row['world_size']} ranks"
        yield Figure(
            name, 100 * row["error"], "%", most=10, remark=f"worst {row['worst_error']:.0%}"
        )


PREDICTIONS = (predict_later, predict_published, predict_current, predict_conclusions, predict_fit)
