"""Ranges, --measured, memory verdicts and Blackwell."""

import pytest

import commbench
from commbench import UsageError
from commbench.prediction.cluster import load_cluster
from made_up_traces import job, write

LLAMA = {"model": "llama3-8b", "cluster": "h100", "zero": 1, "recompute": "none"}
SMALL = LLAMA | {"gpus": 8, "global_batch": 32, "tp": 2, "pp": 1, "microbatch_size": 1}
RUN = "--gpus 8 --global-batch 32 --tp 2"


def best(**options):
    return commbench.predict(**options).iloc[0]


def width(row):
    return row.predicted_hi_s / row.predicted_lo_s


def test_the_range_spans_the_frameworks_until_one_is_named():
    unnamed = best(**SMALL)
    for framework in ("nemo", "megatron"):
        named = best(**SMALL, framework=framework)
        assert unnamed.predicted_lo_s < named.predicted_s < unnamed.predicted_hi_s
        assert width(named) < width(unnamed) < 2


def test_the_range_widens_beyond_the_evidence():
    gpt = {"model": "gpt3-175b", "cluster": "h100", "framework": "nemo", "pp": 8}
    usual = width(best(**gpt, gpus=1024, global_batch=1024, tp=8))
    assert width(best(**gpt, gpus=1024, global_batch=1024, tp=16)) > 1.1 * usual
    assert width(best(**gpt, gpus=65536, global_batch=65536, tp=8)) > 1.1 * usual


@pytest.mark.parametrize(
    "text",
    [
        f"3.5s {RUN}",
        f"3500 ms {RUN}",
        "3.5,gpus=8,global_batch=32,tp=2",
        "3.5s gpus=8 global-batch=32 --tp=2",
    ],
)
def test_a_measured_run_predicts_itself(text):
    assert best(**SMALL, measured=text).predicted_s == pytest.approx(3.5)


def test_a_measured_run_corrects_a_larger_one_and_narrows_its_range():
    large = SMALL | {"gpus": 512, "global_batch": 2048}
    measured = f"{1.3 * best(**SMALL).predicted_s:.6f}s {RUN}"
    plain, corrected = best(**large), best(**large, measured=measured)
    assert corrected.predicted_s == pytest.approx(1.3 * plain.predicted_s)
    assert corrected.correction == pytest.approx(1.3) and width(corrected) < 1.4 < width(plain)
    assert "Check its --global-batch" in best(**large, measured=f"90s {RUN}").caveats[0]


def test_a_traced_job_corrects_compute_and_communication_apart(tmp_path):
    (traced,) = commbench.import_logs(write(tmp_path / "traces", job(ranks=4)), tmp_path / "out")
    rows = commbench.summarize(traced).query("scope == 'rank'")
    shape = {"layers": 4, "hidden": 1024, "heads": 8, "attention": "flash", "zero": 0}
    layout = {"gpus": 4, "global_batch": 8, "tp": 1, "pp": 1, "microbatch_size": 1}
    row = best(
        **shape, **layout, measured=f"{tmp_path / 'out'} --global-batch 8 --zero 0 --cluster a100"
    )
    assert row.predicted_s == pytest.approx(rows.time_s.mean())
    assert row.data_comm_s == pytest.approx(rows.exposed_s.mean(), rel=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3s", "must give that run's --gpus and --global-batch"),
        (f"fast {RUN}", "neither a time nor a result"),
        (f"0s {RUN}", "not the time of a step"),
        (f"3s {RUN} --tpp 2", "Did you mean tp"),
        (f"3s {RUN} --pp 3", "--measured: --tp 2 x --pp 3 does not divide"),
        (f"3s {RUN} --zero 1,3", "one value for each flag"),
        (f"3ms {RUN}", "such a run takes about"),
        (f"30s {RUN} --model llama3-70b", r"would need \d+ GiB"),
        (f"{RUN} 3s", "starts with the time"),
    ],
)
def test_a_bad_measured_run_is_explained(text, message):
    with pytest.raises(UsageError, match=message):
        best(**SMALL, measured=text)


def test_a_measured_run_does_not_silently_take_the_predictions_settings():
    with pytest.raises(UsageError, match="also give that run's --recompute"):
        best(**SMALL | {"recompute": "full"}, measured=f"3.5s {RUN}")
    full = best(**SMALL | {"recompute": "full"}, measured=f"3.5s {RUN} --recompute none")
    assert 1.2 * 3.5 < full.predicted_s < 1.4 * 3.5


def test_a_search_puts_tight_layouts_last_and_suggests_three_different_ones():
    rows = commbench.predict(model="llama3-70b", cluster="h100", gpus=64, global_batch=128)
    assert list(dict.fromkeys(rows.memory_verdict)) == ["fits", "tight"]
    suggested = rows[rows.suggested]
    assert len(set(zip(suggested.tp, suggested.pp, suggested.zero > 1, strict=True))) == 3


def test_float32_gradients_cost_memory_and_fp8_activations_save_some():
    # 1.546 billion parameters per GPU, with 18 bytes each, are 25.9 GiB.
    layout = {"gpus": 8, "tp": 8, "pp": 1, "global_batch": 4, "microbatch_size": 1, "seq": 4096}
    options = LLAMA | layout | {"model": "llama3-70b", "layers": 12, "cluster": "b200"}
    wide, narrow = (
        best(**options, precision=name).memory_bytes / 2**30 for name in ("bf16", "mxfp8")
    )
    assert 27 < wide < 29 and 3.1 < wide - narrow < 3.5


def test_the_published_split_of_405b_is_valid_and_searched():
    options = {"model": "llama3-405b", "cluster": "h100", "gpus": 8192, "global_batch": 2048}
    assert best(**options, tp=8, pp=16, interleave=8).interleave == 8
    assert 8 in set(commbench.predict(**options, pp=16).interleave)


def test_an_nvlink_domain_carries_what_a_node_could_not():
    assert [load_cluster("gb200").domain_gpus(n) for n in (8, 72, 144, 256)] == [72, 72, 72, 64]
    options = {"model": "gpt3-175b", "gpus": 64, "tp": 16, "pp": 4, "global_batch": 64}
    node, rack = (best(**options, cluster=name) for name in ("b200", "gb200"))
    assert node.tensor_comm_s > 1.5 * rack.tensor_comm_s
    assert "across nodes" in str(node.caveats) and "across nodes" not in str(rack.caveats)
    with pytest.raises(UsageError, match="have no MXFP8"):
        best(**options, cluster="h100", precision="mxfp8")
