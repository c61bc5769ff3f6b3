"""How far this rank has come, so that a hang can be laid at the door of the one that is behind."""

from __future__ import annotations

from typing import Any

_groups: list[Any] = []
_sync_points = _calls_before = 0


def mark_sync_point() -> None:
    """Every rank calls this at the same points, before something that waits for all."""
    global _sync_points, _calls_before
    # Sends and receives count as calls too, so ranks' totals drift apart.
    _sync_points, _calls_before = _sync_points + 1, _calls()


def count_calls_of(group: Any) -> None:
    # A private counter; without it, only the milestones tell ranks apart.
    if hasattr(group, "_get_sequence_number_for_group"):
        _groups.append(group)


def position() -> tuple[int, int]:
    """The milestones passed, and the calls begun since the last."""
    return _sync_points, _calls() - _calls_before


def _calls() -> int:
    return sum(int(group._get_sequence_number_for_group()) for group in _groups)
