from dataclasses import replace

import pytest
from made_up_logs import nccl_log

from commbench.benchmarks.collectives.plots import size_curves
from commbench.render.benchmark_row import verdicts
from commbench.render.plots.curves import name_curves, sweep_curves
from commbench.render.plots.figures import write_figures
from commbench.reports.figures import build_figures
from made_up import MIB, imported, result, run, step


def sweep(level=1.0, **settings):
    return [result([level * n] * 6, n * MIB, **settings) for n in (1, 4, 16)]


def figures(*runs):
    notes = []
    return dict(build_figures(runs, notes.append)), " ".join(notes)


def curves_in(axes):
    lines = [line for line in axes.lines if line.get_linestyle() != "None"]
    return [list(line.get_ydata()) for line in lines if line.get_marker() != "None"]


def test_the_headline_figure_shows_the_figures_and_marks():
    caps = {0: 1.9, 4 * MIB: 1.5, "default": 1.75, 256 * MIB: 2.0}
    made = run(*(step([time] * 6, cap, link="2.5gbit") for cap, time in caps.items()))
    figure = figures(made)[0]["overlap"]
    overlap, time = figure.axes
    assert curves_in(overlap) == [pytest.approx([0.1, 0.5, 0.25, 0])]
    assert curves_in(time) == [list(caps.values())]
    marks = {l.get_marker(): l.get_xdata()[0] for l in time.lines if l.get_linestyle() == "None"}  # noqa: E741
    assert marks == {"*": 4 * MIB, "o": 25 * MIB, "s": 256 * MIB}
    assert {"4 MiB", "256 MiB", "0 (per\ntensor)"} <= {t.get_text() for t in time.get_xticklabels()}
    legend = [text.get_text() for text in figure.subfigs[0].legends[0].get_texts()]
    assert legend == [
        "2.5gbit (emulated)",
        "best (shortest time)",
        "PyTorch's default",
        "single bucket",
    ]


@pytest.mark.parametrize(
    ("others", "proven"),
    [
        ([[1.5] * 6], True),
        # Too far off to tie, and too noisy to be beaten.
        ([[0.5, 0.6, 1.5, 1.6, 3, 4]], False),
        # The next quickest is beaten, but a noisier one ties.
        ([[1.05] * 6, [0.5, 0.6, 1.1, 1.2, 2, 2]], False),
    ],
)
def test_the_plot_and_the_verdict_agree_on_whether_a_strategys_best_is_proven(others, proven):
    times = enumerate([[1.0] * 6, *others], 1)
    made = run(*(step(one, n * MIB, benchmark="ps-step", servers=1) for n, one in times))
    legend = figures(made)[0]["overlap"].subfigs[0].legends[0]
    assert ("best (shortest time)" in [text.get_text() for text in legend.get_texts()]) == proven
    assert ("is best" in verdicts(made)[0].sentence) == proven


def test_of_identical_runs_the_latest_is_drawn():
    old, new = run(*sweep(1)), run(*sweep(2))
    drawn, notes = figures(new, old)
    assert curves_in(drawn["message-size"].axes[0]) == [[2, 8, 32]]
    assert f"latest is drawn: {new.run_id}" in notes


def test_a_cut_short_run_does_not_replace_a_whole_one():
    drawn, notes = figures(run(*sweep(1)), run(*sweep(2)[:2], outcome="interrupted"))
    assert curves_in(drawn["message-size"].axes[0]) == [[1, 4, 16], [2, 8]]
    assert "interrupted" in notes


def other_runs():
    base = run(*sweep())
    yield run(*sweep(dtype="int8")), "int8"
    yield run(*sweep(op="max")), "max"
    yield run(*sweep(mode="back-to-back")), "back-to-back"
    yield run(*sweep(link="1gbit")), "1gbit (emulated)"
    yield run(*sweep(benchmark="allgather")), "allgather"
    yield run(*sweep(), label="after"), "after"
    yield run(*sweep(), world=replace(base.world, pin=False)), "not pinned"
    ranks = tuple(replace(rank, environment={"NCCL_ALGO": "Tree"}) for rank in base.ranks)
    yield run(*sweep(), ranks=ranks), "NCCL_ALGO=Tree"


@pytest.mark.parametrize(("other", "word"), list(other_runs()))
def test_different_settings_get_curves_with_different_names(other, word):
    runs = [run(*sweep()), other]
    assert len(curves_in(figures(*runs)[0]["message-size"].axes[0])) == 2
    first, second = name_curves(size_curves(sweep_curves(runs)))[1]
    assert word in second and word not in first


def test_the_subtitle_claims_only_what_holds_for_the_curves():
    def names(*runs):
        return name_curves(size_curves(sweep_curves(runs)))

    shared, (reducing, rooted) = names(
        run(*sweep()), run(*sweep(benchmark="broadcast", op=None, root=1))
    )
    assert "sum" in reducing and "root 1" in rooted
    assert "sum" not in shared and "root" not in shared and "float32" in shared
    shared, legend = names(run(*sweep()), run(*sweep(link="1gbit")), run(*sweep(dtype="int8")))
    assert shared.startswith("Unless noted:") and "float32" in shared
    assert legend == ["native link", "1gbit (emulated)", "native link, int8"]


