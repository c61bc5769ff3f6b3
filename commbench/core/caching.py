"""Caches for what is calculated from records that never change."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def cached_by_class(function: Function) -> Function:
    """`cache` with the function's own signature: mypy does not take a class for hashable."""
    return cast(Function, cache(function))


def derived(function: Function) -> Function:
    """Keeps a function's value on its one argument, so that both are freed together."""
    key = f"{function.__module__}.{function.__name__}"

    @wraps(function)
    def cached(record: object) -> Any:
        if key not in vars(record):
            vars(record)[key] = function(record)
        return vars(record)[key]

    return cast(Function, cached)
