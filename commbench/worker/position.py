"""Tracks this rank's progress, so that a hang can be attributed to the rank that is behind."""

from typing import Any

_groups: list[Any] = []
_sync_points = _calls_before = 0


def mark_sync_point() -> None:
    """Every rank calls this at the same points, before an operation that waits for all ranks."""
    global _sync_points, _calls_before
    # Sends and receives count as calls too, so the ranks' totals diverge and must be reset.
    _sync_points, _calls_before = _sync_points + 1, _calls()


def count_calls_of(group: Any) -> None:
    # A private counter. Without it, only the sync points distinguish the ranks.
    if hasattr(group, "_get_sequence_number_for_group"):
        _groups.append(group)


def position() -> tuple[int, int]:
    """The number of sync points passed, and of calls started since the last one."""
    return _sync_points, _calls() - _calls_before


def _calls() -> int:
    return sum(int(group._get_sequence_number_for_group()) for group in _groups)
