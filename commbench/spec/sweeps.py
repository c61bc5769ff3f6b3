"""Turns options into groups of cases, for the collectives and for the DDP step."""

from __future__ import annotations

import math
from dataclasses import replace

from commbench.spec.collectives import COLLECTIVES, DTYPE_SPELLINGS, DTYPES, MODES, OPS
from commbench.spec.errors import UsageError, check_range, choose
from commbench.spec.models import MODELS, PRECISIONS, Transformer
from commbench.spec.options import CollectiveOptions, StepOptions
from commbench.spec.plan import DDP_STEP, DEFAULT_BUCKET_BYTES, Case, World
from commbench.spec.units import (
    KIB,
    MAX_CASES,
    MIB,
    NATIVE,
    Listed,
    expand_sizes,
    format_bytes,
    parse_compute,
    parse_sizes,
    split_list,
)

DEFAULT_SIZES = "1M..256M"
DEFAULT_OVERLAP_SIZES = "64M"
MAX_CHUNKS = 65536

# A size in bytes, or "none" or "default".
Chunk = int | str
Sweep = tuple[Case, ...]


def check_case_count(count: int) -> None:
    if count > MAX_CASES:
        raise UsageError(
            f"This sweep has too many cases: the limit is {MAX_CASES} a run. "
            "Use fewer --sizes, --chunks or links."
        )


