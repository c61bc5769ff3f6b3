import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.core.errors import UsageError
from commbench.core.models import ModelProfile
from commbench.host.machine import Machine
from commbench.planning.planner import make_plan
from commbench.planning.requests import make_requests

MACHINE = Machine(2, 2**34, gpus=0, torch_has_gpu=False, can_pace=True, can_pin=True)
MIXED = ModelProfile(900, 800, "bfloat16+float32", 3, None, 10, 0.001)


def plan(command):
    benchmark, *words = shlex.split(command)
    names = (word[2:].replace("-", "_") for word in words[::2])
    (request,) = make_requests(benchmark, dict(zip(names, words[1::2], strict=True)))
    return make_plan(request, MACHINE, lambda inspection: MIXED)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("3d-step --tp 3 --ranks 3", "--tp 3 does not divide the number of heads, which is 8"),
        ("3d-step --tp 2 --pp 2", "needs 4 ranks or a multiple of that, and the run has 2"),
        ("3d-step --tp 2 --model gpt:vocab=255", "does not divide the vocabulary"),
        ("3d-step --tp 2 --sequence-parallel on --seq 5", "does not divide --seq"),
        ("3d-step --sequence-parallel on", "needs --tp 2 or more"),
        ("3d-step --tp 2 --schedule gpipe", "needs a pipeline"),
        ("3d-step --schedule 1f1b --microbatches 1", "needs 2 --microbatches or more"),
        ("3d-step --schedule interleaved --microbatches 3", "a multiple of 2 --microbatches"),
        ("3d-step --model tiny --interleave 3", "6 stages: too many for 2 layers"),
        ("3d-step --batch 3 --microbatches 2", "does not divide the batch size per replica"),
        ("3d-step --ranks 4 --global-batch 3", "is not divisible by 2 data-parallel replicas"),
        ("3d-step --model resnet50", "splits the built-in transformer"),
        ("3d-step --schedule gpip", "Did you mean gpipe"),
        ("fsdp-step --shard-size 3", "does not divide the number of ranks"),
        ("fsdp-step --layers-per-group 0", "between 1 and"),
        ("fsdp-step --zero 1", "between 2 and 3"),
        ("fsdp-step --chunks 1M", "does not apply to fsdp-step"),
        ("fsdp-step --model a.b:c", "must have one dtype"),
        ("ps-step --servers 2", "leaves no worker"),
        ("ps-step --chunks default", "takes sizes above 0"),
        ("ps-step --chunks 1K", "limit of 4096 chunks"),
        ("ps-step --ranks 4 --global-batch 4", "is not divisible by 3 workers"),
        ("embedding-step --tables 1", "needs a table for each of 2 ranks"),
        ("embedding-step --rows 1 --sharding row", "needs a row for each of 2 ranks"),
        ("embedding-step --model tiny", "has its own recommender"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_cause(command, cause):
    with pytest.raises(UsageError, match=cause):
        plan(command)


@given(*[st.integers(1, 4)] * 3, st.integers(1, 24))
def test_any_layout_is_refused_or_keeps_the_global_batch(tp, pp, dp, total):
    try:
        made = plan(f"3d-step --tp {tp} --pp {pp} --ranks {tp * pp * dp} --global-batch {total}")
    except UsageError:
        assert total % dp or tp == 3
        return
    for case in made.cases:
        assert case.global_batch(tp * pp * dp) == total and case.batch % case.microbatches == 0


@pytest.mark.parametrize(
    "command",
    [
        "fsdp-step --layers-per-group 3,all,99 --zero 2,3 --recompute on --shard-size 1,2",
        "3d-step --microbatches 2,3",
        "ps-step --ranks 4 --servers 1,2 --host-sum on",
        "embedding-step --forward-only on,off --dim 8",
    ],
)
def test_the_stored_command_repeats_the_cases(command):
    made = plan(command)
    assert len(set(made.cases)) == len(made.cases) > 2
    assert plan(made.command.removeprefix("commbench ")).cases == made.cases


@pytest.mark.parametrize(
    ("command", "owner"),
    [
        ("fsdp-step", "rank"),
        ("3d-step --tp 1 --pp 1", "rank"),
        ("3d-step --tp 2", "replica"),
        ("3d-step --pp 2", "replica"),
    ],
)
def test_a_batch_that_ranks_share_is_not_called_a_ranks(command, owner):
    case = plan(f"{command} --batch 4 --seq 16").cases[0]
    assert case.batch_name() == f"4 x 16 tokens per {owner}"
