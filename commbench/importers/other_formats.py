"""Profiles that users may have but commbench does not read, so that it can refuse them by name."""

import re

from commbench.core.files import decode

# For each, what its first bytes hold, and how its name ends.
_FORMATS = {
    "an Nsight Systems report": (r"\ANVIDIA Tegra Profiler Report", r"\.(?:nsys-rep|qdrep|qdstrm)"),
    "an Nsight Systems export": (
        r"CUPTI_ACTIVITY_KIND_|META_DATA_EXPORT|TARGET_INFO_GPU|\"(?:Cuda|Nvtx|TraceProcess)Event\""
        r"|\(ns\)\W+(?:Instances|Num Calls|CorrId)|\A\{\s*\"data\":\s*\[.*\bnsys\b",
        r"\.nsys\.\w+",
    ),
    "an Nsight Compute report": (r"\ANVR\0", r"\.ncu-rep"),
    "a profile of nvprof": (None, r"\.nvvp"),
    "a profile of rocprof": (
        r"rocprofiler-sdk|rocpd_|Kernel_?Name\W.*(?:BeginNs|Start_Timestamp)",
        r"\.rocpd",
    ),
    "an XPlane profile of JAX or TensorFlow": (None, r"\.xplane\.pb"),
    "a Perfetto trace": (None, r"\.(?:pftrace|perfetto-trace)"),
    "a PyTorch execution trace": (r"\A\{\s*\"schema\":\s*\"[^\"]*\",[^\[]*\"nodes\"", r"\.et"),
    "an SQLite database, such as an export of Nsight Systems": (r"\ASQLite format 3\0", None),
}
SEARCHED_BYTES = 2**16


def other_format(name: str, start: bytes) -> str | None:
    text = decode(start[:SEARCHED_BYTES])
    for kind, (content, ending) in _FORMATS.items():
        if (content and re.search(content, text)) or (ending and re.search(f"{ending}$", name)):
            return kind
    return None
