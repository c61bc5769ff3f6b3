"""commbench beside other ways to time the same calls, in alternation."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from observing import TIMEOUT_S, Figure, measured_rows, observe

from commbench.api import load_runs
from commbench.core.units import KIB, MIB
from commbench.text.numbers import format_bytes

TURNS = 5
_HERE = Path(__file__).parent
_ON_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# `make bench` puts Intel's MPI here, apart from the Open MPI that the tests use.
_INTEL = Path(sys.prefix) / "intel-mpi"


def harness_cost(folder: Path) -> Iterator[Figure]:
    sizes = (8, KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
    ratios = defaultdict(list)
    for _ in range(3):
        script = [sys.executable, _HERE / "paired.py", tempfile.mkdtemp(dir=folder)]
        commands = ([*map(str, (*script, rank, *sizes))] for rank in range(2))
        with subprocess.Popen(next(commands), env=_ON_LOOPBACK, stdout=subprocess.PIPE) as first:
            try:
                subprocess.run(next(commands), env=_ON_LOOPBACK, timeout=TIMEOUT_S, check=True)
                printed = first.communicate(timeout=TIMEOUT_S)[0]
            finally:
                first.kill()
        for size, (ours_s, bare_s) in json.loads(printed).items():
            ratios[int(size)].append(100 * (ours_s / bare_s - 1))
    for size, found in ratios.items():
        name = f"over a bare loop, {format_bytes(size)}"
        yield Figure(name, median(found), "%", -3, 3, _range(found))


def steadiness(folder: Path) -> Iterator[Figure]:
    samplings = {"default sampling": "", "2,000 rounds": "--iters 2000"}
    spreads, stolen, plain = defaultdict(list), defaultdict(list), []
    for _ in range(2 * TURNS - 1):
        for name, flags in samplings.items():
            observe(f"allreduce --sizes 64K --chunks none {flags} --out steady", folder)
            (result,) = load_runs(folder / "steady")[-1].results
            spreads[name].append(_spread(result.samples["time_s"].max(axis=0)))
            stolen[name].append(result.facts.steal_share or 0)
        plain.append(_spread(_bare(10, 500, 64 * KIB)[str(64 * KIB)]))
    for name, found in spreads.items():
        remark = f"{_range(found)}, steal up to {max(stolen[name]):.0%}"
        yield Figure(f"90th / 10th percentile, {name}", median(found), "", most=1.5, remark=remark)
    yield Figure("  of a plain loop", median(plain), "", remark=_range(plain))


def time_to_answer(folder: Path) -> Iterator[Figure]:
    sweep = "allreduce --sizes 1M..256M --chunks none --iters 10 --warmup 2 --out answer"
    ours, plain = [], []
    for _ in range(TURNS):
        ours.append(observe(sweep, folder).seconds)
        started = time.monotonic()
        _bare(2, 10, *(MIB << power for power in range(9)))
        plain.append(time.monotonic() - started)
    yield Figure("a plain torchrun script", median(plain), "s", remark=_range(plain))
    yield Figure(
        "the same sweep, checked", median(ours), "s", most=median(plain), remark=_range(ours)
    )


def ring_gain(folder: Path) -> Iterator[Figure]:
    for name in ("reduce-scatter", "allgather"):
        sweep = f"{name} --sizes 64M --chunks none --algo native,ring --iters 20 --launches {TURNS}"
        native, ring = (row["time_s"] for row in measured_rows(sweep, folder))
        remark = f"{1e3 * ring:.1f} ms vs. {1e3 * native:.1f} ms"
        yield Figure(f"ring over native, {name}", native / ring, "x", least=2.5, remark=remark)


def mpi_peer(folder: Path) -> Iterator[Figure]:
    intel = os.environ | {
        "PATH": f"{_INTEL}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{_INTEL}/lib:{_INTEL}/lib/libfabric",
        "MPI4PY_LIBMPI": f"{_INTEL}/lib/libmpi.so.12",
        "I_MPI_ROOT": str(_INTEL),
        "I_MPI_FABRICS": "shm",
        "I_MPI_HYDRA_IFACE": "lo",
    }
    for name, theirs in (("allreduce", "Allreduce"), ("broadcast", "Bcast")):
        ratios = defaultdict(list)
        for _ in range(TURNS + 2):
            sweep = f"{name} --backend mpi --sizes 1M..64M:x4 --chunks none --iters 100"
            rows = measured_rows(sweep, folder, intel)
            peer_s = _imb(theirs, folder, intel)
            for row in rows:
                ratios[row["size_bytes"]].append(
                    100 * (row["time_s"] / peer_s[row["size_bytes"]] - 1)
                )
        for size, found in ratios.items():
            subject = f"over IMB-MPI1, {name} {format_bytes(size)}"
            yield Figure(subject, median(found), "%", -10, 10, _range(found))


def _imb(name: str, folder: Path, env: dict[str, str]) -> dict[int, float]:
    """The slowest rank's mean. IMB too has a barrier before each call, and reuses its buffers."""
    flags = ("-msglog", "20:26", "-iter", "100", "-iter_policy", "off")
    command = [f"{_INTEL}/bin/mpiexec", "-n", "2", f"{_INTEL}/bin/IMB-MPI1", name, *flags]
    printed = subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=TIMEOUT_S)
    rows = re.findall(r"^ +(\d+) +\d+ +[\d.]+ +([\d.]+) +[\d.]+$", printed, re.MULTILINE)
    return {int(size): float(most_us) / 1e6 for size, most_us in rows}


def _bare(*arguments: object) -> Any:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--master-addr", "127.0.0.1", "--master-port", "29517"]
    command = [*torchrun, *meeting, *map(str, (_HERE / "bare.py", *arguments))]
    quiet = subprocess.DEVNULL
    return json.loads(
        subprocess.check_output(command, env=_ON_LOOPBACK, stderr=quiet, timeout=TIMEOUT_S)
    )


def _spread(times_s: Any) -> float:
    low, high = np.percentile(times_s, [10, 90])
    return float(high / low)


def _range(values: list[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"
