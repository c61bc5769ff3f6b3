"""Several strategies on one model, as one table and one verdict."""

import textwrap
from collections.abc import Hashable, Iterator, Mapping, Sequence

from commbench.analysis.summary import Summary, summarize_sweeps
from commbench.benchmarks.steps.summary import StepSummary
from commbench.benchmarks.strategies.spec import StrategyCase
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.core.variables import env_name
from commbench.text.numbers import format_bytes, format_seconds, percent, significant
from commbench.text.table import Column, table_lines
from commbench.text.wording import counted, joined, note_lines, printable, wrapped

_NAME_WIDTH = 34


def overview_lines(runs: Sequence[Run]) -> list[str]:
    rows = [row for run in runs for sweep in summarize_sweeps(run) for row in _chosen(sweep)]
    lines: list[str] = []
    for own in group_by(rows, _setting_of).values():
        # A case that was measured again counts with its latest result.
        latest = list({(*_traits(row), row.global_batch): row for row in own}.values())
        layouts = {(row.case.benchmark, *map(row.value, ("tp", "pp", "zero"))) for row in latest}
        if len(layouts) > 1 and any(isinstance(row.case, StrategyCase) for row in latest):
            lines += ["", *_lines(sorted(latest, key=lambda row: -row.samples_per_s))]
    return lines


def _chosen(sweep: Sequence[Summary]) -> Iterator[StepSummary]:
    """For DDP, only the recommended cap."""
    choice, case = sweep[0].choice, sweep[0].case
    if choice:
        kept = [choice.recommended or choice.best]
        kept += choice.candidates if isinstance(case, StrategyCase) else ()
        yield from (row for row in sweep if isinstance(row, StepSummary) and row.result in kept)


def _setting_of(row: StepSummary) -> Hashable:
    where = (
        row.case.link,
        row.world.device,
        row.world.backend,
        row.world.world_size,
        tuple(row.run.hosts),
        row.label,
    )
    return row.case.model, row.case.seq, row.case.lora, row.case.dtype, row.case.precision, *where


def _traits(row: StepSummary) -> list[str]:
    case = row.case
    labels = [text for key, text in case.labels.items() if key != "optimizer"]
    variant = [case.variant_name] if row.value("schedule") or row.value("pp") is None else []
    return [
        row.case.benchmark,
        *labels,
        *variant,
        row.value("optimizer"),
        *filter(None, [env_name(row.run.env)]),
    ]


def _lines(rows: Sequence[StepSummary]) -> list[str]:
    first, unit = rows[0], "tokens" if rows[0].case.seq else "samples"
    shared = [one for one in _traits(first)[1:] if all(one in _traits(row) for row in rows)]
    names = {row: joined(*(one for one in _traits(row) if one not in shared)) for row in rows}
    columns: list[Column[StepSummary]] = [
        Column("batch", 5, lambda row: row.global_batch),
        Column("step", 7, lambda row: row.time_s, format_seconds),
        Column(f"{unit}/s", 9, lambda row: row.tokens_per_s or row.samples_per_s, significant),
        Column("exposed", 8, lambda row: row.exposed_s, format_seconds),
        Column("memory", 9, lambda row: row.peak_memory_bytes, format_bytes),
        Column("strategy", 0, lambda row: textwrap.fill(names[row], _NAME_WIDTH), left=True),
    ]
    title = (
        f"Strategies for {printable(first.case.model)} on {counted(first.world.world_size, 'rank')}"
    )
    notes = ["batch is over all ranks, and memory is the highest peak of any rank."]
    notes += dict.fromkeys(filter(None, (row.negative_exposure for row in rows)))
    return [
        *wrapped(joined(f"{title}, on the {first.case.link_name}", *shared), "  "),
        *table_lines(columns, rows),
        *(line for text in notes for line in note_lines(text)),
        "",
        *wrapped(_verdict(rows, names, unit)),
    ]


def _verdict(rows: Sequence[StepSummary], names: Mapping[StepSummary, str], unit: str) -> str:
    """`rows` are the fastest first."""
    first, second = rows[:2]
    lead = percent(first.samples_per_s / second.samples_per_s - 1)
    text = f"The fastest is {names[first]}: {lead} more {unit} per second than the next."
    if close := sum(not _is_clearly_slower(row, first) for row in rows[1:]):
        text += f" The samples do not separate it from {counted(close, 'other')}; raise --iters."
    if sized := [row for row in rows if row.peak_memory_bytes]:
        least = min(sized, key=lambda row: row.peak_memory_bytes)
        which = "It also uses" if least is first else f"{names[least]} uses"
        text += f" {which} the least memory: {format_bytes(least.peak_memory_bytes)} per rank."
    if len({row.global_batch for row in rows}) > 1:
        text += " Their batches differ, which affects both; --global-batch gives them the same."
    return text


def _is_clearly_slower(row: StepSummary, fastest: StepSummary) -> bool:
    """They ran at different times, so only intervals that do not overlap count."""
    if row.time_lo_s is None or fastest.time_hi_s is None:
        return False
    return bool(row.global_batch / row.time_lo_s < fastest.global_batch / fastest.time_hi_s)
