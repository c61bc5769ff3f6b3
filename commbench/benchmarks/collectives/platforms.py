"""Bus bandwidths that vendors have published."""

from commbench.core.platforms import Platform

_AZURE = "Azure/azurehpc-health-checks on GitHub"
_GCP = "GoogleCloudPlatform/cluster-health-scanner on GitHub"
_COREWEAVE = "coreweave/nccl-tests on GitHub"
_H100 = "H100 80GB HBM3|H100.SXM"

PLATFORMS = (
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
