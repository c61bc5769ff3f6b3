"""Turns options into groups of cases, for the ways to split a step other than DDP's."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from commbench.benchmarks.steps.spec import Kind, StepRequest
from commbench.core.chunks import Sweep, check_case_count, parse_chunks, powers_of_four
from commbench.core.errors import UsageError, check_range, flag_of
from commbench.core.knobs import INTERLEAVED, SCHEDULES, SHARDINGS, knob_values
from commbench.core.machine import torch_release
from commbench.core.models import RECOMMENDER, ModelProfile, Recommender, Transformer, known_shape
from commbench.core.options import EmbeddingOptions, FsdpOptions, Options3d, ServerOptions
from commbench.core.plan import Case
from commbench.core.text import counted
from commbench.core.units import KIB, format_bytes
from commbench.planning.world import rough_speeds

LEAST_TORCH = (2, 11)
MAX_SERVER_CHUNKS = 4096
# As many as the Criteo click logs have categorical features.
DEFAULT_TABLES = 26


class StrategyRequest(StepRequest[Kind]):
    def check(self) -> None:
        if (found := torch_release()) and found < LEAST_TORCH:
            least, installed = (".".join(map(str, one)) for one in (LEAST_TORCH, found))
            raise UsageError(f"{self.benchmark} needs torch {least} or later, not {installed}.")

    @abstractmethod
    def contenders(
        self, model: ModelProfile, batch: int | None, knobs: dict[str, Any], notes: list[str]
    ) -> list[Case]:
        """The cases that take turns under one setting of the knobs."""

    def sweeps(self, model: ModelProfile, cores_full: bool, notes: list[str]) -> list[Sweep]:
        notes += model.notes
        sweeps = [
            self.contenders(model, batch, {"optimizer": "sgd"} | knobs, notes)
            for knobs, batch in zip(self.settings, self.batches, strict=True)
        ]
        check_case_count(len(self.links) * sum(map(len, sweeps)))
        return [
            tuple(replace(case, link=link) for case in sweep)
            for link in self.links
            for sweep in sweeps
        ]

    def check_sending(self) -> None:
        if (self.world.backend, self.world.device) == ("gloo", "cuda"):
            raise UsageError("Gloo cannot send from a GPU. Use --backend nccl, or --device cpu.")

    def check_one_dtype(self, model: ModelProfile) -> None:
        if "+" in model.dtype:
            raise UsageError(
                f"--model: {self.benchmark} lays parameters side by side in one buffer, so they "
                f"must have one type, not {model.dtype}."
            )


class FsdpRequest(StrategyRequest[FsdpOptions]):
    knobs = ("optimizer", "zero", "shard_size", "offload", "recompute")

    def check(self) -> None:
        super().check()
        self._group_sizes = knob_values(self.options, "layers_per_group")
        for size in knob_values(self.options, "shard_size"):
            _check_divides("--shard-size", size, self.world.world_size, "the number of ranks")

    def known_profile(self) -> ModelProfile | None:
        profile = super().known_profile()
        return profile if profile and profile.layers else None

    def contenders(
        self, model: ModelProfile, batch: int | None, knobs: dict[str, Any], notes: list[str]
    ) -> list[Case]:
        self.check_one_dtype(model)
        if model.sharding_obstacle:
            raise UsageError(f"--model: FSDP cannot shard it, since {model.sharding_obstacle}.")
        on_cpu = self.world.device == "cpu"
        if knobs.get("offload") and on_cpu:
            notes.append("These ranks compute on the CPU, so --offload moves and saves nothing.")
        if any(model.layers < size < math.inf for size in self._group_sizes):
            notes.append(f"The model has {counted(model.layers, 'layer')}; no group holds more.")
        # On CPUs, one group of all layers takes almost as long as those two together.
        usual = [1, 4] if on_cpu else [1, 2, 4, 8, model.layers]
        sizes = sorted({min(size, model.layers) for size in self._group_sizes or usual})
        case = self.case(model, batch, **{"zero": 3, "offload": False, "recompute": "none"} | knobs)
        if case.shard_size == self.world.world_size:
            case = replace(case, shard_size=None)
        return [
            replace(case, layers_per_group=size).chunked(size * model.layers_bytes // model.layers)
            for size in sizes
        ]


class Request3d(StrategyRequest[Options3d]):
    knobs = ("optimizer", "microbatches", "sequence_parallel", "recompute")

    def check(self) -> None:
        super().check()
        options, ranks, shape = self.options, self.world.world_size, known_shape(self.name)
        if not isinstance(shape, Transformer):
            raise UsageError(
                f"--model: 3d-step splits the built-in transformer (60m, tiny or gpt:...), "
                f"not {self.name}."
            )
        for name in ("tp", "pp", "interleave"):
            check_range(flag_of(name), getattr(options, name), 1, 10**4)
        self._layers = shape.layers
        self._tp = options.tp or 1
        self._pp = options.pp or (2 if options.tp is None and ranks % 2 == 0 else 1)
        if ranks % (self._tp * self._pp):
            raise UsageError(
                f"--tp {self._tp} with --pp {self._pp} needs {self._tp * self._pp} ranks or a "
                f"multiple of that, and the run has {ranks}."
            )
        _check_divides("--tp", self._tp, shape.heads, "the number of heads")
        _check_divides("--tp", self._tp, shape.vocabulary, "the vocabulary")
        if self._pp > 1:
            self.check_sending()
        self._schedules = knob_values(options, "schedule")
        if self._pp == 1 and (self._schedules or options.interleave):
            flag = "--schedule" if self._schedules else "--interleave"
            raise UsageError(f"{flag} needs a pipeline: give --pp 2 or more.")
        if options.interleave and INTERLEAVED not in (self._schedules or SCHEDULES):
            raise UsageError("--interleave applies to --schedule interleaved alone.")

    def batch_parts(self, knobs: dict[str, Any]) -> tuple[int, str]:
        replicas = self.world.world_size // (self._tp * self._pp)
        return replicas, f"{replicas} data-parallel replicas"

    def contenders(
        self, model: ModelProfile, batch: int | None, knobs: dict[str, Any], notes: list[str]
    ) -> list[Case]:
        tp, pp = self._tp, self._pp
        # Four a stage keep the bubble small; a CPU's steps are too slow for more than one.
        usual = 1 if pp == 1 else pp * (1 if self.world.device == "cpu" else 4)
        if batch and pp > 1:
            usual = max(count for count in range(1, 4 * pp + 1) if batch % count == 0)
        count = knobs.get("microbatches", usual)
        batch = batch or count * model.batch
        _check_divides("--microbatches", count, batch, "a replica's batch")
        if knobs.get("sequence_parallel"):
            if tp == 1:
                raise UsageError("--sequence-parallel needs --tp 2 or more.")
            _check_divides("--sequence-parallel with --tp", tp, model.seq or 1, "--seq")
        plain = {"microbatches": count, "sequence_parallel": False, "recompute": "none"}
        case = self.case(model, batch, tp=tp, pp=pp, **plain | knobs)
        if pp == 1:
            return [case]
        cases = []
        for schedule in self._schedules or SCHEDULES:
            chunks = (self.options.interleave or 2) if schedule == INTERLEAVED else 1
            one = replace(case, schedule=schedule, interleave=chunks)
            if not (obstacle := self._obstacle(one)):
                cases.append(one)
                if self._layers % (pp * chunks):
                    notes.append(
                        f"The {schedule} schedule's {pp * chunks} stages do not divide "
                        f"{counted(self._layers, 'layer')}, so they are unequal and wait longer."
                    )
            elif self._schedules or not cases or (self.options.interleave and chunks > 1):
                raise UsageError(obstacle)
            else:
                notes.append(f"{obstacle} It is left out.")
        return cases

    def _obstacle(self, case: Case) -> str | None:
        pp, count, stages = self._pp, case.microbatches or 1, self._pp * (case.interleave or 1)
        subject = f"The {case.schedule} schedule with --pp {pp}"
        # The embeddings and the output layer can each be a stage.
        if stages > self._layers + 2:
            return f"{subject} has {stages} stages: too many for {counted(self._layers, 'layer')}."
        if case.schedule != "gpipe" and count < pp:
            return f"{subject} needs {pp} --microbatches or more, not {count}."
        if case.schedule == INTERLEAVED and count % pp:
            return f"{subject} needs a multiple of {pp} --microbatches, not {count}."
        return None


class ServerRequest(StrategyRequest[ServerOptions]):
    knobs = ("optimizer", "servers", "host_sum")

    def check(self) -> None:
        super().check()
        self.check_sending()
        ranks = self.world.world_size
        if (servers := max(knob_values(self.options, "servers"), default=1)) >= ranks:
            raise UsageError(
                f"--servers {servers} leaves no worker among {counted(ranks, 'rank')}. A server is "
                f"a rank of its own, so this needs {servers + 1} or more."
            )
        self._chunks = [] if self.options.chunks is None else parse_chunks(self.options.chunks)
        if any(chunk in (0, "default") or isinstance(chunk, tuple) for chunk in self._chunks):
            raise UsageError(
                "--chunks: ps-step takes sizes above 0, or none for one chunk a server."
            )

    def batch_parts(self, knobs: dict[str, Any]) -> tuple[int, str]:
        workers = self.world.world_size - knobs.get("servers", 1)
        return workers, f"{workers} workers"

    def contenders(
        self, model: ModelProfile, batch: int | None, knobs: dict[str, Any], notes: list[str]
    ) -> list[Case]:
        self.check_one_dtype(model)
        case = self.case(model, batch, **{"servers": 1, "host_sum": False} | knobs)
        share_bytes = case.size_bytes // (case.servers or 1)
        chunks = self._chunks or [*powers_of_four(KIB, share_bytes / 32)[-1:], "none"]
        sizes = [chunk for chunk in chunks if isinstance(chunk, int)]
        if sizes and case.size_bytes > sizes[0] * MAX_SERVER_CHUNKS:
            raise UsageError(
                f"--chunks: {format_bytes(sizes[0])} cuts {format_bytes(case.size_bytes)} of "
                f"gradients into more than the limit of {MAX_SERVER_CHUNKS} chunks."
            )
        if sizes and sizes[-1] >= share_bytes:
            notes.append("A chunk as large as a server's share is the same as --chunks none.")
        whole = ("none" if isinstance(one, int) and one >= share_bytes else one for one in chunks)
        return list(map(case.chunked, dict.fromkeys(whole)))


class EmbeddingRequest(StrategyRequest[EmbeddingOptions]):
    knobs = ("forward_only",)

    def check(self) -> None:
        super().check()
        options, ranks = self.options, self.world.world_size
        self.name = RECOMMENDER
        for name, most in (("tables", 10**4), ("rows", 10**10), ("dim", 10**5), ("lookups", 10**4)):
            check_range(flag_of(name), getattr(options, name), 1, most)
        self._shape = Recommender(
            options.tables or max(DEFAULT_TABLES, ranks), options.rows, options.dim
        )
        self._shardings = knob_values(options, "sharding") or list(SHARDINGS)
        for sharding in self._shardings:
            if (count := getattr(self._shape, f"{sharding}s")) < ranks:
                raise UsageError(
                    f"--sharding {sharding} needs a {sharding} for each of {ranks} ranks, and "
                    f"--{sharding}s is {count}."
                )

    def known_profile(self) -> ModelProfile:
        shape = self._shape
        return ModelProfile(
            weight_bytes=4 * shape.params,
            gradient_bytes=4 * shape.params,
            dtype="float32",
            batch=1024 if self.world.device == "cpu" else 8192,
            seq=None,
            # Split by rows, a rank pools every rank's samples.
            activation_bytes=4 * shape.tables * (3 * shape.tables + shape.dim * self._copies()),
            sample_s=12 * shape.dense_params / rough_speeds(self.world)[1],
        )

    def _copies(self) -> int:
        return 6 + 2 * self.options.lookups + 3 * self.world.world_size

    def contenders(
        self, model: ModelProfile, batch: int | None, knobs: dict[str, Any], notes: list[str]
    ) -> list[Case]:
        shape = vars(self._shape) | {"lookups": self.options.lookups, "forward_only": False}
        return [self.case(model, batch, sharding=one, **shape | knobs) for one in self._shardings]


def _check_divides(flag: str, part: int, whole: int, named: str) -> None:
    if whole % part:
        raise UsageError(f"{flag} {part} does not divide {named}, which is {whole}.")
