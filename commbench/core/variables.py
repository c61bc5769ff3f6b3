"""Which environment variables are recorded, compared between ranks, or left to commbench."""

import re
from collections.abc import Iterable, Mapping

from commbench.core.device import GPU_VARIABLES, VISIBLE_GPUS
from commbench.core.errors import UsageError
from commbench.core.redaction import HIDDEN, redacted_value, redacted_variables

# Results get shared, so only variables that affect performance are recorded.
RECORDED = re.compile(
    r"(NCCL|RCCL|TORCH_NCCL|GLOO|TORCH_GLOO)_\w+|(OMP|MKL)_NUM_THREADS|TORCH_DISTRIBUTED_DEBUG"
    r"|OMPI_MCA_(btl|coll|pml|mtl)\w*|I_MPI_(ADJUST_\w+|FABRICS)|(UCX|FI)_\w+|XLA_FLAGS"
    rf"|{'|'.join(GPU_VARIABLES)}"
)
# A suite's variables keep their values too if they are these libraries'.
_KNOWN = re.compile(
    rf"{RECORDED.pattern}|(TORCH|TORCHINDUCTOR|PYTORCH|CUBLAS|CUDNN|OMP|KMP|MKL|MALLOC)_\w+"
)
# These are expected to differ between ranks. torchrun sets the last one itself.
_PER_RANK = re.compile(
    rf"{'|'.join(VISIBLE_GPUS)}|GLOO_SOCKET_IFNAME|NCCL_HOSTID|\w+_FILE"
    "|TORCH_NCCL_ASYNC_ERROR_HANDLING"
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# Keeps NCCL from sending through the network card of another GPU.
OWN_NIC_ONLY = {"NCCL_P2P_PXN_LEVEL": "0"}
# What a plan may set in the ranks without the user's asking.
PLANNED_VARIABLES = OWN_NIC_ONLY


def recordable(variables: Mapping[str, str]) -> dict[str, str]:
    return redacted_variables(variables, _KNOWN.fullmatch)


def recorded_values(name: str, values: Iterable[str]) -> dict[str, str]:
    """What stands for each of the values that a suite gives a variable.

    Hidden values are told apart by their order. Anything derived from a value, such as a digest,
    would let a reader check a guessed password.
    """
    shown = {value: redacted_value(name, value, bool(_KNOWN.fullmatch(name))) for value in values}
    texts = list(shown.values())
    return {
        value: f"{HIDDEN}:{number}" if texts.count(text) > 1 else text
        for number, (value, text) in enumerate(shown.items(), start=1)
    }


def hidden_names(env: Mapping[str, str]) -> list[str]:
    return [name for name, text in env.items() if text.partition(":")[0] == HIDDEN]


def performance_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return recordable({name: text for name, text in variables.items() if RECORDED.fullmatch(name)})


def comparable_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _PER_RANK.fullmatch(name)}


def check_suite_variables(variables: Mapping[str, str], local: bool) -> None:
    """Rejects variables that the plan depends on, or that would move a local run off loopback."""
    for name in variables:
        if name in THREAD_VARIABLES:
            raise UsageError(f"env.{name}: the key threads sets this.")
        if name in VISIBLE_GPUS:
            raise UsageError(f"env.{name}: set this in the shell, since it decides the ranks.")
        if local and name.endswith("_SOCKET_IFNAME"):
            raise UsageError(f"env.{name}: local ranks always use loopback; this needs a launcher.")


def env_name(env: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={text}" if text else f"{name} unset" for name, text in env.items())
