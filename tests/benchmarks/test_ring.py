"""The rings on any number of ranks, each a thread, over links that buffer nothing."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import in_order
from commbench.benchmarks.collectives.ring import rings, run_rings
from commbench.core.collective import OPS
from commbench.core.collectives import COLLECTIVES
from commbench.worker.backends.backend import Handles, Operation

DEADLOCK_S = 30


class Exchange:
    """A send is done only once its receiver has posted, and the data moves as late as it may."""

    def __init__(self, inboxes, rank, sent, received):
        self.sent, self.received, self.arrived = sent, received, threading.Event()
        self.outbox = inboxes[(rank + 1) % len(inboxes)]
        if len(received):
            inboxes[rank].put(self)

    def wait(self):
        if len(self.sent):
            theirs = self.outbox.get(timeout=DEADLOCK_S)
            assert theirs.received.shape == self.sent.shape
            theirs.received.copy_(self.sent)
            theirs.arrived.set()
        assert not len(self.received) or self.arrived.wait(DEADLOCK_S)


def reduced(rows, op):
    ways = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}
    return rows.sum(0) / len(rows) if op == "avg" else ways[op](rows, 0)


@given(
    st.sampled_from([name for name, one in COLLECTIVES.items() if one.has_ring]),
    st.sampled_from(OPS),
    st.integers(1, 7),
    st.lists(st.integers(1, 23), min_size=1, max_size=4),
    st.integers(0, 6),
)
def test_a_ring_gives_what_the_collective_must(name, op, size, lengths, root):
    root %= size
    generator = torch.Generator().manual_seed(0)
    scale = size if name == "reduce-scatter" else 1
    # For each chunk, a row a rank.
    inputs = [
        torch.randint(1, 50, (size, scale * n), generator=generator).double() for n in lengths
    ]
    inboxes = [queue.SimpleQueue() for _ in range(size)]

    def on(rank):
        transfers = []
        for rows, length in zip(inputs, lengths, strict=True):
            source = rows[rank].clone()
            room = {"allgather": size * length, "reduce-scatter": length}.get(name)
            result = source if room is None else torch.zeros(room, dtype=torch.float64)
            transfers.append(Operation(COLLECTIVES[name], op, root, source, result))
        steps = rings(transfers, [torch.empty_like(one.source) for one in transfers], rank, size)
        run_rings(steps, lambda sent, received: Exchange(inboxes, rank, sent, received))
        return transfers

    with ThreadPoolExecutor(size) as pool:
        by_rank = list(pool.map(on, range(size)))
    for rank, transfers in enumerate(by_rank):
        for rows, transfer in zip(inputs, transfers, strict=True):
            expected = {
                "allreduce": reduced(rows, op),
                "broadcast": rows[root],
                "allgather": rows.flatten(),
                "reduce-scatter": reduced(rows, op).tensor_split(size)[rank],
            }[name]
            assert torch.equal(transfer.result, expected)
            # Timed again and again, an input that changed would overflow.
            assert transfer.source is transfer.result or torch.equal(transfer.source, rows[rank])
    assert all(inbox.empty() for inbox in inboxes)


@pytest.mark.parametrize(
    ("name", "chunks", "message_times"),
    [("broadcast", 1, 7), ("broadcast", 64, 70 / 64), ("allreduce", 64, 14 / 8)],
)
def test_a_ring_pipelines_on_an_in_order_stream(name, chunks, message_times):
    size, length = 8, 512

    def calls_of(rank):
        def enqueue(sent, received):
            pairs = (rank, (rank + 1) % size, sent), ((rank - 1) % size, rank, received)
            calls.append(
                [in_order.transfer(a, b, duration=len(data)) for a, b, data in pairs if len(data)]
            )
            return Handles(())

        calls, parts = [], torch.zeros(length).chunk(chunks)
        operations = [Operation(COLLECTIVES[name], "sum", 3, part, part) for part in parts]
        run_rings(rings(operations, parts, rank, size), enqueue)
        return calls

    assert in_order.finish_time(map(calls_of, range(size))) / length == message_times
