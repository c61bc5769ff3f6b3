"""The kinds of device, and the variables that concern GPUs."""

# ROCm's torch calls its GPUs cuda too.
CPU, GPU = "cpu", "cuda"
DEVICES, DEVICE_ALIASES = (CPU, GPU), {"gpu": GPU}
PLATFORMS = "CUDA or ROCm"
# The name, among versions, of the newest CUDA that the driver supports.
CUDA_DRIVER = "cuda-driver"
# The variables that select GPUs.
VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# The variables that affect performance, and are therefore recorded.
GPU_VARIABLES = (
    *VISIBLE_GPUS,
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"),
    *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE", "HIPBLASLT_ALLOW_TF32"),
    *("HSA_FORCE_FINE_GRAIN_PCIE", "HSA_NO_SCRATCH_RECLAIM", "GPU_MAX_HW_QUEUES"),
)


def rough_speeds(device: str) -> tuple[float, float]:
    """Bytes and FLOP per second, only for time budgets and the progress bar."""
    return (1.2e9, 5e10) if device == CPU else (5e10, 2e13)


def cuda_version(code: int | str) -> str:
    """12080 is 12.8."""
    return f"{int(code) // 1000}.{int(code) % 1000 // 10}"
