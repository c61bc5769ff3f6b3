import contextlib
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.core.errors import UsageError
from commbench.core.results import CaseResult
from commbench.host.machine import Machine
from commbench.planning.planner import make_plan
from commbench.planning.requests import errors_at
from commbench.planning.resuming import resume
from commbench.planning.reuse import batches
from commbench.planning.suites import Suite, load_suite, shipped_suites
from made_up import result, run

MACHINE = Machine(2, 2**36, gpus=0, torch_has_gpu=False, can_pace=True, can_pin=True)
SUITE = """# Größen
label = "naïve"
sizes = ["1K", 2048]
chunks = "none"
env.NCCL_PROTO = "LL"

[[benchmark]]
name = ["allreduce", "barrier"]
dtype = "fp16,int8"
env = { NCCL_ALGO = ["Ring", "Tree"], NCCL_P2P_DISABLE = true }

[[benchmark]]
name = "ddp-step"
model = "tiny"
global-batch = [2, 4]
compress = ["none", "fp16"]
link = "native"
"""
MY = Suite("my", (), datetime(2020, 1, 1, tzinfo=UTC))
ONE = '[[benchmark]]\nname = "allreduce"\n'


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "my.toml"

    def loaded(text, **overrides):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_suite(path, overrides)

    return loaded


def plans(suite):
    made = []
    for request in suite.requests:
        with errors_at(request.origin):
            made.append(make_plan(request, MACHINE, None))
    return made


def test_lists_make_a_matrix_of_what_one_run_cannot_sweep(load):
    made = plans(load(SUITE))
    assert [(one.benchmark, one.env.get("NCCL_ALGO"), len(one.cases)) for one in made] == [
        *[("allreduce", "Ring", 2)] * 2,
        *[("allreduce", "Tree", 2)] * 2,
        *(("barrier", "Ring", 1), ("barrier", "Tree", 1)),
        *[("ddp-step", None, 2)] * 2,
    ]
    assert [one.cases[0].dtype for one in made[:2]] == ["float16", "int8"]
    assert [one.cases[0].batch for one in made[-2:]] == [1, 2]
    assert made[0].command.startswith("NCCL_ALGO=Ring NCCL_P2P_DISABLE=1 NCCL_PROTO=LL commbench ")
    assert [len(batch) for batch in batches(made)] == [3, 3, 2]


def test_flags_take_the_place_of_the_files_settings(load):
    made = plans(load(ONE + "iters = [5, 6]\nranks = 8", iters=9, ranks="2..4"))
    assert [(one.sampling.iters, one.world.world_size) for one in made] == [(9, 2), (9, 4)]
    with pytest.raises(UsageError, match="--link applies to no benchmark"):
        load('[[benchmark]]\nname = "barrier"', link="1gbit")


def test_ranks_that_were_paced_never_serve_the_native_link(load):
    links = ("native", "native,1gbit", "native", "1gbit")
    made = plans(load("".join(f'{ONE}sizes = 8\nlink = "{link}"\n' for link in links)))
    assert batches(made) == [[made[0], made[1], made[3]], [made[2]]]


def test_a_secret_reaches_the_ranks_but_not_the_record(load):
    suite = load(ONE + 'env.HF_TOKEN = "hush"')
    (made,), (request,) = plans(suite), suite.requests
    assert request.actual_env == {"HF_TOKEN": "hush"} and "hush" not in f"{made}{request}"


def test_nothing_that_is_recorded_depends_on_a_hidden_value(load):
    def recorded(first, second):
        return [plan.env for plan in plans(load(ONE + f'env.DB = ["{first}", "{second}"]'))]

    assert recorded("hunter2", "hunter3") == [{"DB": "hidden:1"}, {"DB": "hidden:2"}]
    assert recorded("other", "words") == recorded("hunter2", "hunter3")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, ending):
    assert load(SUITE.replace("\n", ending).encode(encoding)) == load(SUITE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE + "size = 1", r"my\.toml, benchmark 1: unknown key 'size'\. Did you mean sizes\?"),
        ("itres = 1\n" + ONE, r"my\.toml: unknown key 'itres'\. Did you mean iters\?"),
        ('[[benchmarks]]\nname = "allreduce"', "Did you mean benchmark"),
        (ONE + '[[benchmark]]\nname = "alreduce"', "benchmark 2: name: .* Did you mean allreduce"),
        (ONE + 'dtype = ["fp16", "flaot32"]', r"\(allreduce\): dtype: .* Did you mean float32"),
        (ONE + 'iters = "many"', r"\(allreduce\): iters: input should be a valid integer"),
        (ONE + 'out = "x"', "Give --out on the command line"),
        (ONE + 'NCCL_ALGO = "Ring"', "write env.NCCL_ALGO"),
        (ONE + 'modle = "tiny"', "Did you mean mode or model"),
        (ONE + "root = 1", "the key root does not apply to allreduce"),
        ('model = "tiny"\n' + ONE, r"my\.toml: the key model does not apply to allreduce"),
        (ONE + "sizes = 1M", r"line 3.* That line is: sizes = 1M \(text needs"),
        (ONE + "dtype = []", "dtype: the list is empty"),
        (ONE + "iters = true", "iters: true and false are not valid"),
        (ONE + "env.DB = hunter2", r"That line is: env\.DB = \*\*\* \(text needs"),
        (ONE + "env.A.B = 1", r"env\.A must be text"),
        (ONE + f"iters = {list(range(1, 40))}\nwarmup = {list(range(40))}", "too many runs"),
        ("[[benchmark]]\nsizes = 8", "the key name is missing"),
        ("", r"needs one or more \[\[benchmark\]\]"),
        (b"\n# caf\xe9", "line 2: this is not UTF-8"),
    ],
)
def test_errors_name_the_file_and_the_key(load, text, cause):
    with pytest.raises(UsageError, match=cause):
        plans(load(text))


