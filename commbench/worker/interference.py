"""CPU time that the ranks lost: to other processes, and to a virtual machine's host."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from commbench.core.grouping import group_by
from commbench.host.machine import allowed_cores

# The kernel counts in ticks of 10 ms, which is too coarse for shorter periods.
MIN_STEAL_PROCESSOR_S, MIN_BUSY_S = 1.0, 0.25
# Time in which no process ran. Interrupts mostly carry the ranks' own traffic.
_NO_PROCESS = ("idle", "iowait", "irq", "softirq", "steal")


@dataclass(frozen=True)
class Usage:
    """What happened on one rank's cores during a period."""

    # Containers and network namespaces have host names of their own, but share the cores.
    kernel: str
    cores: Sequence[int]
    elapsed_s: float
    # The CPU time of all processes on these cores, and of this rank.
    all_s: float
    own_s: float
    # How long its threads were ready to run, but had no core.
    waiting_s: float


class InterferenceMeter:
    def __init__(self) -> None:
        self._cores = allowed_cores()
        self._machine = psutil.cpu_times()._asdict()
        self._start = self._read()

    def steal_share(self) -> float | None:
        """The stolen fraction of all cores' time since construction, or None if it is unknown."""
        spent = {name: s - self._machine[name] for name, s in psutil.cpu_times()._asdict().items()}
        total_s = sum(spent.values())
        if "steal" not in spent or total_s < MIN_STEAL_PROCESSOR_S:
            return None
        return float(max(spent["steal"], 0) / total_s)

    def usage(self) -> Usage | None:
        """Since construction. None where the kernel does not say."""
        if not (self._start and (now := self._read())):
            return None
        elapsed_s, unused_s, own_s, waiting_s = (
            b - a for a, b in zip(self._start, now, strict=True)
        )
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
        all_s = len(self._cores) * elapsed_s - unused_s
        return Usage(kernel, self._cores, elapsed_s, all_s, own_s, waiting_s)

    def _read(self) -> tuple[float, float, float, float] | None:
        waits_ns = []
        for path in Path("/proc/self/task").glob("*/schedstat"):
            # A thread may end meanwhile.
            with contextlib.suppress(OSError):
                waits_ns.append(int(path.read_text().split()[1]))
        by_core = psutil.cpu_times(percpu=True)
        if not waits_ns or max(self._cores) >= len(by_core):
            return None
        unused_s = sum(getattr(by_core[core], name) for core in self._cores for name in _NO_PROCESS)
        return time.monotonic(), unused_s, time.process_time(), sum(waits_ns) / 1e9


def busy_shares(usages: Sequence[Usage | None]) -> tuple[float, ...] | None:
    """For each rank, the fraction of the time in which other processes kept it from a core.

    Both must hold: the rank waited for a core, which it also does for its own threads and for other
    ranks; and other processes used its cores, which costs nothing while one is still free.
    """
    known = [one for one in usages if one and one.elapsed_s >= MIN_BUSY_S]
    if len(known) < len(usages):
        return None
    by_kernel = group_by(known, lambda one: one.kernel)

    def share(rank: Usage) -> float:
        sharing = (one for one in by_kernel[rank.kernel] if set(rank.cores) & set(one.cores))
        others_s = (rank.all_s - sum(one.own_s for one in sharing)) / len(rank.cores)
        return max(min(others_s, rank.waiting_s, rank.elapsed_s), 0) / rank.elapsed_s

    return tuple(map(share, known))
