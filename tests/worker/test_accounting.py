import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from commbench.analysis.pipeline import bubble_by_round
from commbench.worker.steps.live_memory import peak_bytes
from commbench.worker.steps.transfers import Recording, Silence

CPU = torch.device("cpu")


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1000)), min_size=1, max_size=20))
def test_the_peak_is_the_most_that_is_held_at_once(moves):
    kept, unrelated = torch.zeros(77, dtype=torch.uint8), torch.zeros(10**5)

    def step():
        slots = {}
        for slot, size in moves:
            slots.pop(slot, None)
            slots[slot] = torch.zeros(size, dtype=torch.uint8)[1:]
        slots.clear()
        # Met last, but there all along.
        kept.add_(1)

    totals = [sum(dict(moves[: done + 1]).values()) for done in range(len(moves))]
    assert peak_bytes(step, CPU) == max(totals) + 77 < unrelated.nbytes


def test_a_storage_that_is_resized_counts_only_while_it_is_large():
    gathered = [torch.zeros(1000, dtype=torch.uint8) for _ in range(3)]
    for one in gathered:
        one.untyped_storage().resize_(0)

    def step():
        for one in gathered:
            one.untyped_storage().resize_(1000)
            one.fill_(1).sum(dtype=torch.uint8)
            one.untyped_storage().resize_(0)

    assert peak_bytes(step, CPU) == 1001


@pytest.fixture
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_silence_sends_nothing_and_a_tap_leaves_no_trace(alone):
    sent, received, recording = torch.full((64,), 5.0), torch.full((64,), torch.nan), Recording()
    with Silence().holding():
        dist.all_to_all_single(received, sent)
    assert received.abs().max() < 1
    with recording.listening():
        dist.all_to_all_single(received, sent)
        with pytest.raises(RuntimeError, match="cannot count"):
            dist.all_gather([received], sent)
    dist.all_reduce(sent)
    assert received.equal(sent)
    assert [(one.collective, one.calls) for one in recording.traffic()] == [("alltoall", 1)]


def test_the_bubble_of_an_ideal_pipeline_is_the_theorys():
    # Four microbatches of 1 + 2 s on two ranks: the second starts 1 s late and ends 2 s early.
    phases = {"forward_s": [[4.0], [4.0]], "backward_s": [[8.0], [8.0]], "idle_s": [[3.0], [1.0]]}
    assert bubble_by_round({name: np.array(one) for name, one in phases.items()}) == [0.25]
