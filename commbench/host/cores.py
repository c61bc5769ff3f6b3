"""Divides a host's CPU cores among its ranks."""

from collections.abc import Collection, Sequence
from pathlib import Path


def core_share(cores: Collection[int], index: int, ranks: int, threads: int) -> Sequence[int]:
    """An equal share of `cores`. None if there are too few, so that the kernel schedules freely."""
    count = len(cores) // ranks
    return sorted(cores, key=_physical_order)[index * count :][:count] if count >= threads else ()


def _physical_order(core: int) -> tuple[int, int, int]:
    """Keeps the hardware threads of a core, and the cores of a socket, with one rank."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        package, physical = ((topology / n).read_text() for n in ("physical_package_id", "core_id"))
        return int(package), int(physical), core
    except (OSError, ValueError):
        return 0, 0, core
