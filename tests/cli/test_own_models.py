import importlib.util
import json
from pathlib import Path

import pytest

import own_models
from driving import QUICK, commbench, flat, rows_of

FILE = own_models.__file__
NATIVE = ("--link", "native", *QUICK)


def test_an_awkward_model_trains_in_step_with_and_without_a_static_graph(tmp_path):
    words = ("ddp-step", "--model", f"{FILE}:build", "--batch", 4, "--chunks", "0,default")
    knobs = ("--static-graph", "off,on", "--bucket-view", "off,on", "--accumulate", "1,2")
    done = commbench(*words, *knobs, *NATIVE, "--out", tmp_path, "--format", "json")
    rows = json.loads(done.stdout)
    assert len(rows) == 16
    for row in rows:
        assert (row["status"], row["batch"], row["dtype"]) == ("ok", 4, "bfloat16+float32")
        assert row["params"] == own_models.AWKWARD_PARAMS
        assert row["size_bytes"] == sum(row["bucket_bytes"]) == own_models.AWKWARD_GRADIENT_BYTES
        assert row["buckets"] == (7 if row["chunk_bytes"] == 0 else 2)
        assert row["find_unused"] != row["static_graph"]
    assert "leaves 2 parameter tensors unused" in flat(done.stderr)


def test_a_model_that_skips_layers_at_random_is_noticed_and_trains_in_step(tmp_path):
    words = ("ddp-step", "--model", f"{FILE}:skips_layers", "--bucket-view", "off,on")
    rows = rows_of(*words, "--link", "native", "--iters", 12, "--out", tmp_path)
    assert {(row["status"], row["find_unused"]) for row in rows} == {("ok", True)}


def test_an_error_in_the_users_code_shows_once_with_their_traceback(tmp_path):
    (tmp_path / "pieces.py").write_text("def width():\n    return int('wide')\n")
    (tmp_path / "net.py").write_text("import pieces\ndef build():\n    return pieces.width()\n")
    done = commbench("tune", "--model", tmp_path / "net.py", "--out", tmp_path / "out", code=2)
    assert done.stderr.count("invalid literal") == done.stderr.count("Traceback") == 1
    frames = [line.split('"')[1] for line in done.stderr.splitlines() if line.startswith("  File")]
    assert frames == [str(tmp_path / "net.py"), str(tmp_path / "pieces.py")]
    assert not list((tmp_path / "out").iterdir())


def test_an_error_on_one_rank_names_it_and_has_the_users_traceback(tmp_path):
    words = ("ddp-step", "--model", "own_models:fails_on_one_rank", *NATIVE, "--out", tmp_path)
    done = commbench(*words, cwd=Path(FILE).parent, code=3)
    assert "Rank 1 failed while setting up: KeyError" in done.stderr
    assert done.stderr.count("Traceback") == done.stderr.count('  File "') == 1


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_a_hugging_face_model(tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 100}
    config |= {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = ("ddp-step", "--model", f"hf:{tmp_path}", "--seq", 4, "--chunks", "default")
    (row,) = rows_of(*words, *NATIVE, "--out", tmp_path / "out")
    assert (row["status"], row["seq"], row["find_unused"]) == ("ok", 4, False)
    # The output layer shares the token embedding's weights, which are sent once.
    params = (100 + 8 + 2) * 16 + 12 * 16**2 + 13 * 16
    assert sum(row["bucket_bytes"]) == 4 * row["params"] == 4 * params
