"""Detects GPUs through their drivers, without importing torch."""

import contextlib
import ctypes
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from commbench.core.device import CUDA_DRIVER, cuda_version

# Errors of both drivers: no GPU is visible, which is no fault, and the usual causes of others.
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _AMPERE = 75, 8
_CAUSES = {802: "is nvidia-fabricmanager running?", 803: "its library and kernel module differ"}


@dataclass(frozen=True)
class Gpu:
    uuid: str
    # The CPU cores of its NUMA node; empty if unknown.
    cores: tuple[int, ...] = ()
    has_bfloat16: bool = False


@dataclass(frozen=True)
class Gpus:
    """Those that this process may use."""

    found: tuple[Gpu, ...] = ()
    # What the driver said, if it failed.
    problem: str | None = None


@dataclass(frozen=True)
class _Driver:
    """Both drivers have the same functions, with another prefix."""

    name: str
    prefix: str
    count_function: str
    libraries: Sequence[str]
    # Where torch's wheels keep the library, from torch's folder.
    bundled: Sequence[str] = ()


_CUDA = _Driver("CUDA", "cu", "DeviceGetCount", ["libcuda.so.1"])
_ROCM = _Driver(
    "ROCm",
    "hip",
    "GetDeviceCount",
    ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"],
    ["lib/libamdhip64.so*", "../_rocm_sdk_core/lib/libamdhip64.so*"],
)


def is_gpu_build(torch_version_source: str) -> bool:
    return any(_is_built_for(name, torch_version_source) for name in ("cuda", "hip"))


def _is_built_for(name: str, torch_version_source: str) -> bool:
    return re.search(rf"^{name}\b.*=\s*['\"]", torch_version_source, re.MULTILINE) is not None


@cache
def find_gpus(torch_version_source: str, torch_folder: Path) -> Gpus:
    """Asks the driver, which honors the variables that select GPUs."""
    driver = _ROCM if _is_built_for("hip", torch_version_source) else _CUDA
    bundled = [str(path) for pattern in driver.bundled for path in torch_folder.glob(pattern)]
    for name in (*bundled, *driver.libraries):
        with contextlib.suppress(OSError):
            return _ask(driver, ctypes.CDLL(name))
    # PyPI's torch is a CUDA build on any Linux machine, but nobody has a ROCm build by accident.
    is_missing = f"torch is a ROCm build, but {driver.libraries[0]} cannot be loaded"
    return Gpus(problem=is_missing if driver is _ROCM else None)


def _ask(driver: _Driver, library: ctypes.CDLL) -> Gpus:
    def call(name: str, *arguments: object) -> int:
        function = getattr(library, driver.prefix + name, None)
        return int(function(*arguments)) if function else -1

    count = ctypes.c_int()
    code = call("Init", 0) or call(driver.count_function, ctypes.byref(count))
    if code in (0, _NO_DEVICE):
        return Gpus(tuple(_describe(driver, call, index) for index in range(count.value)))
    text = ctypes.c_char_p()
    call("GetErrorString" if driver is _CUDA else "DrvGetErrorString", code, ctypes.byref(text))
    said = "; ".join(filter(None, ((text.value or b"").decode(), _CAUSES.get(code))))
    problem = f"the {driver.name} driver failed with error {code}"
    return Gpus(problem=f"{problem} ({said})" if said else problem)


def _describe(driver: _Driver, call: Callable[..., int], index: int) -> Gpu:
    device, uuid, bus = ctypes.c_int(), *(ctypes.create_string_buffer(n) for n in (16, 32))
    call("DeviceGet", ctypes.byref(device), index)
    call("DeviceGetPCIBusId", bus, len(bus), device)
    # The newer call distinguishes the MIG partitions of one GPU.
    failed = call("DeviceGetUuid_v2", uuid, device) and call("DeviceGetUuid", uuid, device)
    name = f"{socket.gethostname()}:{bus.value.decode() or index}"
    has_bfloat16 = driver is _ROCM or _capability(call, device) >= _AMPERE
    return Gpu(name if failed else uuid.raw.hex(), cores_near(bus.value.decode()), has_bfloat16)


def _capability(call: Callable[..., int], device: ctypes.c_int) -> int:
    major = ctypes.c_int()
    call("DeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, device)
    return major.value


def driver_versions(modules: Path = Path("/sys/module")) -> dict[str, str]:
    """That of the kernel's module, and the newest CUDA that the driver's library supports."""
    found, code = {}, ctypes.c_int()
    for name in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            found["driver"] = (modules / name / "version").read_text(encoding="ascii").strip()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(_CUDA.libraries[0]).cuDriverGetVersion(ctypes.byref(code))
    return found | ({CUDA_DRIVER: cuda_version(code.value)} if code.value else {})


def cores_near(bus_id: str, devices: Path = Path("/sys/bus/pci/devices")) -> tuple[int, ...]:
    try:
        listed = (devices / bus_id.lower() / "local_cpulist").read_text()
    except OSError:
        return ()
    ranges = re.findall("([0-9]+)-?([0-9]*)", listed)
    return tuple(core for low, high in ranges for core in range(int(low), int(high or low) + 1))
