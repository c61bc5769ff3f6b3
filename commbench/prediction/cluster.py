"""Reads the description of a cluster that `predict` works from."""

import os
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from commbench.core.errors import UsageError, choose
from commbench.core.files import read_toml, user_path
from commbench.core.units import parse_rate
from commbench.prediction.options import DEFAULT_CLUSTER, FP8, MXFP8, ROWWISE

_SHIPPED = Path(__file__).parent / "clusters"
_COUNTS = ("gpus_per_node", "nvlink_domain")
_RATES = ("memory_rate", "intra_node", "inter_node", "card_rate")


@dataclass(frozen=True)
class Cluster:
    """Fields have the names of the file's keys. Rates are in bytes per second."""

    name: str
    gpus_per_node: int
    peak_tflops: float
    memory_gib: float
    memory_rate: float
    intra_node: float
    inter_node: float
    card_rate: float
    # The GPUs that NVLink joins. 0 stands for those of a node.
    nvlink_domain: int
    matmul_efficiency: float
    idle_outputs: float
    memory_efficiency: float
    layer_launch_us: float
    collective_launch_us: float
    speed_spread: float
    flash_efficiency: float
    fp8_speedup: float
    rowwise_speedup: float
    mxfp8_speedup: float
    overlap_slowdown: float
    intra_node_efficiency: float
    intra_node_latency_us: float
    inter_node_efficiency: float
    inter_node_latency_us: float

    def domain_gpus(self, gpus: int) -> int:
        """How many GPUs of a job share an NVLink domain. Of a rack of 72, most jobs take 64."""
        size = self.nvlink_domain
        if size <= self.gpus_per_node:
            return self.gpus_per_node
        return size if gpus <= size or gpus % size == 0 else 1 << size.bit_length() - 1

    def speedup(self, precision: str) -> float:
        """Of a matrix product. 1 if the GPUs lack that precision."""
        speedups = {FP8: self.fp8_speedup, ROWWISE: self.rowwise_speedup, MXFP8: self.mxfp8_speedup}
        return speedups.get(precision, 1.0)


_KEYS = [field.name for field in fields(Cluster)[1:]]
# Those that a file with no base must give.
_HARDWARE = _KEYS[: _KEYS.index("card_rate")]


@cache
def shipped_clusters() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _SHIPPED.glob("*.toml")))


def load_cluster(given: str | os.PathLike[str]) -> Cluster:
    name = str(given)
    if name.lower() in shipped_clusters():
        return Cluster(name.lower(), **_settings(_SHIPPED / f"{name.lower()}.toml"))
    if not os.path.lexists(path := user_path(given)):
        raise UsageError(
            f"--cluster: there is no file {name}. The shipped clusters are "
            f"{', '.join(shipped_clusters())}."
        )
    return Cluster(name if os.sep in name or path.suffix else f"./{name}", **_settings(path))


def _settings(path: Path) -> dict[str, Any]:
    own = {}
    for key, value in read_toml(path, "cluster").items():
        name = choose(f"{path}: key", key.replace("-", "_"), ("description", "base", *_KEYS))
        if name in own:
            raise UsageError(f"{path}: the key {name} is given twice.")
        own[name] = _checked(f"{path}: {name}", name, value) if name in _KEYS else value
    own.pop("description", None)
    if "base" not in own and (missing := [key for key in _HARDWARE if key not in own]):
        raise UsageError(
            f"{path}: {', '.join(missing)} must be given, or inherited with "
            f'base = "{DEFAULT_CLUSTER}".'
        )
    base = choose(f"{path}: base", str(own.pop("base", DEFAULT_CLUSTER)), shipped_clusters())
    own = own if len(own) == len(_KEYS) else _settings(_SHIPPED / f"{base}.toml") | own
    if own["nvlink_domain"] % own["gpus_per_node"]:
        raise UsageError(f"{path}: nvlink_domain must be a multiple of gpus_per_node.")
    return own


def _checked(where: str, name: str, value: Any) -> float:
    if name in _RATES:
        return parse_rate(where, str(value)) / 8
    kinds = (int,) if name in _COUNTS else (int, float)
    least, most = (1.0, 1e5) if name in _HARDWARE else (0.0, 1e9)
    if name.endswith("efficiency"):
        least, most = 0.001, 1.0
    least = 1.0 if name.endswith("speedup") else least
    most = 1.0 if name in ("speed_spread", "overlap_slowdown") else most
    if type(value) not in kinds or not least <= value <= most:
        kind = "a whole number" if name in _COUNTS else "a number"
        raise UsageError(f"{where} must be {kind} between {least:g} and {most:g}, not {value!r}.")
    return value  # type: ignore[no-any-return]
