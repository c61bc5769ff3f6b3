"""Bus bandwidths that vendors have published, and what `--expect` takes."""

import difflib
import re
from dataclasses import dataclass

from commbench.core.errors import UsageError
from commbench.core.text import counted
from commbench.core.units import GIB, format_bytes, parse_rate

_AZURE = "Azure/azurehpc-health-checks on GitHub"
_GCP = "GoogleCloudPlatform/cluster-health-scanner on GitHub"
_COREWEAVE = "coreweave/nccl-tests on GitHub"
_H100 = "H100 80GB HBM3|H100.SXM"


@dataclass(frozen=True)
class Platform:
    vendor: str
    name: str
    # Matches the name that the driver gives its GPUs.
    gpu: str
    gpus_per_host: int
    collective: str
    hosts: int
    # The smallest that the figure is for.
    size_gib: int
    busbw_gb_s: float
    source: str
    # A health check's limit, which a healthy machine exceeds. Otherwise it was measured.
    is_threshold: bool = True

    @property
    def size_bytes(self) -> int:
        return self.size_gib * GIB

    def has_layout(self, hosts: int, ranks: int) -> bool:
        """`hosts` is 0 if unknown."""
        return hosts in (0, self.hosts) and ranks == self.hosts * self.gpus_per_host

    @property
    def figure(self) -> str:
        verb = "requires" if self.is_threshold else "measured"
        return (
            f"{self.vendor} {verb} {self.busbw_gb_s:g} GB/s on {self.name}, for {self.collective} "
            f"of {format_bytes(self.size_bytes)} on {counted(self.hosts, 'host')} with "
            f"{self.gpus_per_host} GPUs{' each' if self.hosts > 1 else ''} (source: {self.source})"
        )


_ROWS = (
    Platform("Azure", "ND96asr_v4", "A100-SXM4-40GB", 8, "allreduce", 1, 8, 228, _AZURE),
    Platform("Azure", "ND96amsr_A100_v4", "A100-SXM4-80GB", 8, "allreduce", 1, 16, 228, _AZURE),
    Platform("Azure", "ND96isr_H100_v5", _H100, 8, "allreduce", 1, 16, 460, _AZURE),
    Platform("Azure", "ND96isr_H200_v5", r"\bH200(?! NVL)", 8, "allreduce", 1, 16, 431, _AZURE),
    Platform("Azure", "ND96isr_MI300X_v5", "MI300X", 8, "allreduce", 1, 16, 314, _AZURE),
    Platform("Azure", "NC48ads_A100_v4", "A100 80GB PCIe", 2, "allreduce", 1, 16, 193, _AZURE),
    Platform("Azure", "NC80adis_H100_v5", "H100 NVL", 2, "allreduce", 1, 16, 208, _AZURE),
    Platform("Azure", "NC96ads_A100_v4", "A100 80GB PCIe", 4, "allreduce", 1, 8, 25, _AZURE),
    Platform("Azure", "ND40rs_v2", "V100-SXM2", 8, "allreduce", 1, 8, 110, _AZURE),
    Platform("GCP", "a3-highgpu-8g", _H100, 8, "allgather", 2, 2, 60, _GCP),
    Platform("GCP", "a3-megagpu-8g", _H100, 8, "allgather", 2, 2, 150, _GCP),
    Platform("GCP", "a3-ultragpu-8g", r"\bH200(?! NVL)", 8, "allgather", 2, 2, 250, _GCP),
    Platform("GCP", "a4-highgpu-8g", r"\bB200", 8, "allgather", 2, 2, 250, _GCP),
    Platform("GCP", "a4x-highgpu-4g", "GB200", 4, "allgather", 2, 2, 160, f"{_GCP}; MNNVL off"),
    Platform(
        *("NVIDIA", "DGX H100", _H100, 8, "allreduce", 1, 16, 479.9),
        source="NVIDIA/dgxc-benchmarking on GitHub",
        is_threshold=False,
    ),
    *(
        Platform(
            "CoreWeave",
            f"GB200 {4 * n} GPUs",
            "GB200",
            4,
            "allreduce",
            n,
            8,
            gb_s,
            _COREWEAVE,
            False,
        )
        for n, gb_s in ((18, 834.57), (36, 793.06), (360, 381.48))
    ),
)
PLATFORMS = {row.name: row for row in _ROWS}


@dataclass(frozen=True)
class Expectation:
    """A rate or a platform. The fields are those of a run."""

    expect_bit_s: int | None = None
    expect_platform: str | None = None


def parse_expectation(flag: str, text: str) -> Expectation:
    if not text.strip()[:1].isalpha():
        return Expectation(parse_rate(flag, text))
    by_key = {_key(prefix + one.name): one.name for one in _ROWS for prefix in ("", one.vendor)}
    if name := by_key.get(_key(text)):
        return Expectation(None, name)
    nearest = [by_key[key] for key in difflib.get_close_matches(_key(text), by_key, 1)]
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise UsageError(
        f"{flag}: {text!r} is not a rate, as in 200gbit or 25GB/s, or a known platform.{hint} "
        f"Platforms: {', '.join(PLATFORMS)}."
    )


def _key(name: str) -> str:
    return re.sub(r"\(.*\)|standard|[^a-z0-9(]", "", name.lower())
