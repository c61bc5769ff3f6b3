import json

import pytest

from driving import commbench, flat, needs_pacing, rows_of

SMALL = "gpt:layers=2,hidden=64,heads=2,vocab=128,positions=16"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    words = ("tune", "--model", SMALL, "--chunks", "0,8K/64K", "--iters", 6, "--warmup", 0)
    done = commbench(*words, "--trace", "--out", folder)
    return done, folder, rows_of("show", folder)


@needs_pacing
def test_each_link_has_one_recommended_row_and_it_was_measured(tuned):
    done, _, rows = tuned
    chosen = [row for row in rows if row["recommended"]]
    assert [row["link"] for row in chosen] == ["native", "2.5gbit"]
    for row in chosen:
        assert row["samples"] == 6
        assert row["gain_lo"] > 0 if row["bucket_cap_mb"] else row["chunking"] == "default"
    changed = sum(row["chunking"] != "default" for row in chosen)
    assert done.stdout.count("    DistributedDataParallel(model, bucket_cap_mb") == changed
    assert flat(done.stdout).count("Keep that setting: nothing measurably") == 2 - changed
    assert max(len(line) for line in done.stdout.splitlines() if "Distrib" not in line) <= 80


def test_predicted_and_measured_figures_stay_apart(tuned):
    rows = tuned[2]
    assert {row["source"] for row in rows} == {"measured", "predicted"}
    for row in rows:
        # A measured row has a prediction only if its simulated buckets were the real ones.
        has_other_settings = row["bucket_view"] or row["static_graph"] or row["compress"] != "none"
        assert (row["predicted_s"] is None) == has_other_settings
        assert sum(row["bucket_bytes"]) == row["size_bytes"]
        assert (row["time_s"] is None) == (row["source"] == "predicted") == (row["samples"] == 0)
        assert row["time_s"] != row["predicted_s"]
    assert [8 / 1024, 64 / 1024] in [row["bucket_cap_mb"] for row in rows if row["time_s"]]


def test_views_a_static_graph_and_compression_are_timed_but_compression_is_only_offered(tuned):
    done, _, rows = tuned
    timed = [row for row in rows if row["time_s"] and row["link"] == "native"]
    settings = {(row["bucket_view"], row["static_graph"], row["compress"]) for row in timed}
    assert settings == {
        (False, False, "none"),
        (True, False, "none"),
        (True, True, "none"),
        (True, False, "bf16"),
    }
    assert all(row["exposed_s"] is not None for row in timed)
    (lossy,) = (row for row in timed if row["compress"] == "bf16")
    assert not lossy["recommended"] and lossy["compression_gain"] is not None
    assert "changes the results" in flat(done.stdout)
    assert done.stdout.count("\nnative ") == len(timed)


def test_the_trace_has_each_ranks_phases_and_buckets(tuned):
    _, folder, rows = tuned
    (path,) = (folder / "traces").iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert [name.split(" (")[0] for name in names] == ["rank 0", "rank 1"]
    for pid in (1, 2):
        mine = [event for event in events if event["pid"] == pid]
        steps = sum(event["name"] == "optimizer" for event in mine)
        assert steps == sum(event["name"] == "exposed tail" for event in mine) > 0
        sent = [event["args"]["bytes"] for event in mine if event["ph"] == "b"]
        assert sum(sent) == steps * rows[0]["size_bytes"]
        assert len(sent) == sum(event["ph"] == "e" for event in mine)


def test_plot_draws_the_prediction_and_the_timeline_and_writes_the_same_trace(tuned):
    folder = tuned[1]
    *figures, trace = commbench("plot", folder, "--trace").stdout.split()
    assert figures == [str(folder / "plots" / f"{name}.png") for name in ("tune", "timeline")]
    (first,) = (folder / "traces").iterdir()
    assert (folder / "plots" / first.name).read_text() == first.read_text()
    assert trace.endswith(first.name)
