import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import made_up
import own_models
from commbench.benchmarks.fsdp.workload import FullySharded
from commbench.benchmarks.parameter_server.workload import in_ready_order
from commbench.benchmarks.steps.live_memory import peak_bytes
from commbench.benchmarks.strategies.reference import Reference
from commbench.benchmarks.strategies.transfers import NoComm, StepTransfers
from commbench.core.case import NO_COMM
from commbench.reports.rows import summary_rows
from commbench.worker.models import load_trainable
from commbench.worker.models.layers import sharding_obstacle
from commbench.worker.peers import Peers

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
    sent, received, recording = (
        torch.full((64,), 5.0),
        torch.full((64,), torch.nan),
        StepTransfers(),
    )
    with NoComm().active():
        dist.all_to_all_single(received, sent)
    assert received.abs().max() < 1
    with recording.active():
        dist.all_to_all_single(received, sent)
        with pytest.raises(RuntimeError, match="cannot count"):
            dist.all_gather([received], sent)
    dist.all_reduce(sent)
    assert received.equal(sent)
    assert [(one.collective, one.calls) for one in recording.traffic()] == [("alltoall", 1)]


def test_the_bubble_of_an_ideal_pipeline_is_the_theorys():
    # Four microbatches of 1 + 2 s on two ranks: the second starts 1 s late and ends 2 s early.
    phases = {"forward_s": [[4.0], [4.0]], "backward_s": [[8.0], [8.0]], "idle_s": [[3.0], [1.0]]}
    samples = phases | {NO_COMM + name: one for name, one in phases.items()} | {"compute_s": [15.0]}
    layout = {"tp": 1, "pp": 2, "microbatches": 4, "schedule": "gpipe", "interleave": 1}
    made = made_up.result(
        [15.0], samples=samples, benchmark="3d-step", model="60m", batch=4, seq=8, **layout
    )
    (row,) = summary_rows([made_up.run(made)])
    assert (row["bubble"], row["bubble_theory"], row["bubble_s"]) == (0.25, 0.25, 3.0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_step_with_nan_gradients_and_no_learning_leaves_the_weights(alone, precision):
    model = f"{own_models.__file__}:fussy"
    case = made_up.case("fsdp-step", model=model, batch=4, precision=precision, optimizer="sgd")
    peers = Peers(0, 1, CPU, "gloo", None)
    reference, strategy = Reference(FullySharded, case, peers), FullySharded(case, peers)
    assert reference.first_step_problem(strategy) is None
    before = [weight.clone() for _, weight in strategy.weights()]
    with strategy.without_comm(NoComm()):
        strategy._trainable.args[0].fill_(torch.nan)
        strategy.step(learn=False)
    assert all(map(torch.equal, before, (weight for _, weight in strategy.weights())))


def test_gradients_are_pushed_in_the_order_in_which_they_get_ready():
    whole = load_trainable(f"{own_models.__file__}:fussy", None, None, 0, CPU)
    order = [
        name.split(".")[0] + "?" * ("unused" in name) for name in in_ready_order(whole, "float32")
    ]
    assert order == ["3", "3", "2", "1", "1", "0", "0", "3?", "3?"]


def test_what_fsdp_cannot_shard_is_said():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    assert sharding_obstacle(model) is None and "no layers" in sharding_obstacle(model[0])
    model[1].weight = model[0].weight
    assert "1.weight is shared" in sharding_obstacle(model)
    model.scale = torch.nn.Parameter(torch.tensor(1.0))
    assert "scale has no dimension" in sharding_obstacle(model)
