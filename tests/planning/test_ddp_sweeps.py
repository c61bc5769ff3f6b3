import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.benchmarks.tune.spec import TuneCase
from commbench.core.errors import UsageError
from commbench.core.models import MODELS, ModelProfile, known_shape, model_name
from commbench.host.machine import Machine
from commbench.planning.planner import make_plan
from commbench.planning.requests import Request

MIB = 2**20
MACHINE = Machine(2, 2**34, gpus=0, torch_has_gpu=False, can_pace=True, can_pin=True)
WITH_UNUSED = ModelProfile(900, 800, "float32", 3, None, 10, 0.001, unused_tensors=2)


def plan(benchmark="ddp-step", **options):
    options = {"link": "native", "chunks": "default"} | options
    return make_plan(Request(benchmark, options), MACHINE, lambda inspection: WITH_UNUSED)


def test_a_gpt_is_the_60m_with_other_dimensions():
    assert known_shape(model_name("GPT: heads=8, Hidden=512,layers=16")) == MODELS["60m"]
    (case,) = plan(model="gpt:heads=12,layers=12,hidden=768").cases
    assert (case.model, case.size_bytes) == ("gpt:layers=12,hidden=768,heads=12", 4 * 99_211_776)


@given(st.text("gpthf:=,.y/_~01 \0layers", max_size=16) | st.text())
def test_any_model_name_is_refused_clearly_or_read_the_same_again(text):
    try:
        name = model_name(text)
    except UsageError:
        return
    assert model_name(name) == name


def test_knobs_multiply_and_the_stored_command_repeats_them():
    made = plan(accumulate=[1, 4], compress="FP16,powersgd:1,powersgd", static_graph=True)
    assert [(case.accumulate, case.compress, case.static_graph) for case in made.cases] == [
        *((1, "fp16", True), (1, "powersgd", True), (4, "fp16", True), (4, "powersgd", True))
    ]
    assert shlex.split(made.command)[-2:] == ["--static-graph", "True"]


def test_a_global_batch_covers_all_ranks_and_passes():
    assert [case.batch for case in plan(global_batch=16, accumulate="1,4").cases] == [8, 2]


def test_unused_parameters_are_searched_for_unless_the_graph_is_static():
    cases = plan(model="some.module:build", static_graph="off,on").cases
    assert [(case.find_unused, case.size_bytes, case.batch) for case in cases] == [
        *((True, 800, 3), (False, 800, 3))
    ]


def test_a_static_graph_is_refused_where_the_model_rules_it_out():
    model = replace(WITH_UNUSED, static_graph_obstacle="it varies.")
    with pytest.raises(UsageError, match="--static-graph: it varies"):
        make_plan(
            Request("tune", {"model": "a:b", "static_graph": True}), MACHINE, lambda task: model
        )


@given(st.integers(1, 2**36))
def test_ddp_turns_the_reported_cap_back_into_the_same_bytes(cap_bytes):
    case = TuneCase(benchmark="tune").chunked(cap_bytes)
    assert int(case.bucket_cap_mb * MIB) == cap_bytes


def test_caps_are_reported_as_they_were_typed():
    cases = plan(chunks="0.1M,2.4M/25M,1K").cases
    assert [case.bucket_cap_mb for case in cases] == [1 / 1024, 0.1, (2.4, 25)]


@pytest.mark.parametrize(
    ("benchmark", "options", "cause"),
    [
        ("tune", {"compress": "none,fp16"}, "--compress takes one value"),
        ("tune", {"ranks": 1}, "2 ranks or more"),
        ("tune", {"model": "gpt:hidden=100,heads=3"}, "is not divisible"),
        ("tune", {"model": "gpt:layer=3"}, "Did you mean layers"),
        ("tune", {"model": "gpt:layers=0"}, "between 1 and"),
        ("tune", {"model": "gpt:layers=1,layers=2"}, "twice"),
        ("tune", {"model": "hf:"}, "needs a name"),
        ("tune", {"model": "distilbert/distilgpt2"}, "hf:NAME"),
        ("tune", {"model": "a/b:build"}, "cannot read"),
        ("tune", {"model": "a.b:build", "find_unused": False}, "leaves 2 parameter tensors"),
        ("ddp-step", {"accumulate": 0}, "between 1 and"),
        ("ddp-step", {"accumulate": "1.5"}, "whole number"),
        ("ddp-step", {"global_batch": 6, "accumulate": 2}, "2 ranks x --accumulate 2"),
        ("ddp-step", {"compress": "fp16:2"}, "only powersgd"),
        ("ddp-step", {"chunks": "1M/"}, "not a size"),
        ("allreduce", {"chunks": "1M/2M"}, "DDP only"),
    ],
)
def test_refusals_name_the_cause(benchmark, options, cause):
    with pytest.raises(UsageError, match=cause):
        plan(benchmark, **options)
