"""What tables, figures and files make of a `tune` run with chosen samples."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import commbench
from commbench.analysis.stopping import precision
from commbench.core.results import Span
from commbench.jobs.tune.candidates import FsdpCandidates
from commbench.jobs.tune.spec import JobCapCase
from commbench.loading import read_results
from commbench.reports.figures import build_figures
from commbench.reports.rows import summary_rows
from commbench.reports.run_tables import run_lines
from commbench.store.parquet import write_run
from made_up import MIB, run, step

NOISE = [0.0, 0.01, -0.01, 0.02, -0.02, 0.005]


def timed(level_s, cap, predicted_s, rounds=6, **settings):
    times = [level_s + (noise if cap == "default" else -noise) for noise in NOISE[:rounds]]
    made = step(times, "none", buckets=(int(1000 * predicted_s),), benchmark="tune", **settings)
    facts = replace(made.facts, predicted_s=predicted_s)
    samples = {"time_s": made.samples["time_s"]}
    return replace(made, case=made.case.chunked(cap), facts=facts, samples=samples)


def tuning(uneven_s, **settings):
    # The lowest prediction of all was never timed, and must not be recommended.
    untimed = replace(timed(1, MIB, 0.5, **settings), samples={})
    uneven = timed(uneven_s, (MIB, MIB // 2 * 5), 1.7, **settings)
    return run(
        timed(2, "default", 1.9, **settings), untimed, timed(2, 4 * MIB, 1.8, **settings), uneven
    )


def recommended(made):
    return [row["bucket_cap_mb"] for row in summary_rows([made]) if row["recommended"]]


def test_a_proven_gain_gives_the_line_to_paste():
    made = tuning(1.6, static_graph=True)
    assert recommended(made) == [(1, 2.5)]
    lines = run_lines(made)
    call = "DistributedDataParallel(model, bucket_cap_mb_list=[1, 2.5], static_graph=True)"
    assert lines[-1].strip() == call
    assert "takes 20.1% less time than the default (95% interval" in " ".join(lines)


@pytest.mark.parametrize(
    ("made", "words"),
    [(tuning(1.99), "nothing measurably beats"), (tuning(1.0, rounds=1), "needs more than")],
)
def test_without_proof_the_default_is_recommended(made, words):
    assert recommended(made) == [None]
    text = " ".join(run_lines(made))
    assert words in text and "DistributedDataParallel" not in text


def test_a_file_keeps_predicted_rows_apart_even_where_one_comes_first(tmp_path):
    made = tuning(1.6)
    made = replace(made, results=(made.results[1], made.results[0], *made.results[2:]))
    write_run(made, tmp_path / "a.parquet")
    rows = summary_rows([read_results(tmp_path / "a.parquet")[0]])
    assert rows == summary_rows([made])
    assert [row["source"] for row in rows] == ["predicted", *["measured"] * 3]


def test_the_curve_is_predicted_and_the_dots_are_measured():
    (axes,) = dict(build_figures([tuning(1.6)], print))["tune"].axes
    drawn = {}
    for line in axes.lines:
        drawn.setdefault(line.get_marker(), []).extend(line.get_ydata())
    assert drawn[""] == [0.5, 1.8] and sorted(drawn["_"]) == [1.7, 1.9]
    assert sorted(drawn["o"]) == pytest.approx([1.6, 2, 2], abs=0.01)
    assert drawn["*"] == pytest.approx([1.6], abs=0.01)


def test_the_timeline_shows_the_slowest_ranks_phases_buckets_and_tail():
    def spans(end_s):
        parts = [("forward", 0, 1), ("transfer", 2, 4), ("transfer", 3, 5), ("backward", 1, 5.5)]
        return tuple(Span(0, *part) for part in (*parts, ("optimizer", 5.5, end_s)))

    made = run(replace(step([7.0] * 6, "default"), timelines=(spans(6), spans(7))))
    (axes,) = dict(build_figures([made], print))["timeline"].axes
    extents = [
        [(min(path.vertices[:, 0]), max(path.vertices[:, 0])) for path in boxes.get_paths()]
        for boxes in axes.collections
    ]
    assert extents == [[(0, 1)], [(1, 5.5)], [(5.5, 7)], [(3, 5.5)], [(2, 4), (3, 5)]]
    assert "2 buckets, tail 2.50 s" in axes.get_yticklabels()[0].get_text()


def test_a_timeline_is_as_long_as_the_tables_step():
    parts = [("forward", 0, 1), ("transfer", 2, 3), ("backward", 1, 3), ("optimizer", 3, 4)]
    spans = tuple(Span(0, *part) for part in parts)
    made = run(replace(step([6.0] * 6, "default"), timelines=(spans, spans)))
    (axes,) = dict(build_figures([made], print))["timeline"].axes
    ends = [max(boxes.get_paths()[0].vertices[:, 0]) for boxes in axes.collections]
    assert ends[:3] == [1.5, 4.5, 6]


@pytest.mark.parametrize("in_job", [False, True])
@pytest.mark.parametrize(("noise", "expected"), [(0.1, "PRECISE"), (10, "ROUGH")])
def test_both_tuners_stop_once_the_gain_is_known(in_job, noise, expected):
    results = []
    for cap, level_s, sign in (("default", 2, 1), (MIB, 1.5, -1)):
        made = timed(level_s, cap, level_s)
        samples = {"time_s": level_s + sign * noise * np.array([NOISE] * 2)}
        case = JobCapCase(benchmark="tune", size_bytes=MIB, in_use=cap == "default").chunked(cap)
        results.append(replace(made, samples=samples, case=case if in_job else made.case))
    assert precision(results).name == expected


def test_an_fsdp_setting_is_tried_only_if_every_rank_has_the_memory():
    (job,) = commbench.load(Path(__file__).parents[1] / "fixtures/format-8-profile.parquet")
    needs = {"reshard_after_forward=False": 100, "forward prefetch": 10}

    def tried(*spare_bytes):
        reports = [{"extra_bytes": needs, "spare_bytes": one} for one in spare_bytes]
        return [case.extra_memory_bytes for case in FsdpCandidates(job, reports, ()).cases]

    assert (tried(999, 999), tried(999, 150), tried(20, 999)) == (
        [0, 100, 10, 110],
        [0, 100, 10],
        [0, 10],
    )
    with pytest.raises(commbench.UsageError, match="too close to what is free"):
        tried(999, 5)
