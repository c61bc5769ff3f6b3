"""A plan as `--dry-run` lists it."""

from collections.abc import Sequence
from dataclasses import asdict

from commbench.core.case import Case
from commbench.core.plan import Plan
from commbench.core.variables import recordable
from commbench.planning.reuse import batches
from commbench.render.export import Row
from commbench.text.numbers import format_bytes
from commbench.text.table import Column, heading_line, row_lines
from commbench.text.wording import counted, joined, note_lines, wrapped


def plan_lines(plans: Sequence[Plan]) -> list[str]:
    lines = [line for plan in plans for line in (*_case_lines(plan), "")]
    lines += plan_notes(plans)
    starts = sum(batch[0].sampling.launches for batch in batches(plans))
    total = counted(sum(len(plan.cases) for plan in plans), "case")
    runs = f"{total} in {counted(len(plans), 'run')}, on {counted(starts, 'set')} of ranks. "
    return [*lines, f"{'' if len(plans) == 1 else runs}Nothing was measured."]


def plan_notes(plans: Sequence[Plan]) -> list[str]:
    notes = [text for one in plans for text in (*one.notes, *one.cases[0].dry_run_notes(one.world))]
    notes.append("Memory is an estimate, and comes on top of what PyTorch itself takes.")
    return [line for note in dict.fromkeys(notes) for line in note_lines(note)]


def _case_lines(plan: Plan) -> list[str]:
    first, world = plan.cases[0], plan.world
    lines = wrapped(
        f"{first.name}: {counted(len(plan.cases), 'case')} on {counted(world.world_size, 'rank')}, "
        f"backend {world.backend}, device {world.device}"
    )
    lines += wrapped(plan.command, indent="  ") if plan.suite else []
    columns: list[Column[tuple[Case, str, int]]] = [
        Column("link", 20, lambda row: row[1], left=True),
        Column("size", 10, lambda row: row[0].size_bytes, format_bytes),
        Column(first.axis_title, 11, lambda row: row[0].variant),
        Column("memory per rank", 15, lambda row: row[2], format_bytes),
    ]
    lines += ["", heading_line(columns)]
    shown: list[str] = []
    for group in plan.groups:
        # The settings that a whole group shares go in a heading, and the others in its rows.
        labels = [list(case.labels.values()) for case in group.cases]
        shared = [text for text in labels[0] if all(text in own for own in labels)]
        if shared != shown:
            lines += wrapped(f"With {joined(*shared) or 'the default settings'}:")
            shown = shared
        for case, own in zip(group.cases, labels, strict=True):
            link = f"{case.link} (emulated)" if case.emulated else case.link
            link = joined(link, *(text for text in own if text not in shared))
            lines += row_lines(columns, (case, link, plan.memory_bytes(group.cases)))
    return lines


def plan_rows(plans: Sequence[Plan]) -> list[Row]:
    return [
        {
            **case.settings | asdict(case),
            **vars(plan.world),
            "env": recordable(plan.env) or None,
            "label": plan.label,
            "emulated": case.emulated,
            "memory_bytes": plan.memory_bytes(group.cases),
        }
        for plan in plans
        for group in plan.groups
        for case in group.cases
    ]
