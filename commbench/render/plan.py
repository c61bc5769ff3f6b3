"""A plan as `--dry-run` lists it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from commbench.core.memory import rank_memory_bytes
from commbench.core.plan import TUNE, TUNE_PICKS, Plan
from commbench.core.text import counted, note_lines, wrapped
from commbench.core.units import NATIVE, format_bytes
from commbench.core.variables import recordable
from commbench.planning.reuse import batches
from commbench.render.export import Row
from commbench.render.wording import chunk_name, chunk_title, groups_name, knob_names

_ROW = "{:<20} {:>10} {:>11} {:>14}"


def plan_lines(plans: Sequence[Plan]) -> list[str]:
    lines = [line for plan in plans for line in (*_case_lines(plan), "")]
    notes = [note for plan in plans for note in _notes(plan)]
    notes.append("Memory is an estimate, and comes on top of what PyTorch itself takes.")
    lines += [line for note in dict.fromkeys(notes) for line in note_lines(note)]
    starts = sum(batch[0].sampling.launches for batch in batches(plans))
    total = counted(sum(len(plan.cases) for plan in plans), "case")
    launches = f"{counted(len(plans), 'run')}, starting ranks {counted(starts, 'time')}"
    return [*lines, f"{total} in {launches}. " * (len(plans) != 1) + "Nothing was measured."]


def _case_lines(plan: Plan) -> list[str]:
    first, world = plan.cases[0], plan.world
    subject = " ".join(filter(None, (first.benchmark, first.model)))
    lines = wrapped(
        f"{subject}: {counted(len(plan.cases), 'case')} on {counted(world.world_size, 'rank')}, "
        f"backend {world.backend}, device {world.device}"
    )
    lines += wrapped(plan.command, indent="  ") if plan.suite else []
    lines += ["", _ROW.format("link", "size", chunk_title(first), "memory a rank")]
    shown: list[str] = []
    for group in plan.groups:
        memory = format_bytes(rank_memory_bytes(group.cases, world, plan.model))
        settings = [*knob_names(group.cases[0]), *filter(None, [groups_name(group.cases[0])])]
        if settings != shown:
            lines += wrapped(f"With {', '.join(settings) or 'the plain settings'}:")
            shown = settings
        for case in group.cases:
            link = (
                case.link + " (emulated)" * case.emulated + f", {case.algo}" * (case.algo != NATIVE)
            )
            lines.append(_ROW.format(link, format_bytes(case.size_bytes), chunk_name(case), memory))
    return lines


def _notes(plan: Plan) -> list[str]:
    if plan.benchmark != TUNE:
        return list(plan.notes)
    return [
        *plan.notes,
        f"tune adds up to {TUNE_PICKS} caps of its own on each link, as memory allows; each "
        f"takes another {format_bytes(plan.cases[0].size_bytes)} a rank.",
    ]


def plan_rows(plans: Sequence[Plan]) -> list[Row]:
    return [
        asdict(case)
        | asdict(plan.world)
        | {
            "env": recordable(plan.env) or None,
            "label": plan.label,
            "emulated": case.emulated,
            "memory_bytes": rank_memory_bytes(group.cases, plan.world, plan.model),
        }
        for plan in plans
        for group in plan.groups
        for case in group.cases
    ]
