from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from made_up_logs import nccl_log
from published import gpt

import commbench
from commbench.core.errors import UsageError
from commbench.prediction.cluster import load_cluster
from commbench.prediction.fit import CostCurve
from commbench.prediction.iteration import predict_iteration
from commbench.prediction.layouts import Layout
from commbench.prediction.memory import activation_bytes, state_bytes
from commbench.prediction.network import DescribedNetwork, Spread
from made_up import imported

A100 = load_cluster("a100")
GPT_3 = {"layers": 96, "hidden": 12288, "heads": 96}
TWO_NODES = ["a"] * 8 + ["b"] * 8
POWERS = st.sampled_from([1, 2, 4, 8, 16])


def iteration(training, layout, cluster=A100):
    return predict_iteration(training, layout, cluster, DescribedNetwork(cluster))


def test_counts_follow_the_papers_formulas():
    batch, seq, layers, width, vocab = 1536, 2048, 96, 12288, 51200
    training = gpt(**GPT_3, batch=batch)
    assert round(training.shape.params / 1e9, 1) == 174.6
    shares = 1 + seq / (6 * width) + vocab / (16 * layers * width)
    assert training.flop() == pytest.approx(96 * batch * seq * layers * width**2 * shares)
    # The first stage of 1F1B holds all the layers' worth of one microbatch.
    plain, layout = replace(training, recompute="none"), Layout(64, 8, 8, 1, 1)
    layer = seq * width * (10 + 24 / 8 + 5 * 96 * seq / (width * 8))
    assert activation_bytes(plain, layout) == pytest.approx(layers * layer)
    assert state_bytes(training, layout) == pytest.approx(16 * training.shape.params / 64, rel=0.04)


def test_the_trillion_parameter_run_of_narayanan_et_al():
    (row,) = commbench.predict(
        layers=128,
        hidden=25600,
        heads=160,
        gpus=3072,
        tp=8,
        pp=64,
        global_batch=3072,
        microbatch_size=1,
    ).to_dict("records")
    assert 3.072 * row["tflops_per_gpu"] == pytest.approx(502, rel=0.04)
    assert row["fits"] and not row["caveats"] and row["time_s"] is None


@given(POWERS, POWERS, POWERS, POWERS, st.integers(1, 3), st.integers(0, 3), st.booleans())
def test_parts_add_up_and_better_hardware_never_hurts(tp, pp, dp, size, chunks, zero, parallel):
    training = replace(gpt(**GPT_3, batch=4096), zero=zero, sequence_parallel=parallel)
    layout = Layout(tp * pp * dp, tp, pp, size, chunks)
    assume(not layout.obstacle(training))
    one = iteration(training, layout)
    parts = one.tensor_s, one.pipeline_s, one.bubble_s, one.data_s
    assert [part > 0 for part in parts] == [tp > 1, pp > 1, pp > 1, dp > 1]
    assert one.tflop_s() < A100.peak_tflops
    assert one.bubble_s / (one.compute_s + one.tensor_s) >= 0.95 * (pp - 1) / (
        chunks * 4096 / dp / size
    )
    for key in ("peak_tflops", "memory_rate", "intra_node", "inter_node"):
        better = replace(A100, **{key: 2 * getattr(A100, key)})
        assert iteration(training, layout, better).predicted_s <= one.predicted_s


def test_the_papers_conclusions_hold():
    ranked = commbench.predict(**GPT_3, gpus=1024, global_batch=1536)
    assert ranked.predicted_s.is_monotonic_increasing and ranked.fits.all()
    assert ranked[ranked.tp > 8].predicted_s.min() > 1.2 * ranked.predicted_s[0]
    small = {"gpus": 96, "tp": 8, "pp": 12, "global_batch": 48, "microbatch_size": 1}
    interleaved, plain = commbench.predict(**GPT_3, **small, interleave=[1, 2]).predicted_s
    assert 1.05 < plain / interleaved < 1.15
    growing = {"gpus": [384, 1536], "global_batch": 1536}
    sharded = commbench.predict(**GPT_3, **growing, tp=1, pp=1, zero=3).tflops_per_gpu
    split = commbench.predict(**GPT_3, **growing, tp=8, pp=12).tflops_per_gpu
    assert sharded[1] < 0.4 * sharded[0] and split[1] > 0.85 * split[0]


