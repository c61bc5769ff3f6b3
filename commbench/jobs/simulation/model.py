"""The simulation of a job's steps.

Each rank repeats its work and its calls in their recorded order. A collective starts when its last
rank arrives and lasts for its transfer, and a receive waits for its send. Work waits for a call
only where it did in the trace.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.clocks import CLOCK_ERROR_S, clock_offsets_s
from commbench.jobs.matching import END_TOGETHER, instances
from commbench.jobs.record import COMPUTE, GARBAGE, LOADER, SENDRECV, Call, Job
from commbench.jobs.simulation.graph import EventGraph
from commbench.jobs.simulation.rank_order import HOST, OWN_KINDS, RankOrder, rank_order
from commbench.jobs.waiting import all_messages, splits

# A simulation that misses the recorded step by more than this predicts nothing.
MOST_ERROR = 0.05
# How many event times to hold at once.
MOST_TIMES = 2 * 10**7


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to the record."""

    # New seconds of a kind of own time, with a row for each rank and a column for each step.
    work_s: Mapping[str, Floats] = field(default_factory=dict)
    # Factors for the transfers of calls.
    transfers: Mapping[Call, float] = field(default_factory=dict)
    # These neither transfer nor wait for other ranks, and their buffers are not filled.
    dropped: Collection[Call] = ()
    # Sets of ranks, by their places, that share their compute equally between any two calls.
    balanced: Sequence[Sequence[int]] = ()


