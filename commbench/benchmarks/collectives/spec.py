"""The commands for collectives, and their sweeps over message and chunk sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from commbench.benchmarks.collectives.case import (
    ALGOS,
    BACK_TO_BACK,
    ISOLATED,
    RING,
    CollectiveCase,
    parse_compute,
)
from commbench.benchmarks.collectives.platforms import PLATFORMS
from commbench.benchmarks.collectives.rank_groups import rank_groups
from commbench.core.backends import JAX, MPI
from commbench.core.benchmark import Benchmark, Planner
from commbench.core.case import Chunk
from commbench.core.chunks import CHUNKS, check_case_count, powers_of_four
from commbench.core.collective import DTYPES, FLOAT8_TYPES, Collective
from commbench.core.collectives import COLLECTIVES
from commbench.core.device import rough_speeds
from commbench.core.errors import UsageError, check_range
from commbench.core.settings import BOOLEAN, LIST, Setting, Values
from commbench.core.units import KIB, NATIVE, parse_sizes
from commbench.text.numbers import format_bytes
from commbench.text.wording import joined

PANEL = "Collectives"
DEFAULT_SIZES, DEFAULT_OVERLAP_SIZES = "1M..256M", "64M"
MAX_CHUNKS = 65536
# NCCL is much slower on shards that are not aligned to this.
NCCL_ALIGNMENT_BYTES = 16
# Seconds of sampling per case.
SINGLE_BUDGET_S, CHUNK_SWEEP_BUDGET_S, SLOW_CASE_BUDGET_S = 1.0, 1.8, 3.0

SIZES = Values("SIZES", parse_sizes, LIST)
OPTIONS = {
    "sizes": Setting(
        SIZES,
        "Message sizes: 4K,1.5M or 1M..256M (doubling), 1M..256M:x4, 1M..8M:+1M. "
        f"Default: {DEFAULT_SIZES}, or {DEFAULT_OVERLAP_SIZES} with --overlap. "
        "nccl-tests' -b, -e, -f and -i also work, as do its -n, -w, -d, -o and -r.",
    ),
    "chunks": Setting(
        CHUNKS,
        "Chunk sizes, each tried on every message it fits; none is the whole message. "
        "Default: every message whole, then a sweep of the largest.",
    ),
    "overlap": Setting(
        BOOLEAN,
        "Produce the chunks with a fixed amount of compute, send each when it is ready, and "
        "measure how much of the transfer is hidden.",
        False,
    ),
}


class CollectivePlanner(Planner[CollectiveCase]):
    @property
    def emulates_link(self) -> bool:
        return bool(self.options["overlap"])

    @property
    def default_mode(self) -> str:
        is_like_nccl_tests = self.world.backend == "nccl" and not self.options["overlap"]
        return BACK_TO_BACK if is_like_nccl_tests else ISOLATED

    def template(self, link: str, **settings: Any) -> CollectiveCase:
        return super().template(link, mode=self.options["mode"] or self.default_mode, **settings)

    def prepare(self) -> None:
        options = self.options
        if options["overlap"]:
            options["compute"] = "1x" if options["compute"] is None else options["compute"]
            parse_compute(options["compute"])
        elif options["compute"] is not None:
            raise UsageError("--compute sets the work for --overlap; add --overlap.")
        if options["op"] == "avg" and not DTYPES[options["dtype"]].floating:
            raise UsageError(f"--op avg needs a floating-point --dtype, not {options['dtype']}.")
        for chunk in options["chunks"] or ():
            _check_chunk(chunk)

    def sweeps(self, link: str) -> Iterator[Sequence[CollectiveCase]]:
        algos = [algo for algo in ALGOS if algo in self.options["algo"]]
        for groups in self.options["groups"]:
            ranks = len(rank_groups(groups, self.hosts)[0])
            check_range("--root", self.options["root"], 0, ranks - 1)
            template = self.template(link, groups=groups, group_size=ranks if groups else None)
            for algo in algos:
                self.check_supported(replace(template, algo=algo))
            for sweep in self.size_sweeps(template):
                # Algorithms are interleaved in the same rounds, as chunk sizes are.
                yield [replace(case, algo=algo) for algo in algos for case in sweep]

    def size_sweeps(self, template: CollectiveCase) -> Iterator[list[CollectiveCase]]:
        """For each message size, a case for each chunk size that fits it."""
        unit_bytes = DTYPES[str(template.dtype)].size_bytes
        purpose = "every rank has whole elements"
        if template.collective.sharded:
            if self.world.backend == "nccl":
                unit_bytes = NCCL_ALIGNMENT_BYTES
                purpose = f"each rank's shard is a multiple of {unit_bytes} bytes, as in nccl-tests"
            unit_bytes *= template.ranks_in(self.world.world_size)

        def real(size_bytes: int) -> int:
            return max(size_bytes // unit_bytes, 1) * unit_bytes

        default = DEFAULT_OVERLAP_SIZES if template.compute else DEFAULT_SIZES
        requested = self.options["sizes"] or parse_sizes("--sizes", default)
        if requested[0] == 0:
            raise UsageError("--sizes: a message needs at least 1 byte; 0 is not a size.")
        check_case_count(len(requested))
        chunks = self.options["chunks"]
        fixed = [chunk for chunk in chunks or () if isinstance(chunk, int)]
        if any(real(size) != size for size in (*requested, *fixed)):
            self.notes.append(
                f"Sizes are rounded to a multiple of {unit_bytes} bytes, so that {purpose}. "
                "Results record the real sizes."
            )
        sizes, left_out = {real(size): size for size in requested}, []
        for size, asked in sizes.items():
            wanted = chunks or [*(_default_chunks(asked) if asked == requested[-1] else []), "none"]
            rounded = dict.fromkeys(real(c) if isinstance(c, int) else c for c in wanted)
            if fitting := [c for c in rounded if not isinstance(c, int) or c <= size]:
                _check_chunk_count(size, fitting[0])
                yield list(map(template.sized(size, asked, self.world.backend).chunked, fitting))
            else:
                left_out.append(size)
        if len(left_out) == len(sizes):
            raise UsageError(
                f"--chunks: every chunk size is larger than the largest message "
                f"({format_bytes(max(sizes))}). Use smaller chunks, or none for the whole message."
            )
        if too_large := [chunk for chunk in fixed if real(chunk) > max(sizes)]:
            self.notes.append(f"Chunks of {format_bytes(too_large[0])} or more fit no message.")
        if left_out:
            self.notes.append(
                f"No chunk size fits messages of {format_bytes(left_out[-1])} or less, so they are "
                "skipped. Add none to --chunks to time them whole."
            )

    def check_supported(self, case: CollectiveCase) -> None:
        collective, backend = case.collective, self.world.backend
        if collective.point_to_point and self.world.world_size == 1:
            raise UsageError(f"{case.benchmark} needs 2 ranks or more.")
        if collective.point_to_point or case.algo == RING:
            self.world.check_can_send()
        if case.algo == RING and case.compute:
            raise UsageError(
                "--algo ring makes progress only while it is awaited, so it cannot be used with "
                "--overlap."
            )
        if case.dtype in FLOAT8_TYPES:
            _check_float8(case, backend)
        if backend == MPI and case.algo == NATIVE:
            if not collective.mpi:
                raise UsageError(f"--backend mpi does not support {case.benchmark}.")
            if case.op == "avg":
                raise UsageError("--op avg: MPI has no average. Use sum.")
            if case.op and case.dtype in ("float16", "bfloat16"):
                raise UsageError(
                    f"--dtype {case.dtype}: MPI cannot reduce it. Use float32, or --algo ring."
                )
        if backend == JAX:
            _check_xla(case)

    def round_s(self, case: CollectiveCase) -> float:
        chunks = case.size_bytes / case.chunk_bytes if case.chunk_bytes else 1
        time_s = self.transfer_s(case, chunks)
        if case.compute:
            time_s = 1.5 * time_s + 2 * case.work_s(time_s, rough_speeds(self.world.device)[1])
        return case.ops_per_sample * time_s

    def budget_s(self, cases: Sequence[CollectiveCase], round_s: float) -> float:
        if cases[0].compute or cases[0].emulated:
            return SLOW_CASE_BUDGET_S * len(cases)
        return SINGLE_BUDGET_S if len(cases) == 1 else CHUNK_SWEEP_BUDGET_S * len(cases)

    def least_sample_s(self, case: CollectiveCase) -> float:
        wire_s = super().least_sample_s(case)
        # No device reaches 10^16 FLOP/s.
        return case.ops_per_sample * max(wire_s, case.work_s(wire_s, 1e16))


def _check_float8(case: CollectiveCase, backend: str) -> None:
    if backend != "nccl":
        raise UsageError(f"--dtype {case.dtype}: only NCCL has it. uint8 sends the same bytes.")
    if case.op and case.algo == RING:
        raise UsageError(f"--algo ring cannot reduce {case.dtype}, because PyTorch cannot add it.")
    if case.op == "avg":
        raise UsageError(f"--op avg: {case.dtype} has too few digits to check the result. Use sum.")


def _check_xla(case: CollectiveCase) -> None:
    ops = case.collective.xla
    if not ops or case.benchmark not in COLLECTIVES:
        supported = ", ".join(name for name, one in COLLECTIVES.items() if one.xla)
        raise UsageError(f"--backend jax: XLA has no {case.benchmark}. It has {supported}.")
    if case.op not in ops:
        raise UsageError(f"--op {case.op}: XLA's {case.benchmark} has only {joined(*ops)}.")
    asked = {"--algo ring": case.algo == RING, "--overlap": case.compute, "--groups": case.groups}
    for flag in filter(asked.get, asked):
        raise UsageError(f"{flag} does not work with --backend jax.")


def _check_chunk(chunk: Chunk) -> None:
    if isinstance(chunk, tuple):
        raise UsageError("--chunks: sizes joined by / are uneven bucket caps, for DDP only.")
    if meaning := {"default": "PyTorch's own bucketing", 0: "one bucket per tensor"}.get(chunk):
        raise UsageError(
            f"--chunks {chunk} means {meaning}, so only ddp-step takes it. "
            "Give a size above 0, or none for the whole message."
        )


def _check_chunk_count(size_bytes: int, chunk: Chunk) -> None:
    if isinstance(chunk, int) and size_bytes > chunk * MAX_CHUNKS:
        raise UsageError(
            f"--chunks: {format_bytes(chunk)} splits {format_bytes(size_bytes)} into "
            f"{math.ceil(size_bytes / chunk):,} chunks; the limit is {MAX_CHUNKS} per message."
        )


def _default_chunks(size_bytes: int) -> list[int]:
    """The five largest powers of four that split the message in two or more."""
    return powers_of_four(min(16 * KIB, max(size_bytes // 64, 256)), size_bytes / 2)[-5:]


def missing_flags(collective: Collective) -> dict[str, str]:
    reasons = {
        "op": None if collective.reduces else "reduces nothing",
        "root": None if collective.rooted else "has no root",
        "algo": None if collective.has_ring else "has only the library's own algorithm",
    }
    return {name: reason for name, reason in reasons.items() if reason}


BENCHMARKS = [
    Benchmark(
        name=collective.name,
        help=collective.help,
        panel=PANEL,
        case=CollectiveCase,
        planner=CollectivePlanner,
        options=OPTIONS,
        without=missing_flags(collective),
        aliases=collective.aliases,
        platforms=[one for one in PLATFORMS if one.collective == collective.name],
    )
    for collective in COLLECTIVES.values()
]
