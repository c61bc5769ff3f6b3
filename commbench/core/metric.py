"""Declares a result once: its JSON key, how it is calculated, and its column in every table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from commbench.core.caching import cached_by_class
from commbench.text.table import Column


class Metric(Column[Any]):
    """Decorates a method of a `Summary`, whose name becomes the key. The value is cached."""

    def __init__(
        self,
        title: str = "",
        width: int = 0,
        show: Callable[[Any], str] = str,
        # Whether it is None unless the case was timed and its result was right.
        timed: bool = True,
        # Whether `compare` lists it among the settings.
        names_case: bool = False,
    ) -> None:
        super().__init__(title, width, lambda row: getattr(row, self.key), show)
        self.timed, self.names_case = timed, names_case

    def __call__(self, calculate: Callable[[Any], Any]) -> Self:
        self._calculate = calculate
        return self

    def of(self, path: str) -> Metric:
        """A metric that is an attribute, as in "time.lo". It is None if any part of `path` is."""
        names = path.split(".")

        def follow(value: Any) -> Any:
            for name in names:
                value = None if value is None else getattr(value, name)
            return value

        return self(follow)

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = name

    def __get__(self, row: Any, owner: type) -> Any:
        if row is None:
            return self
        value = self._calculate(row) if row.has_times or not self.timed else None
        vars(row)[self.key] = value
        return value


def recorded(path: str) -> Metric:
    """A stored value, which every row has."""
    return Metric(timed=False).of(path)


@cached_by_class
def metrics_of(summary: type) -> dict[str, Metric]:
    members = (item for base in reversed(summary.__mro__) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, Metric)}
