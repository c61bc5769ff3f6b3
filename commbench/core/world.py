"""The ranks of a run or a job: how many there are, and what they run on."""

from dataclasses import dataclass

from commbench.core.backends import BACKENDS
from commbench.core.device import CPU, DEVICE_ALIASES, DEVICES
from commbench.core.errors import UsageError
from commbench.core.settings import (
    BOOLEAN,
    LIST,
    WHERE,
    Setting,
    Values,
    empty_or,
    integer,
    one_of,
    stored,
)
from commbench.core.units import parse_rank_counts

# Of a log or a trace.
MAX_RANKS = 2**17


@dataclass(frozen=True)
class WorldShape:
    """What is known of any ranks, even from a trace."""

    backend: str = Setting(
        empty_or(one_of(BACKENDS)),
        "gloo or nccl; for collectives also mpi or jax. Default: nccl if each rank has a GPU.",
        panel=WHERE,
        varies_with=("device", "pin"),
    ).field()
    device: str = Setting(
        empty_or(one_of(DEVICES, DEVICE_ALIASES)),
        f"{' or '.join(DEVICES)}. Default: follows the backend.",
        panel=WHERE,
        varies_with=("backend", "pin"),
    ).field()
    world_size: int = Setting(
        Values("N", parse_rank_counts, LIST),
        "Number of local processes, or a list such as 2,4,8. Default: one per GPU if there are "
        "several, else 2. A launcher sets the number itself.",
        panel=WHERE,
        option="ranks",
        varies_with=("hosts", "size_bytes"),
    ).field()

    @property
    def on_cpu(self) -> bool:
        return self.device == CPU


@dataclass(frozen=True)
class World(WorldShape):
    """The ranks to run on."""

    pin: bool = Setting(
        BOOLEAN,
        "Pin each rank to its own cores, near its GPU, and use SCHED_BATCH. "
        "Default: on for CPU ranks.",
        panel=WHERE,
    ).field()
    threads: int = Setting(integer(most=1024), "Compute threads per rank.", 1, WHERE).field()
    #: `torchrun`, `srun`, `mpirun` or `env`. It is null if commbench started the ranks.
    launcher: str | None = stored(since=3)

    def check_can_send(self) -> None:
        if self.backend == "gloo" and not self.on_cpu:
            raise UsageError("Gloo cannot send from a GPU. Use --backend nccl, or --device cpu.")
