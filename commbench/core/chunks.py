"""Parses `--chunks`."""

import math

from commbench.core.case import Chunk
from commbench.core.errors import UsageError
from commbench.core.settings import LIST, Values
from commbench.core.units import MAX_CASES, Listed, expand_sizes, parse_size, split_list


def check_case_count(count: int) -> None:
    if count > MAX_CASES:
        raise UsageError(
            f"This sweep has too many cases: the limit is {MAX_CASES} per run. "
            "Use fewer --sizes, --chunks, links or other settings."
        )


def parse_chunks(flag: str, listed: Listed) -> list[Chunk]:
    """Sizes come first, in rising order."""
    chunks: set[Chunk] = set()
    for item in split_list(flag, listed):
        if item in ("none", "default"):
            chunks.add(item)
        elif "/" in item:
            chunks.add(tuple(parse_size(flag, part) for part in item.split("/")))
        else:
            chunks.update(expand_sizes(flag, item))
        check_case_count(len(chunks))
    return sorted(chunks, key=lambda chunk: chunk if isinstance(chunk, int) else math.inf)


CHUNKS = Values("SIZES", parse_chunks, LIST)


def powers_of_four(least: int, most: float) -> list[int]:
    return [4**power for power in range(26) if least <= 4**power <= most]
