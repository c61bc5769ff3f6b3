"""Turns options into groups of cases, for the collectives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from commbench.benchmarks.pairs.spec import LATENCY_BYTES, parse_between, round_count
from commbench.core.backends import check_supported, parse_algos
from commbench.core.chunks import Sweep, check_case_count, parse_chunks, powers_of_four
from commbench.core.collectives import (
    BARRIER,
    COLLECTIVES,
    DTYPE_SPELLINGS,
    DTYPES,
    MODES,
    OPS,
    PAIRS,
)
from commbench.core.errors import UsageError, check_range, choose
from commbench.core.options import CollectiveOptions
from commbench.core.plan import Case, Chunk, World
from commbench.core.rank_groups import parse_groups, rank_groups
from commbench.core.units import KIB, MIB, NATIVE, Listed, format_bytes, parse_compute, parse_sizes

DEFAULT_SIZES = "1M..256M"
DEFAULT_OVERLAP_SIZES = "64M"
MAX_CHUNKS = 65536


def collective_sweeps(
    benchmark: str,
    options: CollectiveOptions,
    world: World,
    hosts: Sequence[str],
    links: list[str],
    notes: list[str],
) -> list[Sweep]:
    algos = parse_algos(options.algo)
    sweeps: list[Sweep] = []
    for groups in parse_groups(options.groups):
        ranks = len(rank_groups(groups, hosts)[0])
        template = _collective_template(benchmark, options, ranks)
        template = replace(template, groups=groups, group_size=ranks if groups else None)
        for algo in algos:
            check_supported(replace(template, algo=algo), world)
        if benchmark == BARRIER:
            sweeps.append((_sized(template, 0, None),))
        else:
            # Algorithms take turns in the same rounds, as chunk sizes do.
            sweeps += [
                tuple(replace(case, algo=algo) for algo in algos for case in sweep)
                for sweep in _size_sweeps(template, options, ranks, notes)
            ]
        check_case_count(len(links) * sum(map(len, sweeps)))
    return [tuple(replace(case, link=link) for case in sweep) for link in links for sweep in sweeps]


def pair_sweeps(
    options: CollectiveOptions,
    world: World,
    hosts: Sequence[str],
    links: list[str],
    notes: list[str],
) -> list[Sweep]:
    between = parse_between(options.between, hosts)
    template = replace(_collective_template(PAIRS, options, 2), between=between, group_size=2)
    check_supported(template, world)
    usual = "8,16M" if world.device == "cpu" else "8,256M"
    whole = replace(options, sizes=usual if options.sizes is None else options.sizes, chunks="none")
    cases = [case for (case,) in _size_sweeps(template, whole, 2, notes)]
    rounds = round_count(between, hosts)
    check_case_count(len(links) * rounds * len(cases))
    return [
        (replace(_as_latency(case), link=link, pair_round=number),)
        for link in links
        for number in range(rounds)
        for case in cases
    ]


def _as_latency(case: Case) -> Case:
    """After a barrier, the time of one small message would be the barrier's skew."""
    if case.size_bytes > LATENCY_BYTES:
        return case
    return _sized(replace(case, mode="back-to-back"), case.size_bytes, case.requested_bytes)


