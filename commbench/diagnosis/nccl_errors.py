"""What NCCL's and RCCL's warnings mean. The patterns follow the sources of NCCL 2.14 to 2.32."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class KnownError:
    # Searched in NCCL's source file and the warning's text.
    pattern: str
    meaning: str = ""
    remedy: str = ""
    # A job can run on after "advice". A "fallback" matters if the job then uses TCP. A "link"
    # event is a cause only if transfers fail after it. A "consequence" has its cause elsewhere.
    level: Literal["error", "advice", "fallback", "link", "consequence", "harmless"] = "error"

    def matches(self, text: str) -> bool:
        return re.search(self.pattern, text) is not None


def _completion(*statuses: int) -> str:
    numbers = "|".join(map(str, statuses))
    return rf"Got completion .*(?:status=(?:\w+\(|\(\w+\))?|with error )(?:{numbers})\b"


_FABRIC_MANAGER = "Reset the GPUs and restart nvidia-fabricmanager, or reboot the host."
RETRIES_EXCEEDED = KnownError(
    _completion(12),
    "InfiniBand or RoCE retries were exceeded, so the peer did not answer",
    "Check the cables, ports and error counters between the two hosts, and that the peer was "
    "alive. "
    "If it fails at the first transfer, check NCCL_IB_GID_INDEX and the routing. On a congested "
    "fabric, raise NCCL_IB_TIMEOUT.",
)
CANNOT_CONNECT = KnownError(
    r"(?i)connect (?:to \S+ )?(?:failed|returned)(?!.*(?:refused|retrying))|PollConnect: exceeded",
    "NCCL cannot connect to a peer",
    "Set NCCL_SOCKET_IFNAME on all hosts to an interface that they share, and check the firewall.",
)
# The first that matches counts.
KNOWN_ERRORS = (
    KnownError(
        r"retrying|Failed to open libibverbs|Service thread\] Unknown command"
        r"|Cannot get incoming CPU"
        r"|async.*: (?:port active|client reregistration)|GID table change",
        level="harmless",
    ),
    RETRIES_EXCEEDED,
    KnownError(
        _completion(4),
        "The network card had a local protection error, so it could not access the GPU's memory",
        "Turn off PCIe ACS, and check the IOMMU. If NCCL_NET_GDR_LEVEL=0 avoids the error, that is "
        "the cause.",
    ),
    KnownError(_completion(5), "Its queue was flushed after an earlier error", level="consequence"),
    KnownError(
        _completion(9, 10, 11, 13),
        "The peer's network card refused a transfer",
        "Read the peer's output first, since it may have failed. Check NCCL_IB_HCA on both hosts.",
    ),
    KnownError(
        r"async.*: port error",
        "A link went down",
        "Check that card's cable and switch port, and its link_downed counter.",
        "link",
    ),
    KnownError(
        r"async.*: (?:local access violation|invalid request local) work queue error",
        "A network card refused its peer's access to memory",
        "Turn off PCIe ACS and check the IOMMU on that host, and compare the hosts' NCCL versions.",
    ),
    KnownError(
        r"async fatal event|async event ?: (?:local catastrophic|device fatal)",
        "A network card had a fatal error",
        "Read the host's kernel log, and exclude the host until the card is checked.",
    ),
    KnownError(
        r"ibv_(?:reg_mr|create_[cq][qp])\w* failed.*Cannot allocate memory",
        "NCCL could not lock memory for the network card",
        "Check ulimit -l inside the job, and make it unlimited. In Docker, use --ulimit "
        "memlock=-1.",
    ),
    KnownError(
        r"ibv_modify_qp failed",
        "NCCL could not set up a connection between two network cards",
        "Check NCCL_IB_GID_INDEX and NCCL_IB_HCA, and that the cards can reach each other.",
    ),
    KnownError(
        r"failed to extend /dev/shm|(?:posix_fallocate|shared memory segment).*No space left",
        "/dev/shm is too small or full",
        "Give the container more with --shm-size, or in Kubernetes with an emptyDir whose medium "
        "is Memory.",
    ),
    KnownError(
        r"system not yet initialized",
        "Fabric Manager is not running, which a host with NVSwitches needs",
        "Start nvidia-fabricmanager. Its version must equal the driver's.",
    ),
    KnownError(
        r"Cuda failure (?:2 )?'out of memory'",
        "NCCL could not allocate its buffers",
        "Leave more memory free on the GPU. NCCL cannot use what PyTorch's allocator has cached.",
    ),
    KnownError(
        r"nvls\.cc\S* .*Cuda failure|Failed to bind NVLink SHARP",
        "NVLS, which reduces inside the NVSwitches, failed to start",
        f"{_FABRIC_MANAGER} If NCCL_NVLS_ENABLE=0 avoids the error, that is the cause.",
    ),
    KnownError(
        r"MNNVL .*is available but not",
        "NVLink between hosts needs IMEX, which is not working",
        "Check nvidia-imex-ctl -N, and that /dev/nvidia-caps-imex-channels is in the container. "
        "NCCL_MNNVL_ENABLE=0 uses the network instead.",
    ),
    CANNOT_CONNECT,
    KnownError(
        r"no socket interface found",
        "NCCL found no network interface",
        "Set NCCL_SOCKET_IFNAME to an interface that exists on that host.",
    ),
    KnownError(
        r"NET/OFI .*(?:[Ii]nitializ\w+ (?:plugin )?failed|Fail\w+ (?:to )?initializ)",
        "The EFA plugin failed to start, so NCCL falls back to TCP",
        "Check that fi_info -p efa lists the cards inside the job's container, the security group, "
        "and ulimit -l. On hosts without EFA, this is expected.",
        "fallback",
    ),
    KnownError(
        r"Mismatched NCCL|NCCL version mismatch",
        "The ranks have different versions of NCCL",
        "Give all hosts the same version.",
    ),
    KnownError(
        r"NET/Socket.*message truncated|collective mismatch error",
        "A rank sent more data than its peer expected",
        "Check that the ranks pass equal sizes, and have the same NCCL_PROTO and NCCL_ALGO.",
    ),
    KnownError(
        r"Message truncated",
        "The ranks disagree while they connect, as they do with different versions of NCCL",
        "Give all hosts the same version, and check that the ranks create their groups in one "
        "order.",
    ),
    KnownError(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "Two ranks use the same GPU",
        "Call torch.cuda.set_device with LOCAL_RANK before the first collective, and start no more "
        "ranks than there are GPUs.",
    ),
    KnownError(
        r"driver version is insufficient",
        "The driver is older than this build of NCCL needs",
        "Upgrade the driver, or use a build for an older CUDA.",
    ),
    KnownError(
        r"uncorrectable (?:ECC|NVLink) error",
        "A GPU had a hardware error",
        "Look for Xid errors in the host's kernel log, and exclude the host if it happens again.",
    ),
    KnownError(
        r"NUMA auto balancing enabled",
        "NUMA balancing can make RCCL's speed vary",
        "Run sysctl kernel.numa_balancing=0.",
        "advice",
    ),
    KnownError(
        r'Missing "(?:iommu=pt|amd_iommu=on)"',
        "RCCL can hang unless the IOMMU passes addresses through",
        "Add it to the kernel's command line, unless that is the kernel's default.",
        "advice",
    ),
    KnownError(
        r"HSA_FORCE_FINE_GRAIN_PCIE=1|HSA_NO_SCRATCH_RECLAIM=1",
        "RCCL asks for a variable",
        "Set it. From ROCm 5.7, HSA_FORCE_FINE_GRAIN_PCIE is not needed.",
        "advice",
    ),
    KnownError(
        r"Connection (?:closed|reset|refused)|Broken pipe|Service thread\]|Proxy Service"
        r"|Socket recv failed"
        r"|Attempt to use communicator before|communicator encountered a fatal|Timed out waiting",
        "Another process ended or stopped answering",
        level="consequence",
    ),
)
