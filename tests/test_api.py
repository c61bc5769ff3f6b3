import pytest

import commbench
from driving import rows_of


def test_a_notebook_can_do_what_the_command_line_does(tmp_path, capsys):
    options = {"sizes": [1024, "4K"], "chunks": "none", "iters": 6, "device": "cpu", "ranks": 1}
    run = commbench.run("allreduce", **options, out=tmp_path, show=False)
    assert capsys.readouterr() == ("", "")
    frame = commbench.summarize(run)
    assert list(frame["size_bytes"]) == [1024, 4096]
    assert frame.equals(commbench.summarize(tmp_path))
    assert list(frame["time_s"]) == [row["time_s"] for row in rows_of("show", run.path)]
    assert commbench.plot(run) == [tmp_path / "plots" / "message-size.png"]


@pytest.mark.parametrize(
    ("benchmark", "options", "cause"),
    [
        ("allreduce", {"size": "1M"}, "Did you mean sizes"),
        ("allreduce", {"iters": "many"}, "--iters"),
        ("allreduce", {"root": 1}, "has no root"),
        ("broadcast", {"op": "max"}, "reduces nothing"),
        ("ddp-step", {"zero": 3}, "--zero does not apply to ddp-step"),
        ("allreduce", {"model": "60m"}, "--model does not apply"),
        ("alreduce", {}, "Did you mean allreduce"),
    ],
)
def test_bad_options_raise_a_usage_error(tmp_path, benchmark, options, cause):
    with pytest.raises(commbench.UsageError, match=cause):
        commbench.run(benchmark, out=tmp_path, **options)


def test_a_summary_is_not_taken_for_paths():
    with pytest.raises(commbench.UsageError, match="not DataFrame"):
        commbench.plot(commbench.summarize([]))


def test_the_model_can_be_a_function_that_no_rank_could_import(tmp_path):
    width = 24

    def build(batch=3):
        import torch

        return torch.nn.Linear(width, 2), torch.ones(batch, width), lambda output: output.sum()

    quick = {"chunks": "default", "link": "native", "iters": 2, "warmup": 0, "device": "cpu"}
    run = commbench.run("ddp-step", model=build, batch=5, **quick, out=tmp_path, show=False)
    (row,) = commbench.summarize(run).itertuples()
    assert (row.status, row.params, row.batch) == ("ok", 50, 5) and row.model.endswith(":build")