class StepModel:
    """Its events are the origin, each rank's own, each call's start and end, and the meetings.

    Its delays are none, those before each of the ranks' events, and two for each call: its transfer
    after its own start, and its transfer after what it waits for.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._orders = job, [rank_order(job, rank) for rank in job.records]
        self.calls = [call for order in self._orders for call in order.calls]
        self._numbers = {call: number for number, call in enumerate(self.calls)}
        self._first_events = np.cumsum([1, *(len(order.steps) for order in self._orders)])
        self._first_start = int(self._first_events[-1])
        known_s, origin_s = clock_offsets_s(job), next(iter(job.records.values())).windows[0, 0]
        offsets_s = [known_s.get(r, one.windows[0, 0] - origin_s) for r, one in job.records.items()]
        self._windows = np.array([one.windows[: job.steps] for one in job.records.values()])
        self._windows -= np.reshape(offsets_s, (-1, 1, 1))
        aligned = list(zip(self._orders, offsets_s, strict=True))
        self._starts_s = np.concatenate([order.starts_s - by_s for order, by_s in aligned])
        self._ends_s = np.concatenate([order.ends_s - by_s for order, by_s in aligned])
        # Raised to when each call's transfer began.
        self._began_s = self._starts_s.copy()
        self._event_count = self._first_start + 2 * len(self.calls)
        edges = np.concatenate([*self._within_ranks(), self._meetings(), self._messages()])
        self._graph = EventGraph(self._event_count, edges.astype(np.int64))
        self._transfers_s = np.maximum(self._ends_s - self._began_s, 0)

    def _start(self, number: np.ndarray | int) -> np.ndarray | int:
        """A call's start event, and the index of its transfer after that."""
        return self._first_start + number

    def _end(self, number: np.ndarray | int) -> np.ndarray | int:
        """A call's end event, and the index of its transfer after what it waits for."""
        return self._first_start + len(self.calls) + number

    def _within_ranks(self) -> Iterator[np.ndarray]:
        first_call = 0
        for order, first in zip(self._orders, self._first_events, strict=False):
            events = first + np.arange(len(order.steps))
            calls = first_call + np.arange(len(order.calls))
            waits, queues = order.resumptions >= 0, order.queued_behind >= 0
            earlier, later = first_call + _in_one_group(order.calls, order.ends_s)
            self._began_s[later] = np.maximum(self._began_s[later], self._ends_s[earlier])
            yield _edges(np.r_[0, events[:-1]], events, events)
            yield _edges(first + order.launches, self._start(calls), 0)
            yield _edges(self._start(calls), self._end(calls), self._start(calls))
            yield _edges(self._end(calls[waits]), first + order.resumptions[waits], 0)
            behind = first_call + order.queued_behind[queues]
            yield _edges(self._end(behind), self._start(calls[queues]), 0)
            yield _edges(self._end(earlier), self._end(later), self._end(later))
            first_call += len(order.calls)

    def _meetings(self) -> np.ndarray:
        known = splits(self._job)
        met = [one for one in instances(self._job) if len(one.calls) > 1 and one.first in known]
        calls = np.array([self._numbers[call] for one in met for call in one.calls.values()], int)
        meeting = np.repeat(np.arange(len(met)), [len(one.calls) for one in met])
        last_s = np.full(len(met), -np.inf)
        np.maximum.at(last_s, meeting, self._starts_s[calls])
        is_strict = np.array([one.first.operation in END_TOGETHER for one in met], dtype=bool)
        waits = is_strict[meeting] | (self._ends_s[calls] > last_s[meeting])
        waiting = calls[waits]
        self._began_s[waiting] = np.maximum(self._began_s[waiting], last_s[meeting[waits]])
        events, self._event_count = self._event_count + meeting, self._event_count + len(met)
        arriving = _edges(self._start(calls), events, 0)
        return np.vstack([arriving, _edges(events[waits], self._end(waiting), self._end(waiting))])

    def _messages(self) -> np.ndarray:
        pairs = [
            (self._numbers[one.send], self._numbers[one.receive]) for one in all_messages(self._job)
        ]
        sends, receives = np.array(pairs, dtype=int).reshape(-1, 2).T
        # A small send is buffered, and does not wait for its receive.
        waits = self._ends_s[sends] > self._starts_s[receives] + CLOCK_ERROR_S
        awaited, waiting = np.r_[sends, receives[waits]], np.r_[receives, sends[waits]]
        np.maximum.at(self._began_s, waiting, self._starts_s[awaited])
        return _edges(self._start(awaited), self._end(waiting), self._end(waiting))

    def transfer_s(self, call: Call) -> float:
        return float(self._transfers_s[self._numbers[call]])

    @cached_property
    def blocking(self) -> set[Call]:
        """The calls that work waited for."""
        waits = np.concatenate([order.resumptions >= 0 for order in self._orders])
        return {call for call, is_awaited in zip(self.calls, waits, strict=True) if is_awaited}

    @cached_property
    def own_s(self) -> dict[str, Floats]:
        """The time in which a rank waits for no call, by kind, rank and step."""
        sums_s = np.zeros((len(self._orders), self._job.steps + 1, len(OWN_KINDS)))
        for own_s, order in zip(sums_s, self._orders, strict=True):
            np.add.at(own_s, order.steps, order.own_s)
        return dict(zip(OWN_KINDS, sums_s[:, :-1].transpose(2, 0, 1), strict=True))

    @cached_property
    def recorded_s(self) -> Floats:
        """Each step, from when the last rank began it to when the last rank ended it."""
        return np.asarray(np.diff(self._windows.max(axis=0))[:, 0])

    @cached_property
    def unchanged_s(self) -> Floats:
        return np.asarray(self.steps_s([Edit()])[0])

    @cached_property
    def error(self) -> float:
        """Of the unchanged steps, as a fraction."""
        if self._graph.has_cycle:
            return np.inf
        return float(abs(self.unchanged_s.sum() / self.recorded_s.sum() - 1))

    @property
    def is_valid(self) -> bool:
        return self.error <= MOST_ERROR

    def steps_s(self, edits: Sequence[Edit]) -> Floats:
        """A row for each edit, and a column for each step."""
        batch, rows = max(MOST_TIMES // self._event_count, 1), []
        firsts = zip(self._orders, self._first_events, strict=False)
        edges = np.array([first + order.step_edges for order, first in firsts])
        for start in range(0, len(edits), batch):
            delays_s = np.column_stack(list(map(self._delays_s, edits[start : start + batch])))
            starts_s, ends_s = self._graph.times_s(delays_s)[edges].max(axis=0).transpose(1, 2, 0)
            rows += list(ends_s - starts_s)
        return np.reshape(rows, (len(edits), self._job.steps))

    def host_limit_s(self, edit: Edit, steps: Sequence[int]) -> float:
        """The least mean of those steps. A host that runs ahead of its GPU can become the limit."""
        hosts_s = np.array(
            [[one.steps[n].host_s for n in steps] for one in self._job.records.values()]
        )
        for kind in edit.work_s.keys() & {HOST, LOADER, GARBAGE}:
            hosts_s += (edit.work_s[kind] - self.own_s[kind])[:, steps]
        # The profiler slows some hosts more than others, so the slowest would say too little.
        return float(np.median(hosts_s.mean(axis=1)))

    def _delays_s(self, edit: Edit) -> Floats:
        factors = np.ones((len(self._orders), self._job.steps + 1, len(OWN_KINDS)))
        for kind, new_s in edit.work_s.items():
            factors[:, :-1, OWN_KINDS.index(kind)] = new_s / np.maximum(self.own_s[kind], 1e-12)
        parts_s = [order.own_s.copy() for order in self._orders]
        for places in edit.balanced:
            changes_s = _balancing_s([self._orders[place] for place in places])
            for place, change_s in zip(places, changes_s, strict=False):
                parts_s[place][:, OWN_KINDS.index(COMPUTE)] += change_s
        own_s, is_dropped = [], set(edit.dropped).__contains__
        for place, order in enumerate(self._orders):
            if packed := [call for call in order.calls if call.packing_s and is_dropped(call)]:
                steps, times_s = zip(*((call.step, call.packing_s) for call in packed), strict=True)
                saved_s = np.bincount(steps, times_s, self._job.steps)
                left = 1 - saved_s / self.own_s[COMPUTE][place].clip(1e-12)
                factors[place, :-1, OWN_KINDS.index(COMPUTE)] *= left.clip(0)
            own_s.append(delays_s := (parts_s[place] * factors[place, order.steps]).sum(axis=1))
            # Its first event can be a launch before its first step.
            delays_s[0] = (
                self._windows[place, 0, 0] - order.own_s[1 : order.step_edges[0, 0] + 1].sum()
            )
        alone_s = self._transfers_s.copy()
        alone_s[list(map(self._numbers.__getitem__, edit.transfers))] *= list(
            edit.transfers.values()
        )
        together_s, dropped = alone_s.copy(), list(map(self._numbers.__getitem__, edit.dropped))
        alone_s[dropped], together_s[dropped] = 0, -np.inf
        return np.concatenate([[0], *own_s, alone_s, together_s])


def _balancing_s(orders: Sequence[RankOrder]) -> Iterator[Floats]:
    """For each rank, what to add before each event. Ranks that make unlike calls are left alone."""
    if len({len(order.calls) for order in orders}) > 1:
        return
    # A stretch lasts from one launch or step's edge to the next.
    edges = [np.sort(np.r_[one.launches, one.step_edges.ravel()]) for one in orders]
    stretches = [
        np.searchsorted(own, np.arange(len(one.steps)))
        for own, one in zip(edges, orders, strict=True)
    ]
    computes_s = [one.own_s[:, OWN_KINDS.index(COMPUTE)] for one in orders]
    sums_s = np.array(
        [np.bincount(*two, len(edges[0]) + 1) for two in zip(stretches, computes_s, strict=True)]
    )
    for stretch, compute_s, sum_s in zip(stretches, computes_s, sums_s, strict=True):
        yield compute_s * (sums_s.mean(axis=0) / sum_s.clip(1e-12) - 1)[stretch]


def _in_one_group(calls: Sequence[Call], ends_s: Floats) -> np.ndarray:
    """A row of collectives, and a row of the next in the same group. They share its bandwidth."""
    by_end = (n for n in np.argsort(ends_s).tolist() if calls[n].operation != SENDRECV)
    groups = group_by(by_end, lambda n: (id(calls[n].group), calls[n].kernel is None)).values()
    pairs = [[n for own in groups for n in own[part]] for part in (slice(-1), slice(1, None))]
    return np.array(pairs, dtype=int).reshape(2, -1)


def _edges(*columns: np.ndarray | int) -> np.ndarray:
    return np.column_stack(np.broadcast_arrays(*columns))


@derived
def step_model(job: Job) -> StepModel | None:
    """None for a result of format 8, which has no calls."""
    return None if job.totals else StepModel(job)
