import json

import pytest
from made_up_logs import nccl_log

from driving import commbench, flat, rows_of

GPT_3 = ("predict", "--layers", 96, "--hidden", 12288, "--heads", 96, "--global-batch", 1536)
LAYOUT = ("--gpus", 512, "--tp", 8, "--pp", 8, "--microbatch-size", 2)


def test_a_layout_says_that_it_is_predicted_and_needs_no_torch(tmp_path):
    (tmp_path / "slow.toml").write_text('base = "a100"\ninter_node = "200gbit"\nmemory_gib = 40')
    timing = {"PYTHONPROFILEIMPORTTIME": 1}
    done = commbench(*GPT_3, *LAYOUT, "--cluster", "a100", "--format", "json", env=timing)
    (row,) = json.loads(done.stdout)
    parts = ("compute_s", "tensor_comm_s", "pipeline_comm_s", "data_comm_s", "bubble_s")
    assert sum(row[part] for part in parts) == pytest.approx(row["predicted_s"])
    assert (row["source"], row["time_s"], row["dp"], row["fits"]) == ("predicted", None, 8, True)
    assert "Prediction, not a measurement" in done.stderr and not row["caveats"]
    assert "commbench.prediction.layouts" in done.stderr and " torch" not in done.stderr
    text = commbench(*GPT_3, *LAYOUT, "--cluster", "slow.toml", cwd=tmp_path).stdout
    assert "does not fit" in text and "validated only" in text and "200gbit per node" in flat(text)
    assert max(map(len, text.splitlines())) <= 80


def test_a_range_of_gpus_draws_the_curve_and_results_give_fits(tmp_path):
    commbench("import", cwd=tmp_path, input=nccl_log())
    (fit,) = rows_of("predict", "--from", "results", cwd=tmp_path)
    assert (fit["benchmark"], fit["scope"], fit["sizes"]) == ("allreduce", "inter-node", 10)
    words = (
        "--gpus",
        "509,256..1024",
        "--from",
        "results",
        "--sequence-parallel",
        "--image",
        "svg",
    )
    done = commbench(*GPT_3, *words, "--format", "json", cwd=tmp_path)
    assert [(row["gpus"], row["place"]) for row in json.loads(done.stdout)] == [
        (256, 1),
        (512, 1),
        (1024, 1),
    ]
    assert "509 GPUs left out" in done.stderr
    assert "Predicted scaling" in (tmp_path / "results/plots/prediction.svg").read_text()