def _sized(template: Case, size_bytes: int, requested_bytes: int | None) -> Case:
    whole = replace(template, size_bytes=size_bytes, requested_bytes=requested_bytes)
    if whole.mode != "back-to-back":
        return whole
    # nccl-tests' 20 operations, and fewer where each takes long.
    return replace(whole, ops_per_sample=min(max(128 * MIB // max(size_bytes, 1), 3), 20))


def _size_sweeps(
    template: Case, options: CollectiveOptions, ranks: int, notes: list[str]
) -> list[Sweep]:
    unit_bytes = DTYPES[str(template.dtype)].size_bytes
    if COLLECTIVES[template.benchmark].sharded:
        unit_bytes *= ranks

    def real(size_bytes: int) -> int:
        return max(size_bytes // unit_bytes, 1) * unit_bytes

    default_sizes = DEFAULT_OVERLAP_SIZES if options.overlap else DEFAULT_SIZES
    requested = parse_sizes("--sizes", default_sizes if options.sizes is None else options.sizes)
    if requested[0] == 0:
        raise UsageError("--sizes: a message needs at least 1 byte; 0 is not a size.")
    check_case_count(len(requested))
    chunks = None if options.chunks is None else _parse_collective_chunks(options.chunks)
    asked_for = [*requested, *(chunk for chunk in chunks or () if isinstance(chunk, int))]
    if any(real(size) != size for size in asked_for):
        notes.append(
            f"Sizes are rounded to a multiple of {unit_bytes} bytes, to hold whole elements "
            "on every rank. Results record the real sizes."
        )

    sweeps, left_out = [], []
    sizes = {real(size): size for size in requested}
    for size, asked in sizes.items():
        if chunks is None:
            wanted = [*(_default_chunks(asked) if asked == requested[-1] else []), "none"]
        else:
            wanted = chunks
        rounded = dict.fromkeys(real(c) if isinstance(c, int) else c for c in wanted)
        fitting = [chunk for chunk in rounded if not isinstance(chunk, int) or chunk <= size]
        if not fitting:
            left_out.append(size)
            continue
        _check_chunk_count(size, fitting[0])
        whole = _sized(template, size, asked)
        sweeps.append(tuple(whole.chunked(chunk) for chunk in fitting))
        check_case_count(sum(map(len, sweeps)))
    if not sweeps:
        raise UsageError(
            f"--chunks: every chunk size is larger than the largest message "
            f"({format_bytes(max(sizes))}). Use smaller chunks, or none for the whole message."
        )
    if too_large := [c for c in chunks or () if isinstance(c, int) and real(c) > max(sizes)]:
        notes.append(f"Chunks of {format_bytes(too_large[0])} or more fit no message.")
    if left_out:
        notes.append(
            f"No chunk size fits messages of {format_bytes(left_out[-1])} or less, so they are "
            "left out. Add none to --chunks to time them whole."
        )
    return sweeps


def _collective_template(benchmark: str, options: CollectiveOptions, ranks: int) -> Case:
    mode = choose("--mode", options.mode, MODES)
    if benchmark == BARRIER:
        return Case(benchmark, NATIVE, 0, None, mode=mode)
    collective = COLLECTIVES[benchmark]
    dtype = choose("--dtype", options.dtype, DTYPES, DTYPE_SPELLINGS)
    op = root = compute = None
    if collective.reduces:
        given = "sum" if options.op is None else options.op
        op = choose("--op", given, OPS, {"product": "prod", "mean": "avg"})
        if op == "avg" and not DTYPES[dtype].floating:
            raise UsageError(f"--op avg needs a floating-point --dtype, not {dtype}.")
    if collective.rooted:
        root = options.root or 0
        check_range("--root", root, 0, ranks - 1)
    if options.overlap:
        compute = "1x" if options.compute is None else options.compute.lower().replace(" ", "")
        parse_compute(compute)
    elif options.compute is not None:
        raise UsageError("--compute sets the work of --overlap; add --overlap.")
    return Case(benchmark, NATIVE, 0, dtype, op=op, root=root, mode=mode, compute=compute)


def _parse_collective_chunks(listed: Listed) -> list[Chunk]:
    chunks = parse_chunks(listed)
    if any(isinstance(chunk, tuple) for chunk in chunks):
        raise UsageError("--chunks: sizes joined by / are uneven bucket caps, for DDP alone.")
    for chunk, meaning in (("default", "PyTorch's own bucketing"), (0, "one bucket per tensor")):
        if chunk in chunks:
            raise UsageError(
                f"--chunks {chunk} means {meaning}, so only ddp-step takes it. "
                "Give a size above 0, or none for the whole message."
            )
    return chunks


def _check_chunk_count(size_bytes: int, chunk: Chunk) -> None:
    if isinstance(chunk, int) and size_bytes > chunk * MAX_CHUNKS:
        raise UsageError(
            f"--chunks: {format_bytes(chunk)} cuts {format_bytes(size_bytes)} into "
            f"{math.ceil(size_bytes / chunk):,} chunks; the limit is {MAX_CHUNKS} a message."
        )


def _default_chunks(size_bytes: int) -> list[Chunk]:
    """The five largest powers of four that cut the message in two or more."""
    sizes = powers_of_four(min(16 * KIB, max(size_bytes // 64, 256)), size_bytes / 2)
    return [*sizes[-5:]]
