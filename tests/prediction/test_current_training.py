"""Today's models and frameworks in `predict`."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up_logs import nccl_log

import commbench
from commbench.core.errors import UsageError
from commbench.prediction.forecast import make_forecast
from commbench.prediction.shapes import FAMILIES
from commbench.prediction.tables import forecast_lines
from driving import commbench as run
from driving import flat
from made_up import imported

JOB = {"cluster": "h100", "gpus": 64, "global_batch": 128}
ONE = JOB | {"model": "llama3-8b", "tp": 1, "pp": 1, "microbatch_size": 1, "recompute": "none"}
SMALL = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 101}


def first(results=None, **options):
    return commbench.predict(results, **options).iloc[0]


@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("llama2-7b", 6_738_415_616),
        ("llama3-1b", 1_235_814_400),
        ("Llama-3.1-8B", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mistral-7b", 7_241_732_096),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-32b", 32_762_123_264),
    ],
)
def test_known_models_have_their_published_sizes(model, params):
    assert first(**ONE | {"model": model}).params == params


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_configs_count_is_that_of_transformers(tmp_path, kind, is_tied):
    transformers = pytest.importorskip("transformers")
    more = {"intermediate_size": 80, "num_key_value_heads": 2, "head_dim": 16}
    more = {"gpt2": {}, "gpt_neox": {"intermediate_size": 80}}.get(kind, more)
    more |= {"attention_bias": is_tied, "mlp_bias": True}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        kind, **SMALL, **more, **tokens, tie_word_embeddings=is_tied
    )
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    for model in (tmp_path / "config.json", f"hf:{tmp_path}"):
        assert first(**ONE | {"model": model}).params == expected


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if not kind.startswith("gpt")])
def test_keys_that_a_config_lacks_get_the_defaults_of_transformers(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "num_attention_heads": 64, "intermediate_size": 80}
    config = SMALL | sizes | {"model_type": kind, "pad_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        loaded = transformers.AutoConfig.from_pretrained(tmp_path)
        expected = transformers.AutoModelForCausalLM.from_config(loaded).num_parameters()
    assert first(**ONE | {"model": tmp_path / "config.json"}).params == expected


def test_flags_give_the_same_as_the_name():
    shape = {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336}
    flags = shape | {"mlp": "swiglu", "vocab": 128256, "seq": 8192, "attention": "flash"}
    named, spelled = first(**ONE, zero=1), first(**ONE | flags | {"model": None})
    assert (spelled.params, spelled.predicted_s) == (named.params, named.predicted_s)
    assert (
        "add --attention flash"
        in first(**ONE | flags | {"model": None, "attention": None}).caveats[0]
    )


@pytest.mark.parametrize(
    ("options", "step_s", "memory_gib"),
    [
        # NVIDIA's dgxc-benchmarking, and torchtitan on H100s with 96 GB.
        (
            {"model": "llama3-70b", "tp": 4, "pp": 4, "cp": 2, "interleave": 5, "zero": 1},
            14.66,
            None,
        ),
        ({"zero": 3, "gpus": 128, "global_batch": 256, "microbatch_size": 2}, 2.515, 62.0),
    ],
)
def test_published_runs(tmp_path, options, step_s, memory_gib):
    if memory_gib:
        (tmp_path / "c.toml").write_text(
            'base = "h100"\npeak_tflops = 860\nmemory_rate = "2400GB/s"'
        )
        options = options | {"cluster": tmp_path / "c.toml", "recompute": "selective"}
    row = first(**ONE | options)
    assert row.fits and row.predicted_lo_s < step_s < row.predicted_hi_s
    assert row.predicted_s == pytest.approx(step_s, rel=0.05)
    assert not memory_gib or row.memory_bytes / 2**30 == pytest.approx(memory_gib, rel=0.1)


@given(*[st.sampled_from([1, 2, 4])] * 3, st.integers(0, 3), st.sampled_from(["bf16", "fp8"]))
def test_parts_add_up_and_a_slower_network_never_helps(tp, pp, cp, zero, precision):
    options = ONE | {"tp": tp, "pp": pp, "cp": cp, "zero": zero, "precision": precision}
    row, slow = first(**options), first(**options, inter_node="100gbit")
    parts = row[["compute_s", "tensor_comm_s", "pipeline_comm_s", "data_comm_s", "bubble_s"]]
    assert parts.sum() == pytest.approx(row.predicted_s) and parts.min() >= 0
    assert (row.context_comm_s > 0) == (cp > 1) and slow.predicted_s >= row.predicted_s


def test_hybrid_sharding_trades_memory_for_traffic_between_nodes():
    options = ONE | {"zero": 3, "inter_node": "100gbit"}
    whole, hybrid = first(**options), first(**options, shard_size=8)
    assert hybrid.predicted_s < 0.6 * whole.predicted_s
    assert hybrid.memory_bytes - whole.memory_bytes == pytest.approx(
        1.08 * 16 * whole.params * (1 / 8 - 1 / 64), rel=0.01
    )


def test_measured_results_serve_fsdp():
    runs = imported(nccl_log("allgather", hosts=["a"] * 8 + ["b"] * 8, gb_s=5))
    row = first(runs, **ONE, zero=3)
    # Two gathers of 2 bytes per parameter and a scatter of 4, for each of two microbatches.
    assert row.predicted_s == pytest.approx(
        2 * 8 * row.params * (63 / 64) / (5e9 * 15 / 16), rel=0.1
    )


def test_the_search_is_never_beaten_by_a_sharding_or_recomputation_of_its_own():
    old = {"layers": 40, "hidden": 5120, "heads": 40, "gpus": 8, "global_batch": 512}
    for job, auto in (
        (JOB | {"model": "llama3-70b"}, {}),
        (old, {"zero": "auto", "recompute": "auto"}),
    ):
        best = first(**job, **auto)
        for zero, recompute in ((1, "full"), (3, "none"), (3, "selective")):
            other = first(**job, zero=zero, recompute=recompute)
            assert best.fits and (not other.fits or best.predicted_s <= other.predicted_s)


def test_the_answer_comes_first():
    words = "--model llama3-70b --gpus 512 --cluster h100 --global-batch 1024 --tokens 15T"
    done = run("predict", *words.split(), "--format", "json")
    row = json.loads(done.stdout)[0]
    assert row["days"] == pytest.approx(15e12 / row["tokens_per_s_per_gpu"] / 512 / 86400)
    assert row["gpu_hours"] == pytest.approx(row["days"] * 24 * 512)
    answer = flat(done.stderr.split("\n\n")[1])
    assert "tokens per second per GPU" in answer and "GPU-hours" in answer and "limits" in answer
    assert max(map(len, done.stderr.splitlines())) <= 80


def test_a_model_needs_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "gpt2"}), "utf-16")
    code = f"""import sys, commbench
