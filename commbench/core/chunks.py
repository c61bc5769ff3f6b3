"""Reads `--chunks`, for collectives and training steps alike."""

from __future__ import annotations

import math
from collections.abc import Iterable

from commbench.core.errors import UsageError
from commbench.core.plan import DEFAULT_BUCKET_BYTES, Case, Chunk
from commbench.core.units import MAX_CASES, Listed, expand_sizes, parse_size, split_list

# Cases that differ only in chunking or algorithm.
Sweep = tuple[Case, ...]


def check_case_count(count: int) -> None:
    if count > MAX_CASES:
        raise UsageError(
            f"This sweep has too many cases: the limit is {MAX_CASES} a run. "
            "Use fewer --sizes, --chunks, links or other settings."
        )


def parse_chunks(listed: Listed) -> list[Chunk]:
    chunks: set[Chunk] = set()
    for item in split_list("--chunks", listed):
        if item in ("none", "default"):
            chunks.add(item)
        elif "/" in item:
            chunks.add(tuple(parse_size("--chunks", part) for part in item.split("/")))
        else:
            chunks.update(expand_sizes("--chunks", item))
        check_case_count(len(chunks))
    return in_order(chunks)


def in_order(chunks: Iterable[Chunk]) -> list[Chunk]:
    return sorted(set(chunks), key=chunk_order)


def chunk_order(chunk: Chunk) -> tuple[float, ...]:
    """Rising sizes, then the whole message, then uneven caps."""
    if isinstance(chunk, str):
        return (DEFAULT_BUCKET_BYTES + 0.5,) if chunk == "default" else (math.inf,)
    return (math.inf, *chunk) if isinstance(chunk, tuple) else (chunk,)


def powers_of_four(least: int, most: float) -> list[int]:
    return [4**power for power in range(26) if least <= 4**power <= most]
