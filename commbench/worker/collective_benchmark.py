"""Workloads for one message size of a collective: whole or in chunks, alone or beside compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from commbench.spec.collectives import COLLECTIVES
from commbench.spec.plan import Case
from commbench.spec.results import Facts
from commbench.worker.clock import Marks
from commbench.worker.collectives import TRANSFERS, Chunk, Transfer, offset_of
from commbench.worker.compute import MatrixWork, share_out
from commbench.worker.patterns import CheckData
from commbench.worker.peers import Peers
from commbench.worker.workload import Action, Stopwatch, Workload


class CollectiveBenchmark:
    def __init__(self, cases: Sequence[Case], peers: Peers) -> None:
        case = cases[0]
        self._cases = cases
        self._peers = peers
        self._team = team = peers.team(case.groups)
        self._data = CheckData(str(case.dtype), case.op, team.size, peers.device, team.members[0])
        self._mine = self._data.sent_by(team.rank)
        dtype = getattr(torch, self._data.dtype)
        second_bytes = COLLECTIVES[case.benchmark].second_bytes(case.size_bytes, team.size)
        self._full, self._second = (
            torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device=peers.device)
            for size_bytes in (case.size_bytes, second_bytes)
        )
        (self._whole,) = self._transfers(case.unchunked())
        self._write_whole = self._writer(self._whole)

    def connect(self, progress: Callable[[float], None]) -> None:
        pass

    def workloads(self, stopwatch: Stopwatch) -> list[Workload]:
        self._load_timed_data()
        amount = self._cases[0].compute
        if amount is None:
            return [self._alone(case) for case in self._cases]
        work = MatrixWork(self._peers.device)
        whole = Action(partial(_send, [self._whole]), self._load_timed_data)
        write = Action(lambda marks: self._write_whole())
        products = work.calibrate(amount, whole, write, stopwatch)
        return [self._beside_compute(case, work, products) for case in self._cases]

    def _alone(self, case: Case) -> Workload:
        transfers = self._transfers(case)
        send = partial(_send, transfers)

        def write_and_send() -> None:
            self._write_whole()
            send()

        return Workload(
            Action(send, repeats=case.ops_per_sample),
            verify=partial(self._verify, transfers, write_and_send),
        )

    def _beside_compute(self, case: Case, work: MatrixWork, products: int) -> Workload:
        transfers = self._transfers(case)
        shares = share_out(products, [len(transfer.result) for transfer in transfers])
        writers = list(map(self._writer, transfers))

        def produce(marks: Marks | None = None, *, send: bool) -> None:
            pending = []
            for transfer, share, write in zip(transfers, shares, writers, strict=True):
                work.run(share)
                write()
                if send:
                    pending.append(transfer.start(async_op=True))
            for handle in pending:
                handle.wait()

        repeats = case.ops_per_sample
        return Workload(
            Action(partial(produce, send=True), repeats=repeats),
            verify=partial(self._verify, transfers, partial(produce, send=True)),
            compute_only=Action(partial(produce, send=False), repeats=repeats),
            comm_only=Action(partial(_send, transfers), self._load_timed_data, repeats),
            facts=Facts(compute_flop=float(products * work.product_flop)),
        )

    def _transfers(self, case: Case) -> list[Transfer]:
        length = case.nominal_chunk_bytes // self._full.element_size()
        fulls = self._full.split(length)
        if len(self._second):
            seconds = self._second.split(length * len(self._second) // len(self._full))
        else:
            seconds = (self._second,) * len(fulls)
        return [
            TRANSFERS[case.benchmark](Chunk(full, second, case, self._team, self._data))
            for full, second in zip(fulls, seconds, strict=True)
        ]

    def _writer(self, transfer: Transfer) -> Callable[[], None]:
        return self._mine.writer(transfer.source, offset_of(transfer.source))

    def _load_timed_data(self) -> None:
        if self._cases[0].op and self._whole.source is self._whole.result:
            # Reduced in place again and again, only zeros neither overflow nor fade away.
            self._full.zero_()
        else:
            self._write_whole()

    def _verify(self, transfers: list[Transfer], write_and_send: Callable[[], None]) -> str | None:
        # No right result holds a zero, so whatever fails to arrive shows.
        self._full.zero_()
        self._second.zero_()
        write_and_send()
        for transfer in transfers:
            for found, pattern, offset in transfer.expected():
                if problem := pattern.mismatch(found, offset):
                    return problem
        return None


def _send(transfers: list[Transfer], marks: Marks | None = None) -> None:
    if len(transfers) == 1:
        transfers[0].start(async_op=False)
        return
    for handle in [transfer.start(async_op=True) for transfer in transfers]:
        handle.wait()