@pytest.mark.parametrize(
    ("ranks", "stride", "gpus", "per_node"),
    [
        (8, 1, 64, 8),
        (16, 1, 64, 8),
        (4, 2, 64, 4),
        (32, 2, 64, 4),
        (8, 8, 64, 1),
        (3, 2, 6, 3),
        (6, 1, 48, 3),
    ],
)
def test_where_a_groups_ranks_lie(ranks, stride, gpus, per_node):
    assert Spread.of(ranks, stride, gpus, 8).per_node == per_node


def test_a_fit_finds_latency_peak_and_half_size_and_follows_a_step():
    sizes = [2**power for power in range(5, 34)]
    (row,) = commbench.fit(imported(nccl_log(sizes=sizes))).to_dict("records")
    assert (row["scope"], row["still_rising"], row["latency_extrapolated"]) == (
        "inter-node",
        False,
        False,
    )
    # The logs' two placements take 20 and 21 us, and move 10 GB/s.
    assert row["latency_s"] == pytest.approx(20.5e-6, rel=1e-3)
    assert row["peak_busbw_gb_s"] == pytest.approx(15, rel=1e-3)
    assert row["half_size_bytes"] == pytest.approx(205_000, rel=1e-2) and row["worst_error"] < 1e-3
    (large,) = commbench.fit(imported(nccl_log())).to_dict("records")
    assert large["latency_extrapolated"] and large["latency_s"] == pytest.approx(20.5e-6, rel=1e-2)

    def stepped(size):
        return np.where(size < 2**20, 1e-5 + size / 1e10, 2e-4 + size / 1e11)

    curve = CostCurve.through(np.array(sizes, float), stepped(np.array(sizes)))
    assert [curve.time_s(size) for size in (3e5, 3e6)] == pytest.approx(
        stepped(np.array([3e5, 3e6]))
    )


def test_a_size_that_is_left_out_takes_no_part_in_its_own_prediction():
    odd = nccl_log(sizes=[2**20]) + nccl_log(sizes=[2**21], gb_s=6) + nccl_log(sizes=[2**22])
    (row,) = commbench.fit(imported(odd)).to_dict("records")
    assert row["error"] == pytest.approx(1 - (20.5 + 209.72) / (20.5 + 349.53), rel=1e-3)


