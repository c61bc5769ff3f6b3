"""Turns options into groups of cases, for the DDP step and for `tune`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from commbench.spec.backends import EXTRAS
from commbench.spec.chunks import Sweep, check_case_count, in_order, parse_chunks, powers_of_four
from commbench.spec.collectives import DTYPE_SPELLINGS
from commbench.spec.errors import UsageError, check_range, choose, flag_of
from commbench.spec.knobs import PLAIN, knob_settings
from commbench.spec.machine import torch_has_uneven_caps
from commbench.spec.models import PRECISIONS, ModelProfile, Transformer, known_shape, model_name
from commbench.spec.options import StepOptions
from commbench.spec.plan import DEFAULT_BUCKET_BYTES, TUNE, Case, Chunk, Inspection, Sampling, World
from commbench.spec.units import KIB, NATIVE, counted
from commbench.spec.world import rough_speeds


class StepRequest:
    """The constructor checks all that can be checked without building the model."""

    def __init__(
        self, benchmark: str, options: StepOptions, world: World, links: list[str]
    ) -> None:
        self._benchmark, self._options, self._world, self._links = benchmark, options, world, links
        if world.backend in EXTRAS:
            raise UsageError(f"--backend {world.backend} runs collectives only, not {benchmark}.")
        self._name = model_name(options.model)
        self._precision = choose("--precision", options.precision, PRECISIONS, DTYPE_SPELLINGS)
        self._caps = [] if options.chunks is None else parse_chunks(options.chunks)
        if any(isinstance(cap, tuple) for cap in self._caps) and not torch_has_uneven_caps():
            raise UsageError(
                "--chunks: uneven caps need bucket_cap_mb_list, which this torch lacks."
            )
        check_range("--batch", options.batch, 1, 10**6)
        check_range("--global-batch", options.global_batch, 1, 10**6)
        check_range("--seq", options.seq, 1, 10**6)
        if options.batch is not None and options.global_batch is not None:
            raise UsageError("Give --batch (a rank) or --global-batch (all ranks), not both.")
        self._settings = knob_settings(options)
        self._batches = [self._batch(knobs) for knobs in self._settings]
        if benchmark == TUNE:
            self._check_tuning()

    def known_profile(self) -> ModelProfile | None:
        shape, seq = known_shape(self._name), self._options.seq
        if shape is None:
            return None
        on_cpu = self._world.device == "cpu"
        if isinstance(shape, Transformer):
            check_range(f"--seq of {self._name}", seq, 1, shape.positions)
            seq = seq or (shape.cpu_seq if on_cpu else shape.gpu_seq)
        elif seq is not None:
            raise UsageError(f"--seq does not apply to {self._name}, which takes images.")
        return ModelProfile(
            weight_bytes=4 * shape.params,
            gradient_bytes=4 * shape.params,
            dtype="float32",
            batch=shape.cpu_batch if on_cpu else shape.gpu_batch,
            seq=seq,
            activation_bytes=shape.activation_bytes(seq),
            sample_s=shape.step_flop(seq) / rough_speeds(self._world)[1],
        )

    def inspection(self, sampling: Sampling) -> Inspection:
        alone = replace(self._world, backend="gloo", world_size=1, pin=False, launcher=None)
        batch = min(filter(None, self._batches), default=None)
        return Inspection(alone, sampling, self._name, batch, self._options.seq, self._precision)

    def sweeps(self, model: ModelProfile, cores_full: bool, notes: list[str]) -> list[Sweep]:
        notes += model.notes
        if small := [cap for cap in self._caps if isinstance(cap, int) and 0 < cap < KIB]:
            notes.append(
                f"--chunks {small[-1]} means {small[-1]} bytes. "
                f"For bucket_cap_mb={small[-1]}, write {small[-1]}M."
            )
        templates = [
            self._template(model, knobs, batch)
            for knobs, batch in zip(self._settings, self._batches, strict=True)
        ]
        if self._options.find_unused is None and any(case.find_unused for case in templates):
            notes.append(
                f"The loss leaves {counted(model.unused_tensors, 'parameter tensor')} unused, "
                "so DDP runs with find_unused_parameters=True."
            )
        caps = {link: self._caps_on(link, model.gradient_bytes, cores_full) for link in self._links}
        check_case_count(len(templates) * sum(map(len, caps.values())))
        return [
            tuple(replace(template, link=link).chunked(cap) for cap in caps[link])
            for link in self._links
            for template in templates
        ]

    def _check_tuning(self) -> None:
        if self._world.world_size == 1:
            raise UsageError("tune needs 2 ranks or more: a single rank sends nothing.")
        first = self._settings[0]
        for name in first:
            if any(knobs[name] != first[name] for knobs in self._settings):
                raise UsageError(
                    f"tune finds the cap for one set-up, so {flag_of(name)} takes one value. "
                    "ddp-step sweeps several."
                )

    def _batch(self, knobs: dict[str, Any]) -> int | None:
        """Samples a rank in one forward pass, if the user chose them."""
        total, ranks = self._options.global_batch, self._world.world_size
        if total is None:
            return self._options.batch
        passes: int = knobs.get("accumulate", 1)
        batch, rest = divmod(total, ranks * passes)
        if rest:
            times = f" x --accumulate {passes}" if passes > 1 else ""
            raise UsageError(f"--global-batch {total} does not divide by {ranks} ranks{times}.")
        return batch

    def _template(self, model: ModelProfile, knobs: dict[str, Any], batch: int | None) -> Case:
        if knobs.get("static_graph") and model.static_graph_obstacle:
            raise UsageError(f"--static-graph: {model.static_graph_obstacle}")
        # A static graph finds its unused parameters itself.
        needs_search = model.unused_tensors > 0 and not knobs.get("static_graph")
        if needs_search and knobs.get("find_unused") is False:
            raise UsageError(
                f"--find-unused off: the loss leaves "
                f"{counted(model.unused_tensors, 'parameter tensor')} unused, which DDP accepts "
                "only with --find-unused or --static-graph."
            )
        settings: dict[str, Any] = PLAIN | {"find_unused": needs_search} | knobs
        return Case(
            self._benchmark,
            NATIVE,
            model.gradient_bytes,
            model.dtype,
            model=self._name,
            batch=batch or model.batch,
            seq=model.seq,
            precision=self._precision,
            **settings,
        )

    def _caps_on(self, link: str, gradient_bytes: int, cores_full: bool) -> list[Chunk]:
        if self._benchmark == TUNE:
            return in_order([*self._caps, "default"])
        if self._caps:
            return self._caps
        # With no core to spare nothing overlaps here, so the time goes to the other links.
        ends_only = (
            link == NATIVE and len(self._links) > 1 and cores_full and self._world.device == "cpu"
        )
        between = [] if ends_only else _caps_between(gradient_bytes)
        return in_order([0, *between, "default", 1 << gradient_bytes.bit_length()])


def _caps_between(gradient_bytes: int) -> list[int]:
    """Three caps between one bucket per tensor and a single bucket, apart from the default's."""
    caps = powers_of_four(KIB, gradient_bytes / 2)
    return [cap for cap in caps if not 0.5 < cap / DEFAULT_BUCKET_BYTES < 2][-3:]
