"""The kinds of device, and how GPUs are detected without importing torch.

Only this module and `worker/device.py`, its counterpart inside a rank, name CUDA.
"""

import ctypes
import re
import socket

CPU, GPU = "cpu", "cuda"
DEVICES, DEVICE_ALIASES = (CPU, GPU), {"gpu": GPU}
# The platform's name in messages, and the variable that selects GPUs.
PLATFORM, VISIBLE_GPUS = "CUDA", "CUDA_VISIBLE_DEVICES"
# The variables that affect performance, and are therefore recorded.
GPU_VARIABLES = (VISIBLE_GPUS, "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING")


def rough_speeds(device: str) -> tuple[float, float]:
    """Bytes and FLOP per second, only for time budgets and the progress bar."""
    return (1.2e9, 5e10) if device == CPU else (5e10, 2e13)


def gpu_ids() -> tuple[str, ...]:
    """Asks the CUDA driver, which honors CUDA_VISIBLE_DEVICES, for each GPU's UUID."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return ()
    # The newer call distinguishes the MIG partitions of one GPU.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    ids = []
    for index in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuDeviceGet(ctypes.byref(device), index) or get_uuid(uuid, device)
        ids.append(f"{socket.gethostname()}:{index}" if failed else uuid.raw.hex())
    return tuple(ids)


def is_gpu_build(torch_version_source: str) -> bool:
    return re.search(r"^cuda\b.*=\s*['\"]", torch_version_source, re.MULTILINE) is not None
