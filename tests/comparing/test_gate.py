"""No clear slowdown, and no unfinished run, passes `compare`."""

from dataclasses import replace

import pytest
from made_up_logs import nccl_log

from commbench import api
from commbench.reports.comparison import conclusion_lines
from commbench.store.parquet import write_run
from driving import commbench, flat, rows_of
from made_up import MIB, imported, result, run
from made_up_traces import job, retimed, write


def sweep(factor, **fields):
    return run(*(result([factor] * 9, MIB << n) for n in range(14)), **fields)


def gate(base, new, strict=False):
    return api.match_and_compare(base, new, None, "5%", strict)


def test_an_unproven_slowdown_exits_4_and_prints_the_command_that_settles_it(tmp_path):
    command = "commbench allreduce --sizes 1M..8G --launches 1"
    for name, factor in (("base", 1), ("near", 1.19), ("slow", 1.5)):
        write_run(sweep(factor, command=command), tmp_path / f"{name}.parquet")
    done = commbench("compare", "base.parquet", "slow.parquet", cwd=tmp_path, code=4)
    assert "14 unclear" in done.stdout and "NEW looks 50% slower" in done.stdout
    assert done.stdout.endswith("\n    commbench allreduce --sizes 1M..8G --launches 5\n")
    (row, *_) = rows_of("compare", "base.parquet", "slow.parquet", cwd=tmp_path, code=4)
    assert (row["passed"], row["regression"]) == (False, False)
    commbench("compare", "base.parquet", "near.parquet", cwd=tmp_path)


def test_a_slow_run_does_not_hide_among_others():
    def others():
        return [run(result([1] * 9, benchmark=name)) for name in ("reduce", "reduce-scatter")]

    assert not gate([sweep(1), *others()], [sweep(1.4), *others()]).passes


@pytest.fixture
def traced(tmp_path_factory):
    def run_of(steps_ms, name="job", later_s=0, change=lambda event: None):
        traces, folder = job(steps=len(steps_ms)), tmp_path_factory.mktemp("traced")
        for event in (event for trace in traces for event in trace["traceEvents"]):
            change(event)
        return api.import_logs(write(folder / name, retimed(traces, steps_ms, later_s)), folder)

    return run_of


@pytest.mark.parametrize(
    ("base_ms", "new_ms", "verdict", "passes"),
    [
        ([220, 224, 222], [330, 338, 334], "slower", False),
        ([220, 224, 222], [250, 254, 252], "slower", False),
        ([220, 221, 222], [222, 221, 220], "same", True),
        ([150, 300, 216], [330, 400, 272], "unclear", False),
        # A stalled step in BASE leaves the means equal.
        ([222, 222, 558], [334, 334, 334], "unclear", False),
        ([222], [290], "unclear", False),
    ],
)
def test_a_job_is_judged_by_the_scatter_of_its_steps(traced, base_ms, new_ms, verdict, passes):
    judged = gate(traced(base_ms), traced(new_ms))
    assert (judged.verdict, judged.passes) == (verdict, passes)


def test_a_jobs_collectives_never_gate(traced):
    def quicker(event):
        if event["name"].startswith("ncclKernel"):
            event["dur"] /= 10

    judged = gate(traced([99, 99.5, 99], change=quicker), traced([99, 99, 99.5]), strict=True)
    (call,) = (one for one in judged.comparisons if one.new.row.scope == "collective")
    assert (call.verdict, call.is_regression, judged.passes) == ("slower", False, True)


def test_several_jobs_are_matched_by_name(traced):
    small, large = [100, 101, 100], [400, 401, 400]
    base = [*traced(small, "small"), *traced(large, "large", 9)]
    assert gate(base, [*traced(large, "large", 20), *traced(small, "small", 30)]).passes
    assert gate(base, traced([200, 201, 200], "small", 30)).fails


@pytest.mark.parametrize("outcome", ["unfinished", "interrupted", "failed"])
def test_a_run_that_ended_before_its_checks_fails(outcome):
    base, earlier, ended = sweep(1), sweep(1), sweep(1, outcome=outcome)
    unchecked = replace(ended, results=tuple(replace(one, partial=True) for one in ended.results))
    empty, begun = (replace(ended, results=ended.results[:count]) for count in (0, 1))
    other = replace(empty, command="commbench broadcast")
    for new in ([unchecked], [empty], [earlier, empty], [earlier, begun], [earlier, other]):
        assert gate(base, new).fails
    assert gate(base, [empty, sweep(1)]).passes


def test_of_undated_logs_the_worst_counts_whatever_their_names(tmp_path):
    for name, gb_s in (("base/a", 10), ("new/a", 5), ("new/b", 10.01), ("other/a", 10.02)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(nccl_log(gb_s=gb_s))
    (tmp_path / "other/b").write_text(nccl_log(gb_s=5))
    for side in ("base", "new", "other"):
        api.import_logs(tmp_path / side, tmp_path / f"{side}-out")
    assert gate(tmp_path / "base-out", tmp_path / "other-out").fails
    done = commbench("compare", "base-out", "new-out", cwd=tmp_path, code=1)
    assert "the logs do not say which is later" in flat(done.stdout)


def test_a_log_whose_largest_sizes_slowed_does_not_pass():
    (base,) = imported(nccl_log(sizes=[8 << n for n in range(23)]))
    results = tuple(
        replace(one, facts=replace(one.facts, reported_s=1.6 * one.facts.reported_s))
        if one.case.size_bytes >= 16 * MIB
        else one
        for one in base.results
    )
    judged = gate(base, replace(base, run_id="new", results=results))
    command = "commbench allreduce --sizes 8..33554432 --chunks none --mode back-to-back"
    assert not judged.passes and command in conclusion_lines(judged)[-1]
