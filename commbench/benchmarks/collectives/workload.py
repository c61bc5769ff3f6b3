"""Workloads for one message size of a collective: whole or chunked, with or without compute."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch

from commbench.benchmarks.collectives.buffers import Chunk, Transfer, offset_of, transfer_of
from commbench.benchmarks.collectives.case import RING, CollectiveCase
from commbench.benchmarks.collectives.compute import MatrixWork, distribute
from commbench.benchmarks.collectives.patterns import CheckData
from commbench.benchmarks.collectives.ring import rings, run_rings
from commbench.core.case import Case, Facts
from commbench.core.plan import Group
from commbench.worker.backends.backend import PreparedCall, ProcessGroup
from commbench.worker.peers import Peers
from commbench.worker.rank_runner import Build, RankRunner
from commbench.worker.workload import Action, Marks, Stopwatch, Workload, Workloads

Send = Callable[[], object]


def run(runner: RankRunner, groups: Sequence[Group]) -> None:
    run_in_groups(runner, CollectiveWorkloads, groups)


def run_in_groups(runner: RankRunner, build: Build[Workloads], groups: Sequence[Group]) -> None:
    is_grouped = any(group.cases[0].is_grouped for group in groups)
    join = partial(process_group_of, peers=runner.peers) if is_grouped else None
    runner.run_groups(build, groups, join)


def process_group_of(case: Case, peers: Peers) -> ProcessGroup:
    return peers.new_group(case.rank_groups(peers.hosts)) if case.is_grouped else peers.world


class CollectiveWorkloads(Workloads):
    tracks_arrival = True

    def __init__(
        self,
        cases: Sequence[CollectiveCase],
        peers: Peers,
        group: ProcessGroup | None = None,
    ) -> None:
        case = cases[0]
        self._cases = cases
        self._peers = peers
        self._group = group = group or process_group_of(case, peers)
        self._data = CheckData(str(case.dtype), case.op, group.size, peers.device, group.members[0])
        self._mine = self._data.sent_by(group.rank)
        dtype = self._data.torch_dtype
        sizes = case.size_bytes, case.second_buffer_bytes(peers.size, peers.backend_name)
        self._buffer_sets = [
            [
                torch.zeros(size // dtype.itemsize, dtype=dtype, device=peers.device)
                for size in sizes
            ]
            for _ in range(case.buffer_sets)
        ]
        self._full, self._second = self._buffer_sets[0]
        reduces_by_ring = case.op and any(one.algo == RING for one in cases)
        self._scratch = torch.empty_like(self._full) if reduces_by_ring else self._full
        # From the last case: the ring comes last, and may work in place when the others do not.
        (self._whole,) = self._transfers(cases[-1].chunked("none"))
        self._write_whole = self._writer(self._whole)

    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        self._load_timed_data()
        amount = self._cases[0].compute
        if amount is None:
            return [self._alone(case) for case in self._cases]
        work = MatrixWork(self._peers.device)
        send_whole = _sending(self._calls([self._whole]))
        whole = Action(send_whole, self._load_timed_data, marked=False)
        write = Action(self._write_whole, marked=False)
        units = work.calibrate(amount, whole, write, stopwatch)
        return [self._with_compute(case, work, units) for case in self._cases]

    def _alone(self, case: CollectiveCase) -> Workload:
        transfers = self._transfers(case)
        calls = [] if case.algo == RING else self._calls(transfers)
        send = _sending(calls) if calls else self._sending_by_ring(case, transfers)
        others = (self._transfers(case, number) for number in range(1, case.buffer_sets))
        sends = [
            send,
            *(
                _sending(self._calls(one)) if calls else self._sending_by_ring(case, one)
                for one in others
            ),
        ]

        def write_and_send() -> None:
            self._write_whole()
            for call in calls:
                call.load()
            send()
            for call in calls:
                call.fetch()

        return Workload(
            Action(_in_turn(sends), repeats=case.ops_per_sample, marked=False),
            verify=partial(self._verify, transfers, write_and_send),
        )

    def _with_compute(self, case: CollectiveCase, work: MatrixWork, units: int) -> Workload:
        transfers = self._transfers(case)
        calls = self._calls(transfers)
        shares = distribute(units, [len(transfer.result) for transfer in transfers])
        computes = list(map(work.runner, shares))
        writers = list(map(self._writer, transfers))

        def produce(marks: Marks | None = None, *, send: bool) -> None:
            pending = []
            for call, compute, write in zip(calls, computes, writers, strict=True):
                compute()
                write()
                if send:
                    pending.append(call.start())
            for handle in pending:
                handle.wait()

        repeats = case.ops_per_sample
        return Workload(
            Action(partial(produce, send=True), repeats=repeats),
            verify=partial(self._verify, transfers, partial(produce, send=True)),
            compute_only=Action(partial(produce, send=False), repeats=repeats),
            comm_only=Action(_sending(calls), self._load_timed_data, repeats, marked=False),
            facts=Facts(compute_flop=float(units * work.unit_flop)),
        )

    def _chunks(self, buffer: torch.Tensor, case: CollectiveCase) -> Sequence[torch.Tensor]:
        """Splits a buffer at the positions that correspond to the full buffer's chunks."""
        length = case.nominal_chunk_bytes // self._full.element_size()
        if not len(buffer):
            return (buffer,) * -(-len(self._full) // length)
        return tuple(buffer.split(length * len(buffer) // len(self._full)))

    def _transfers(self, case: CollectiveCase, buffer_set: int = 0) -> list[Transfer]:
        fulls, seconds = (self._chunks(one, case) for one in self._buffer_sets[buffer_set])
        return [
            transfer_of(Chunk(full, second, case, self._group.rank, self._data))
            for full, second in zip(fulls, seconds, strict=True)
        ]

    def _calls(self, transfers: Sequence[Transfer]) -> list[PreparedCall]:
        calls = [self._peers.backend.call(transfer, self._group) for transfer in transfers]
        for call in calls:
            call.load()
        return calls

    def _sending_by_ring(self, case: CollectiveCase, transfers: Sequence[Transfer]) -> Send:
        group = self._group
        exchange = partial(self._peers.backend.exchange, group)
        scratches = self._chunks(self._scratch, case)
        return lambda: run_rings(rings(transfers, scratches, group.rank, group.size), exchange)

    def _writer(self, transfer: Transfer) -> Callable[[], None]:
        return self._mine.writer(transfer.source, offset_of(transfer.source))

    def _load_timed_data(self) -> None:
        if self._cases[0].op and self._whole.source is self._whole.result:
            # Under repeated in-place reductions, only zeros neither overflow nor underflow.
            self._full.zero_()
        else:
            self._write_whole()
        for full, second in self._buffer_sets[1:]:
            full.copy_(self._full)
            second.copy_(self._second)

    def _verify(self, transfers: list[Transfer], write_and_send: Callable[[], None]) -> str | None:
        # No correct result contains a zero, so any data that fails to arrive is detected.
        for buffer in (self._full, self._second):
            if not self._whole.source.is_set_to(buffer):
                buffer.zero_()
        write_and_send()
        for transfer in transfers:
            for found, pattern, offset in transfer.expected():
                if problem := pattern.mismatch(found, offset):
                    return problem
        return None


def _in_turn(sends: Sequence[Send]) -> Send:
    turns = cycle(sends)
    return sends[0] if len(sends) == 1 else lambda: next(turns)()


def _sending(calls: Sequence[PreparedCall]) -> Send:
    if len(calls) == 1:
        return calls[0].run

    def start_all_then_wait() -> None:
        for handle in [call.start() for call in calls]:
            handle.wait()

    return start_all_then_wait
