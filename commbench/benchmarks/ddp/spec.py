"""Turns options into groups of cases, for the DDP step and for `tune`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from commbench.benchmarks.steps.spec import StepRequest
from commbench.core.chunks import Sweep, check_case_count, in_order, parse_chunks, powers_of_four
from commbench.core.errors import UsageError, flag_of
from commbench.core.knobs import PLAIN
from commbench.core.machine import torch_has_uneven_caps
from commbench.core.models import ModelProfile
from commbench.core.options import DdpOptions
from commbench.core.plan import DEFAULT_BUCKET_BYTES, TUNE, Case, Chunk
from commbench.core.text import counted
from commbench.core.units import KIB, NATIVE


class DdpRequest(StepRequest[DdpOptions]):
    knobs = tuple(PLAIN)

    def check(self) -> None:
        self._caps = [] if self.options.chunks is None else parse_chunks(self.options.chunks)
        if any(isinstance(cap, tuple) for cap in self._caps) and not torch_has_uneven_caps():
            raise UsageError(
                "--chunks: uneven caps need bucket_cap_mb_list, which this torch lacks."
            )
        if self.benchmark == TUNE:
            self._check_tuning()

    def batch_parts(self, knobs: dict[str, Any]) -> tuple[int, str]:
        ranks, named = super().batch_parts(knobs)
        passes = knobs.get("accumulate", 1)
        return ranks * passes, named + f" x --accumulate {passes}" * (passes > 1)

    def sweeps(self, model: ModelProfile, cores_full: bool, notes: list[str]) -> list[Sweep]:
        notes += model.notes
        if small := [cap for cap in self._caps if isinstance(cap, int) and 0 < cap < KIB]:
            notes.append(
                f"--chunks {small[-1]} means {small[-1]} bytes. "
                f"For bucket_cap_mb={small[-1]}, write {small[-1]}M."
            )
        templates = [
            self._template(model, knobs, batch)
            for knobs, batch in zip(self.settings, self.batches, strict=True)
        ]
        if self.options.find_unused is None and any(case.find_unused for case in templates):
            notes.append(
                f"The loss leaves {counted(model.unused_tensors, 'parameter tensor')} unused, "
                "so DDP runs with find_unused_parameters=True."
            )
        caps = {link: self._caps_on(link, model.gradient_bytes, cores_full) for link in self.links}
        check_case_count(len(templates) * sum(map(len, caps.values())))
        return [
            tuple(replace(template, link=link).chunked(cap) for cap in caps[link])
            for link in self.links
            for template in templates
        ]

    def _check_tuning(self) -> None:
        if self.world.world_size == 1:
            raise UsageError("tune needs 2 ranks or more: a single rank sends nothing.")
        first = self.settings[0]
        for name in first:
            if any(knobs[name] != first[name] for knobs in self.settings):
                raise UsageError(
                    f"tune finds the cap for one set-up, so {flag_of(name)} takes one value. "
                    "ddp-step sweeps several."
                )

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
        return self.case(model, batch, **PLAIN | {"find_unused": needs_search} | knobs)

    def _caps_on(self, link: str, gradient_bytes: int, cores_full: bool) -> list[Chunk]:
        if self.benchmark == TUNE:
            return in_order([*self._caps, "default"])
        if self._caps:
            return self._caps
        # With no core to spare nothing overlaps here, so the time goes to the other links.
        ends_only = (
            link == NATIVE and len(self.links) > 1 and cores_full and self.world.device == "cpu"
        )
        between = [] if ends_only else _caps_between(gradient_bytes)
        return in_order([0, *between, "default", 1 << gradient_bytes.bit_length()])


def _caps_between(gradient_bytes: int) -> list[int]:
    """Three caps between one bucket per tensor and a single bucket, apart from the default's."""
    caps = powers_of_four(KIB, gradient_bytes / 2)
    return [cap for cap in caps if not 0.5 < cap / DEFAULT_BUCKET_BYTES < 2][-3:]
