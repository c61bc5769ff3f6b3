"""How far this rank has come, so that a hang can be laid at the door of the one that is behind."""

from __future__ import annotations

from typing import Any

_milestones = 0
_groups: list[Any] = []


def pass_milestone() -> None:
    """Every rank calls this at the same points, before something that waits for all."""
    global _milestones
    _milestones += 1


def count_calls_of(group: Any) -> None:
    # A private counter; without it, only the milestones tell ranks apart.
    if hasattr(group, "_get_sequence_number_for_group"):
        _groups.append(group)


def position() -> int:
    return _milestones + sum(int(group._get_sequence_number_for_group()) for group in _groups)
