"""A plan as `--dry-run` lists it."""

from __future__ import annotations

from dataclasses import asdict

from commbench.render.export import Row
from commbench.render.text import note_lines, wrapped
from commbench.render.wording import chunk_name, knob_names
from commbench.spec.memory import rank_memory_bytes
from commbench.spec.plan import TUNE, TUNE_PICKS, Plan
from commbench.spec.units import counted, format_bytes

_ROW = "{:<20} {:>10} {:>10} {:>14}"


def plan_lines(plan: Plan) -> list[str]:
    first, world = plan.cases[0], plan.world
    subject = " ".join(filter(None, (first.benchmark, first.model)))
    lines = wrapped(
        f"{subject}: {counted(len(plan.cases), 'case')} on {counted(world.world_size, 'rank')}, "
        f"backend {world.backend}, device {world.device}. Nothing was measured."
    )
    lines += ["", _ROW.format("link", "size", "cap" if first.is_step else "chunk", "memory a rank")]
    for group in plan.groups:
        memory = format_bytes(rank_memory_bytes(group.cases, world, plan.model))
        if knobs := knob_names(group.cases[0]):
            lines += wrapped(f"With {', '.join(knobs)}:")
        for case in group.cases:
            link = case.link + " (emulated)" * case.emulated
            lines.append(_ROW.format(link, format_bytes(case.size_bytes), chunk_name(case), memory))
    notes = [*plan.notes, "Memory is an estimate, and comes on top of what PyTorch itself takes."]
    if plan.benchmark == TUNE:
        notes.append(
            f"tune adds up to {TUNE_PICKS} caps of its own on each link, as memory allows; each "
            f"takes another {format_bytes(first.size_bytes)} a rank."
        )
    return [*lines, "", *(line for note in notes for line in note_lines(note))]


def plan_rows(plan: Plan) -> list[Row]:
    return [
        asdict(case)
        | asdict(plan.world)
        | {
            "emulated": case.emulated,
            "memory_bytes": rank_memory_bytes(group.cases, plan.world, plan.model),
        }
        for group in plan.groups
        for case in group.cases
    ]