def test_measured_curves_take_the_networks_place_and_their_limits_are_said():
    # A node's ranks reach 15 GB/s together, so each of its 8 data-parallel groups gets an eighth.
    runs = imported(nccl_log(hosts=TWO_NODES, gb_s=8, sizes=[2**20, 2**30]))
    layout = {"gpus": 512, "tp": 8, "pp": 8, "global_batch": 1536, "microbatch_size": 2}
    described, measured = (commbench.predict(r, **GPT_3, **layout).iloc[0] for r in (None, runs))
    held_bytes = 2 * ((12 * (12 * 12288**2 + 13 * 12288) + 51200 * 12288) / 8 + 2048 * 12288)
    summing_s = measured.data_comm_s - measured.straggler_s
    assert summing_s == pytest.approx(held_bytes * 2 * 7 / 8 / (15e9 / 8), rel=1e-3)
    assert measured.tensor_comm_s == described.tensor_comm_s
    said = " ".join(measured.caveats)
    for limit in (
        "Nothing was measured within a node",
        "beyond the sizes",
        "more than the 2 nodes",
    ):
        assert limit in said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp": 7, "pp": 1}, "does not divide 512 GPUs"),
        ({"tp": 64, "pp": 1}, "does not divide 96 heads"),
        ({"tp": 8, "pp": 8, "microbatch_size": 5}, "does not divide into microbatches"),
        ({"tp": 8, "pp": 8, "interleave": 5}, "divisible by 40 stages"),
        ({"gpus": 509}, "No layout of 509 GPUs"),
        ({"interleave": 5}, "valid with that --interleave"),
        ({"hidden": 64}, "--heads 96 is more than --hidden 64"),
        ({"gpus": 0}, "--gpus must be between"),
        ({"layers": None}, "predict needs --layers"),
        ({"zero": 4}, "--zero must be between"),
        ({"cluster": "b9"}, "shipped clusters are a100, b200"),
        ({"inter_node": "fast"}, "--inter-node: 'fast' is not a rate"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        commbench.predict(**GPT_3 | {"gpus": 512, "global_batch": 1536} | options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("peak_tflops = 100", "gpus_per_node, memory_gib.* must be given"),
        ('base = "a100"\npeak_tflop = 1', "Did you mean peak_tflops"),
        ('base = "a100"\nmemory_gib = nan', "memory_gib must be a number between"),
        ('base = "a100"\ninter_node = 800', "inter_node: '800' is not a rate"),
        ('base = "a100"\nmatmul_efficiency = 80', "between 0.001 and 1"),
    ],
)
def test_a_bad_cluster_file_names_its_key(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_cluster(tmp_path / "c.toml")


SMALL = {"layers": 32, "hidden": 4096, "heads": 32, "microbatch_size": 1}
REPLICAS = SMALL | {"gpus": 16, "tp": 1, "pp": 1, "global_batch": 16}


def test_the_search_tries_stages_that_do_not_divide_the_layers():
    found = commbench.predict(layers=126, hidden=16384, heads=128, gpus=1024, global_batch=2048)
    assert found.tp[0] <= 8 and found.fits[0] and 126 % found.pp[0]


@pytest.mark.parametrize(("node", "bytes_s"), [("25gbit", 25e9 / 8), ("800gbit", 200e9 / 8)])
def test_a_stage_that_alone_sends_from_its_node_gets_up_to_one_card(node, bytes_s):
    layout = {"gpus": 16, "tp": 1, "pp": 16, "global_batch": 1536}
    found = commbench.predict(**SMALL, **layout, inter_node=node)
    sent_bytes = 2 * 4096 * (1536 * 2 * 2048 + 51200)
    assert found.pipeline_comm_s[0] == pytest.approx(sent_bytes / (0.8 * bytes_s), rel=0.02)


@pytest.mark.parametrize("sizes", [[32], [2**25], [2**20, 2**21]])
def test_a_later_short_run_does_not_displace_a_sweep(sizes):
    sweep = imported(nccl_log(hosts=TWO_NODES))
    (short,) = imported(nccl_log(hosts=TWO_NODES, sizes=sizes, gb_s=1))
    short = replace(short, label="short", started_at=datetime(2026, 2, 1, tzinfo=UTC))
    alone, both = (commbench.predict(runs, **REPLICAS) for runs in (sweep, [*sweep, short]))
    assert both.predicted_s[0] == alone.predicted_s[0]


def test_latency_alone_is_no_network():
    with pytest.raises(UsageError, match="up to 1 MiB"):
        commbench.predict(imported(nccl_log(hosts=TWO_NODES, sizes=[32, 1024])), **REPLICAS)


@pytest.mark.parametrize(("node", "gb_s"), [("1600gbit", 80), ("160gbit", 20), ("8gbit", 10)])
def test_gpus_each_get_a_measured_pairs_rate_up_to_the_nodes_total(node, gb_s):
    pair = imported(nccl_log("sendrecv", hosts=["a", "b"], gb_s=10))
    row = commbench.predict(pair, **REPLICAS, inter_node=node).iloc[0]
    wire_bytes = 2 * row.params * 2 * 15 / 16
    assert row.data_comm_s - row.straggler_s == pytest.approx(wire_bytes / gb_s / 1e9, rel=0.01)


@pytest.mark.parametrize("collective", ["sendrecv", "allreduce"])
@pytest.mark.parametrize(("per_node", "is_part"), [(1, False), (8, True)])
def test_a_pair_is_part_of_a_node_unless_a_node_has_one_gpu(
    tmp_path, collective, per_node, is_part
):
    (tmp_path / "c.toml").write_text(f'base = "a100"\ngpus_per_node = {per_node}')
    pair = imported(nccl_log(collective, hosts=["a", "b"]))
    row = commbench.predict(pair, **REPLICAS, cluster=tmp_path / "c.toml").iloc[0]
    assert any("only some of a node's GPUs" in text for text in row.caveats) == is_part
