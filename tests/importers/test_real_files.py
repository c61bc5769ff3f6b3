"""Real logs and traces give their known figures. They are not in the repository."""

import os
from pathlib import Path

import pytest
from logs import real_logs
from traces import real_traces, todays_traces

import commbench


def real_folder(monkeypatch, variable):
    beside = Path(__file__).parents[3] / "shared" / variable.lower()
    folder = Path(os.environ.get(variable, beside))
    if not folder.is_dir():
        pytest.skip(f"{variable} names no folder of real files")
    monkeypatch.setenv(variable, str(folder))
    return folder


@pytest.mark.parametrize(
    ("variable", "measure"),
    [("LOGS", real_logs), ("TRACES", real_traces), ("TRACES", todays_traces)],
)
def test_the_figures_are_the_published_ones(monkeypatch, tmp_path, variable, measure):
    real_folder(monkeypatch, variable)
    figures = list(measure(tmp_path))
    assert figures and [str(figure) for figure in figures if not figure.met] == []


def test_a_real_clusters_bad_pairs_are_named_and_no_host_is_blamed(monkeypatch, tmp_path):
    runs = commbench.import_logs(real_folder(monkeypatch, "LOGS") / "pairs-17-nodes", tmp_path)
    faults = commbench.diagnose(runs).query("fault")
    assert faults.kind.value_counts().to_dict() == {"slow-pair": 8, "failed-pair": 5}


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        (["nanogpt-h100-8-ranks"], [8]),
        (["megatron-tp-v100-2-ranks"], [2]),
        (["nanogpt-h100-1-of-8-before", "nanogpt-h100-1-of-8-after"], [1, 1]),
    ],
)
def test_real_ranks_are_joined_into_their_jobs(monkeypatch, tmp_path, names, ranks):
    root = real_folder(monkeypatch, "TRACES")
    runs = commbench.import_logs([root / name for name in names], tmp_path)
    assert [len(run.ranks) for run in runs] == ranks