VALUES = st.sampled_from(
    [
        "1",
        "-1",
        "1.5",
        "nan",
        "true",
        '""',
        '"1K"',
        "[]",
        "[[1]]",
        "[1, {a = 1}]",
        "{}",
        "2020-01-01",
    ]
)
KEYS = st.sampled_from(
    ["name", "env", "benchmark", "sizes", "ranks", "timeout", "pin", "label", "groups", "expect"]
)


@given(st.dictionaries(KEYS, VALUES, max_size=1), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_value_under_any_key_is_planned_or_explained(load, top, own):
    tables = (top, {"name": '"allreduce"'} | own)
    text = "[[benchmark]]\n".join("".join(f"{k} = {v}\n" for k, v in one.items()) for one in tables)
    with contextlib.suppress(UsageError):
        assert all(one.cases for one in plans(load(text)))


def test_every_shipped_suite_plans():
    made = {name: plans(load_suite(name, {})) for name in shipped_suites()}
    assert len({one.benchmark for one in made["collectives"]}) == 8
    assert {case.size_bytes for case in made["chunking-60m"][0].cases} == {4 * 60_000_000}
    assert all(len(batches(some)) == 1 for some in made.values())
    with pytest.raises(UsageError, match="Did you mean quick"):
        load_suite("quik", {})


def stored(plan, *statuses, suite_id="first"):
    results = [
        CaseResult(case, 0, status) for case, status in zip(plan.cases, statuses, strict=False)
    ]
    made = run(result([1.0]), world=plan.world, sampling=plan.sampling, env=plan.env)
    return replace(made, results=tuple(results), suite="my", suite_id=suite_id)


def test_resuming_leaves_out_what_finished_and_tries_what_failed_last(load):
    first, second = plans(load(ONE + 'sizes = "4..32"\nchunks = "none"\nenv.A = [1, 2]'))
    earlier = [stored(first, "ok", "wrong", "failed")]
    left, (kept,) = resume([first, second], MY, earlier, Path())
    rest, untouched, retried = (plan for (plan,) in batches(left))
    assert untouched == replace(second, suite="my", suite_id="first")
    assert [[case.size_bytes for case in plan.cases] for plan in (rest, retried)] == [[32], [16]]
    assert [one.status for one in kept.results] == ["ok", "wrong"]
    with_more_iters = replace(first, sampling=replace(first.sampling, iters=50))
    (again,), finished = resume([with_more_iters], MY, earlier, Path())
    assert (again.cases, finished) == (first.cases, [])


def test_only_the_latest_pass_of_that_suite_is_resumed(load):
    (plan,) = plans(load(ONE))
    old, new, resumed = (stored(plan, "ok", suite_id=name) for name in ("old", "new", "new"))
    other = replace(stored(plan, "ok", suite_id="other"), suite="other")
    _, finished = resume([plan], MY, [old, new, resumed, other], Path())
    assert [one.run_id for one in finished] == [new.run_id, resumed.run_id]


@pytest.mark.parametrize(("edited_after_s", "finished"), [(-1, 1), (1, 0)])
def test_a_run_with_a_hidden_value_is_repeated_after_an_edit(load, edited_after_s, finished):
    (plan,) = plans(load(ONE + 'env.DB = "hunter2"'))
    earlier = stored(plan, "ok")
    suite = replace(MY, written_at=earlier.started_at + timedelta(seconds=edited_after_s))
    assert len(resume([plan], suite, [earlier], Path())[1]) == finished


def test_bucket_cap_mb_and_chunks_override_each_other(tmp_path):
    path = tmp_path / "caps.toml"
    path.write_text('chunks = "none"\n[[benchmark]]\nname = "ddp-step"\nbucket_cap_mb = [5, 25]')
    for flags, caps in (({}, {5, 25}), ({"chunks": "1M"}, {1})):
        (made,) = plans(load_suite(path, flags))
        assert {case.bucket_cap_mb for case in made.cases} == caps