def collective_sweeps(
    benchmark: str, options: CollectiveOptions, world: World, links: list[str], notes: list[str]
) -> list[Sweep]:
    template = _collective_template(benchmark, options, world)
    unit_bytes = DTYPES[template.dtype].size_bytes
    if COLLECTIVES[benchmark].sharded:
        unit_bytes *= world.world_size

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
        fitting = [chunk for chunk in rounded if isinstance(chunk, str) or chunk <= size]
        if not fitting:
            left_out.append(size)
            continue
        _check_chunk_count(size, fitting[0])
        whole = replace(template, size_bytes=size, requested_bytes=asked)
        if whole.mode == "back-to-back":
            # nccl-tests' 20 operations, and fewer where each takes long.
            whole = replace(whole, ops_per_sample=min(max(128 * MIB // size, 3), 20))
        sweeps.append(tuple(_chunked(whole, chunk) for chunk in fitting))
        check_case_count(len(links) * sum(map(len, sweeps)))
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
    return [tuple(replace(case, link=link) for case in sweep) for link in links for sweep in sweeps]


def _collective_template(benchmark: str, options: CollectiveOptions, world: World) -> Case:
    collective = COLLECTIVES[benchmark]
    dtype = choose("--dtype", options.dtype, DTYPES, DTYPE_SPELLINGS)
    op = root = compute = None
    if collective.reduces:
        given = "sum" if options.op is None else options.op
        op = choose("--op", given, OPS, {"product": "prod", "mean": "avg"})
        if op == "avg" and not DTYPES[dtype].floating:
            raise UsageError(f"--op avg needs a floating-point --dtype, not {dtype}.")
    elif options.op is not None:
        raise UsageError(f"--op does not apply to {benchmark}, which reduces nothing.")
    if collective.rooted:
        root = options.root or 0
        check_range("--root", root, 0, world.world_size - 1)
    elif options.root is not None:
        raise UsageError(f"--root does not apply to {benchmark}, which has no root.")
    if options.overlap:
        compute = "1x" if options.compute is None else options.compute.lower().replace(" ", "")
        parse_compute(compute)
    elif options.compute is not None:
        raise UsageError("--compute sets the work of --overlap; add --overlap.")
    mode = choose("--mode", options.mode, MODES)
    return Case(benchmark, NATIVE, 0, dtype, op=op, root=root, mode=mode, compute=compute)


def _parse_chunks(listed: Listed) -> list[Chunk]:
    """Chunk sizes in rising order, with the whole message last."""
    chunks: set[Chunk] = set()
    for item in split_list("--chunks", listed):
        chunks.update([item] if item in ("none", "default") else expand_sizes("--chunks", item))
        check_case_count(len(chunks))
    order = {"default": DEFAULT_BUCKET_BYTES + 0.5, "none": math.inf}
    return sorted(chunks, key=lambda chunk: order[chunk] if isinstance(chunk, str) else chunk)


def _parse_collective_chunks(listed: Listed) -> list[Chunk]:
    chunks = _parse_chunks(listed)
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


def _powers_of_four(least: int, most: float) -> list[int]:
    return [4**power for power in range(26) if least <= 4**power <= most]


def _default_chunks(size_bytes: int) -> list[Chunk]:
    """The five largest powers of four that cut the message in two or more."""
    sizes = _powers_of_four(min(16 * KIB, max(size_bytes // 64, 256)), size_bytes / 2)
    return [*sizes[-5:]]


def _chunked(whole: Case, chunk: Chunk) -> Case:
    if isinstance(chunk, str):
        return replace(whole, chunking=chunk)
    return replace(whole, chunking="fixed", chunk_bytes=chunk)


def step_sweeps(
    options: StepOptions, world: World, links: list[str], cores: int, notes: list[str]
) -> list[Sweep]:
    template = _step_template(options, world)
    given = None if options.chunks is None else _parse_chunks(options.chunks)
    if given and (small := [cap for cap in given if isinstance(cap, int) and 0 < cap < KIB]):
        notes.append(
            f"--chunks {small[-1]} means {small[-1]} bytes. "
            f"For bucket_cap_mb={small[-1]}, write {small[-1]}M."
        )
    cores_full = world.device == "cpu" and world.world_size * world.threads >= cores
    sweeps = []
    for link in links:
        caps = given or _default_caps(template.size_bytes)
        if not given and link == NATIVE and len(links) > 1 and cores_full:
            # With no core to spare nothing overlaps here, so the time goes to the other links.
            caps = _parse_chunks([0, "default", _single_cap(template.size_bytes)])
        sweeps.append(tuple(_chunked(replace(template, link=link), cap) for cap in caps))
    check_case_count(sum(map(len, sweeps)))
    return sweeps


def _step_template(options: StepOptions, world: World) -> Case:
    name = choose("--model", options.model, MODELS)
    model = MODELS[name]
    on_cpu = world.device == "cpu"
    check_range("--batch", options.batch, 1, 10**6)
    check_range("--global-batch", options.global_batch, 1, 10**6)
    batch = options.batch or (model.cpu_batch if on_cpu else model.gpu_batch)
    if options.global_batch is not None:
        if options.batch is not None:
            raise UsageError("Give --batch (a rank) or --global-batch (all ranks), not both.")
        batch, rest = divmod(options.global_batch, world.world_size)
        if rest:
            raise UsageError(
                f"--global-batch {options.global_batch} does not divide by "
                f"{world.world_size} ranks."
            )
    seq = None
    if isinstance(model, Transformer):
        check_range(f"--seq of {name}", options.seq, 1, model.positions)
        seq = options.seq or (model.cpu_seq if on_cpu else model.gpu_seq)
    elif options.seq is not None:
        raise UsageError(f"--seq does not apply to {name}, which takes images.")
    return Case(
        DDP_STEP,
        NATIVE,
        size_bytes=4 * model.params,
        dtype="float32",
        model=name,
        batch=batch,
        seq=seq,
        precision=choose("--precision", options.precision, PRECISIONS, DTYPE_SPELLINGS),
        optimizer="sgd",
    )


def _single_cap(gradient_bytes: int) -> int:
    return 1 << gradient_bytes.bit_length()


def _default_caps(gradient_bytes: int) -> list[Chunk]:
    """One bucket per tensor, three caps between, PyTorch's default, and a single bucket."""
    between = [
        cap
        for cap in _powers_of_four(KIB, gradient_bytes / 2)
        if not DEFAULT_BUCKET_BYTES / 2 < cap < DEFAULT_BUCKET_BYTES * 2
    ]
    return _parse_chunks([0, *between[-3:], "default", _single_cap(gradient_bytes)])
