"""DDP's bucket caps: their flags, their names, and the argument that gives each."""

import math
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from commbench.core.case import Case, Chunk, Facts
from commbench.core.chunks import CHUNKS, parse_chunks
from commbench.core.errors import UsageError
from commbench.core.settings import FLOAT_LIST, Setting, Values
from commbench.core.units import KIB, MIB, Listed, split_list
from commbench.text.numbers import format_bytes

DEFAULT_FIRST_BUCKET_BYTES, DEFAULT_BUCKET_BYTES = MIB, 25 * MIB
# Gives one bucket per tensor, as 0 would; but torch 2.11 refuses 0.
ONE_BYTE_CAP_MB = 1e-6
# How many caps `tune` times in addition to the one in use.
TUNE_PICKS = 3


@dataclass(frozen=True, kw_only=True)
class BucketCase(Case):
    """A case whose chunks are DDP's buckets."""

    axis_title, axis_label = "cap", "bucket size"

    @property
    def bucket_cap_mb(self) -> float | tuple[float, ...] | None:
        return bucket_cap_mb(self.chunk, self.size_bytes)

    @property
    def nominal_chunk_bytes(self) -> int:
        return largest_cap_bytes(self.chunk, self.size_bytes)

    @property
    def is_baseline(self) -> bool:
        return self.chunking == "default"

    def transfer_key(self, facts: Facts) -> Hashable:
        return facts.transfer_bytes

    @property
    def variant(self) -> str:
        if self.chunk_bytes is None:
            return "single" if self.chunking == "none" else self.chunking
        return _size_name(self.chunk_bytes)

    @property
    def variant_name(self) -> str:
        return cap_name(self.chunk)


def bucket_cap_mb(cap: Chunk, gradient_bytes: int) -> float | tuple[float, ...] | None:
    """The argument to DistributedDataParallel."""
    if isinstance(cap, str):
        return None if cap == "default" else float(gradient_bytes // MIB + 1)
    return tuple(map(_cap_mb, cap)) if isinstance(cap, tuple) else _cap_mb(cap)


def cap_argument(cap: Chunk, gradient_bytes: int) -> str | None:
    """None for the default."""
    if isinstance(value := bucket_cap_mb(cap, gradient_bytes), tuple):
        return f"bucket_cap_mb_list=[{', '.join(map(megabytes, value))}]"
    return None if value is None else f"bucket_cap_mb={megabytes(value)}"


def cap_setting(cap: Chunk, gradient_bytes: int) -> str:
    return cap_argument(cap, gradient_bytes) or "PyTorch's default buckets"


def largest_cap_bytes(cap: Chunk, gradient_bytes: int) -> int:
    if isinstance(cap, str):
        return DEFAULT_BUCKET_BYTES if cap == "default" else gradient_bytes
    return max(cap) if isinstance(cap, tuple) else cap


def cap_name(cap: Chunk) -> str:
    if isinstance(cap, tuple):
        return f"caps {'/'.join(megabytes(_cap_mb(one)) for one in cap)} MiB"
    if isinstance(cap, str):
        return "default buckets" if cap == "default" else "single bucket"
    return f"cap {_size_name(cap)}"


def _size_name(cap_bytes: int) -> str:
    # A cap that was given as 2.4M is shown that way, and not as its rounded bytes.
    if cap_bytes % KIB and len(text := megabytes(_cap_mb(cap_bytes))) <= 5:
        return f"{text} MiB"
    return format_bytes(cap_bytes) if cap_bytes else "0"


def _cap_mb(cap_bytes: int) -> float:
    """A number that DDP turns back into `cap_bytes`: 0.1 for what 0.1M was rounded to."""
    if cap_bytes % KIB == 0:
        return cap_bytes / MIB or ONE_BYTE_CAP_MB
    rounded = (round((cap_bytes + 0.5) / MIB, digits) for digits in range(8))
    return next((mb for mb in rounded if int(mb * MIB) == cap_bytes), cap_bytes / MIB)


def megabytes(cap_mb: float) -> str:
    return f"{Decimal(repr(cap_mb)).normalize():f}"


def cap_order(cap: Chunk) -> tuple[float, ...]:
    """Rising sizes, then a single bucket, then uneven caps."""
    if isinstance(cap, str):
        return (DEFAULT_BUCKET_BYTES + 0.5,) if cap == "default" else (math.inf,)
    return (math.inf, *cap) if isinstance(cap, tuple) else (cap,)


def given_caps(options: Mapping[str, Any]) -> list[Chunk]:
    if options["chunks"] and options["bucket_cap_mb"]:
        raise UsageError("Give --chunks or --bucket-cap-mb, not both.")
    return options["chunks"] or options["bucket_cap_mb"] or []


def _parse_caps_mb(flag: str, listed: Listed) -> list[Chunk]:
    # A number with no unit after it, unless it is a range's factor.
    bare = re.compile(r"(?:^|(?<=[/+])|(?<=\.\.))\s*([0-9]*\.?[0-9]+)\s*(?=$|/|:|\.\.)")
    return parse_chunks(flag, [bare.sub(r"\1m", item) for item in split_list(flag, listed)])


CAPS = Setting(
    CHUNKS,
    "Bucket caps, as in 0,1M..64M:x4,default. 0 is one bucket per tensor, none a single bucket, "
    "default PyTorch's own bucketing, 1M/8M/32M uneven caps. Default: a sweep from 0 to a single "
    "bucket.",
)
BUCKET_CAP_MB = Setting(
    Values("MIB", _parse_caps_mb, FLOAT_LIST),
    "The same as --chunks, but a bare number is in MiB, as in PyTorch: 5,25.",
    alternative_to="chunks",
)
TUNE_CAPS = {
    "chunks": replace(
        CAPS, help="Bucket caps to time in addition to tune's own picks, as in 5M,100M."
    ),
    "bucket_cap_mb": BUCKET_CAP_MB,
}