commbench.predict(model='hf:{tmp_path}', gpus=1, global_batch=1)
assert not {{'torch', 'transformers'}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (SMALL | {"model_type": "mixtral", "num_local_experts": 8}, "mixture of experts"),
        (SMALL | {"model_type": "bert"}, "model_type bert"),
        (SMALL | {"model_type": "llama"}, "lacks intermediate_size"),
        (SMALL | {"model_type": "gpt2", "hidden_size": "48"}, "hidden_size must be a positive"),
        ([], "is not a config.json"),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=cause):
        first(**ONE | {"model": tmp_path})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "lama3-8b"}, "Did you mean llama3-8b"),
        ({"cluster": "a100", "precision": "fp8"}, "have no FP8"),
        ({"cp": 2, "attention": "plain"}, "--cp needs --attention flash"),
        ({"tp": 16}, "does not divide 8 key-value heads"),
        ({"shard_size": 8, "zero": 1}, "--shard-size needs --zero 2 or 3"),
        ({"shard_size": 5}, "does not divide 64 replicas"),
        ({"tokens": "many"}, "not a number of tokens"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        first(**ONE | options)


def said(**options):
    return flat(" ".join(forecast_lines(make_forecast(ONE | options, None))))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"global_batch": 2**22}, "counts sequences, so a step has 34,359,738,368 tokens"),
        ({"pp": 2, "zero": 3}, "ZeRO-3 shards only the optimizer's state"),
        ({"precision": "fp8"}, "of the 16-bit peak"),
        ({"seq": 2**17, "cp": 8, "recompute": "full"}, "without the masked attention"),
        ({"gpus": 1, "tp": None, "pp": None, "recompute": None}, "Try more GPUs."),
    ],
)
def test_a_figure_that_could_mislead_is_explained(options, text):
    assert text in said(**options)


def test_a_search_names_the_heads_that_tp_does_not_divide():
    with pytest.raises(UsageError, match="8 key-value heads"):
        said(gpus=64, tp=16, pp=None)
