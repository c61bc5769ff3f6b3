"""Groups items by a key, keeping their order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def ranks_by(values: Sequence[Key]) -> dict[Key, list[int]]:
    """The ranks that have each value, given one value per rank."""
    return group_by(range(len(values)), values.__getitem__)
