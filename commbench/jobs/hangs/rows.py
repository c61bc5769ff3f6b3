"""A row for each set of a snapshot's ranks that are alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from commbench.core.case import absent_settings
from commbench.core.grouping import group_by
from commbench.core.metric import Metric
from commbench.jobs.hangs.explanation import explain
from commbench.jobs.hangs.phrases import call_name, frame_name
from commbench.jobs.hangs.record import SNAPSHOT, RankState, RecentCall, Snapshot
from commbench.render.table_row import Columns, TableRow
from commbench.text.table import Column
from commbench.text.wording import printable, rank_list

MOST_LISTED, MOST_FRAMES = 16, 4


def _last_call(state: RankState) -> RecentCall | None:
    return next(iter(state.pending or state.calls[-1:]), None)


class StateRow(TableRow):
    run: Snapshot
    scope = "state"

    def __init__(self, snapshot: Snapshot, alike: Sequence[RankState], place: int) -> None:
        self.run, self.alike, self.first, self._place = snapshot, alike, alike[0], place

    @property
    def settings(self) -> Mapping[str, Any]:
        return (
            absent_settings() | vars(self.run.world) | {"benchmark": SNAPSHOT, "scope": self.scope}
        )

    #: Ranks that are in the same place, and whether they are at fault.
    ranks = Metric()(lambda row: [state.rank for state in row.alike])
    at_fault = Metric()(lambda row: row.first.rank in _at_fault(row.run))
    #: `waiting`, `running`, `silent`, `exited`, `crashed`, `died`, `terminated` or `aborted`.
    rank_state = Metric("state", 10)(
        lambda row: (
            "waiting" if row.first.status == "running" and row.first.pending else row.first.status
        )
    )
    #: The step that they are in, from 1. It is 0 before the end of the first.
    current_step = Metric("step", 6).of("first.step")
    #: The first rank's Python stack, the innermost frame first, and its error.
    stack = Metric()(lambda row: list(map(frame_name, row.first.stack)) or None)
    error = Metric().of("first.error")

    #: The first rank's oldest pending call, or else its last one.
    @Metric()
    def last_call(self) -> str | None:
        if not (call := _last_call(self.first)):
            return None
        call = replace(call, peer=None) if len(self.alike) > 1 else call
        return call_name(call, next((g for g in self.run.groups if g.name == call.group), None))

    @property
    def is_listed(self) -> bool:
        return self._place < MOST_LISTED

    def naming_columns(self) -> Columns:
        return [Column("ranks", 10, lambda row: rank_list(row.ranks).partition(" ")[2], left=True)]

    def tables(self) -> Sequence[Columns]:
        call = Column[StateRow](
            "  last call", 50, lambda row: printable(f"  {row.last_call or '-'}"), left=True
        )
        return [(StateRow.rank_state, StateRow.current_step, call)]

    def heading(self) -> list[str]:
        return ["What the ranks were doing"]

    def row_notes(self) -> Iterator[str]:
        """The innermost frame, and the script's own."""
        stack, call = self.first.stack, _last_call(self.first)
        frames = [one for n, one in enumerate(stack) if one.is_users or not n]
        if not frames and call and call.site:
            frames = [call.site]
        yield from map(frame_name, frames[:MOST_FRAMES])


def _at_fault(snapshot: Snapshot) -> Sequence[int]:
    return cause.ranks if (cause := explain(snapshot)) else ()


def state_rows(snapshot: Snapshot) -> list[StateRow]:
    """Those at fault come first. A log shows no state of a rank that had no trouble."""
    at_fault = set(_at_fault(snapshot))

    def place(state: RankState) -> tuple[object, ...]:
        call = _last_call(state)
        named = call and (call.sequence and call.group, call.operation, call.sequence)
        return state.rank not in at_fault, state.status, state.step, state.stack, named

    alike = group_by(snapshot.states, place)
    ordered = sorted(alike.items(), key=lambda item: bool(item[0][0]))
    return [StateRow(snapshot, states, n) for n, (_, states) in enumerate(ordered)]