def test_an_overlap_run_with_one_chunk_size_is_drawn_beside_a_sweep():
    def overlapped(chunk, **settings):
        parts = {"compute_s": [1.0], "comm_s": [1.0]}
        return result([1.5], chunk=chunk, samples=parts, compute="1x", **settings)

    runs = run(overlapped(1024), overlapped(None)), run(overlapped(1024, benchmark="allgather"))
    assert curves_in(figures(*runs)[0]["overlap"].axes[0]) == [[0.5, 0.5], [0.5]]


def test_without_overlap_data_the_rest_is_drawn_and_the_command_named():
    drawn, notes = figures(run(*sweep(), result([3.0] * 6, 16 * MIB, chunk=MIB)))
    assert list(drawn) == ["message-size", "chunk-size"]
    assert "commbench ddp-step --model 60m" in notes


def test_wrong_cases_are_not_drawn():
    drawn, notes = figures(run(*sweep(), result([5.0] * 6, 64 * MIB, status="wrong")))
    assert curves_in(drawn["message-size"].axes[0]) == [[1, 4, 16]]
    assert "WRONG" in notes


@pytest.mark.parametrize(
    "results",
    [
        [result([1.0], chunk=1024)],
        [result([1.0], MIB, chunk=MIB), result([1.0], 2 * MIB, chunk=2 * MIB)],
        [result([[1.0]], size=4)],
        [step([1.0], 0)],
        [step([[1.0]], 0, compute=[[1.0]], comm=[[1.0]])],
        [step([1.0], "default"), step([1.1], 25 * MIB), step([1.2], "none")],
    ],
)
def test_the_barest_results_still_give_a_picture(tmp_path, results):
    (path,) = write_figures(lambda: build_figures([run(*results)], print), tmp_path, "png", print)
    assert path.read_bytes().startswith(b"\x89PNG")


def test_many_curves_go_on_several_pages():
    drawn, _ = figures(*(run(*sweep(), label=str(n)) for n in range(9)))
    assert {name: len(curves_in(figure.axes[0])) for name, figure in drawn.items()} == {
        "message-size": 5,
        "message-size-2": 4,
    }


def test_labels_are_drawn_as_typed(tmp_path):
    label = r"_$\frac{a$ <b>"
    (path,) = write_figures(
        lambda: build_figures([run(*sweep(), label=label), run(*sweep())], print),
        tmp_path,
        "svg",
        print,
    )
    assert r"_$\frac{a$ &lt;b&gt;" in path.read_text()


def on_ranks(ranks, *results, **fields):
    spread = (
        replace(one, samples={k: v[[0] * ranks] for k, v in one.samples.items()}) for one in results
    )
    return run(*spread, **fields)


def test_runs_that_differ_only_in_ranks_make_a_scaling_curve():
    def sized(ranks, level, **settings):
        sizes = [MIB << power for power in range(7)]
        return on_ranks(
            ranks, *(result([level * s / MIB] * 6, s, requested_bytes=s, **settings) for s in sizes)
        )

    outdated, other_type = sized(4, 9), sized(16, 1, dtype="int8")
    drawn, _ = figures(outdated, sized(8, 3), sized(2, 1), sized(4, 2), other_type)
    time, bandwidth = drawn["scaling"].axes
    assert curves_in(time) == [[n, 2 * n, 3 * n] for n in (1, 4, 16, 64)]
    assert [label.get_text() for label in time.get_xticklabels()] == ["2", "4", "8"]
    assert curves_in(bandwidth)[0] == pytest.approx([MIB / 1e9 * f for f in (1, 1.5 / 2, 1.75 / 3)])


def test_logs_of_two_clusters_make_no_one_scaling_curve():
    def logged(name, count, gb_s):
        text = nccl_log(hosts=[f"{name}{n}" for n in range(count)], gb_s=gb_s, sizes=[10**9])
        return imported(text)[0]

    drawn, _ = figures(logged("g", 2, 1), logged("g", 4, 1), logged("p", 8, 4), logged("p", 16, 4))
    times = {tuple(round(s, 2) for s in curve) for curve in curves_in(drawn["scaling"].axes[0])}
    assert times == {(1, 1), (0.25, 0.25)}


def test_steps_scale_at_a_fixed_global_batch_too():
    runs = [on_ranks(n, step([8 / n] * 6, "default", batch=8 // n)) for n in (2, 4)]
    figure = figures(*runs)[0]["scaling"]
    assert [curves_in(axes) for axes in figure.axes] == [[[4, 2]], [[2, 4]]]
    assert "global batch 8" in figure.axes[0].texts[0].get_text()


def test_runs_that_differ_only_in_batch_show_when_compute_takes_over():
    runs = [run(step([n + 1] * 6, "default", compute=[n] * 6, batch=n)) for n in (1, 3)]
    drawn, _ = figures(*runs)
    assert [curves_in(axes) for axes in drawn["batch"].axes] == [[[2, 4]], [[0.5, 0.25]]]
    assert list(drawn) == ["batch"]


def test_a_resumed_sweep_is_one_curve():
    parts = run(*sweep()[:2], suite_id="a"), run(*sweep()[2:], suite_id="a")
    assert curves_in(figures(*parts)[0]["message-size"].axes[0]) == [[1, 4, 16]]
