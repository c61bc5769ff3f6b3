import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.core.redaction import redacted_command, redacted_text
from commbench.core.variables import performance_variables

SECRETS = st.from_regex(r"[a-z]{2}[A-Za-z0-9_=/+-]{8,30}", fullmatch=True).filter(
    lambda text: "=" not in text.rstrip("=")
)


@given(SECRETS)
def test_no_word_that_could_be_a_secret_is_kept(secret):
    forms = ("{}", "--id={}", "-p{}", "X={}", "a.b={}", "https://u:{}@h/t.py", "go --id {}")
    assert secret not in redacted_command(["/bin/env", *(form.format(secret) for form in forms)])
    assert secret not in redacted_command([f"HF_TOKEN={secret}", "python"])


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (
            "/x/torchrun --nproc-per-node 8 a/train.py --lr=3e-4 --data /d --password 1234 -m a.b",
            "torchrun --nproc-per-node 8 train.py --lr=3e-4 --data *** --password *** -m a.b",
        ),
        ("t.py --pw 918273645 --id 918273645 --pin=1234", "t.py --pw *** --id *** --pin=***"),
        (
            "t.py --steps 100000 --decay 0.01 --amp true",
            "t.py --steps 100000 --decay 0.01 --amp true",
        ),
    ],
)
def test_a_command_stays_recognizable(words, kept):
    assert redacted_command(words.split()) == kept


@pytest.mark.parametrize(
    ("name", "value", "recorded"),
    [
        ("NCCL_X", "https://user:password@host", "hidden"),
        ("NCCL_X", "user=a;password=b", "hidden"),
        ("NCCL_X", "hf_abcdefghijklmnopqrstuvwxyz", "hidden"),
        ("NCCL_TOKEN", "abc", None),
        ("NCCL_TOPO_FILE", "/home/alice/topo.xml", "~/topo.xml"),
        ("NCCL_DEBUG_FILE", "/tmp/nccl.%h.log", "$TMPDIR/nccl.%h.log"),
        ("NCCL_IB_HCA", "=mlx5_0:1,mlx5_1:1", "=mlx5_0:1,mlx5_1:1"),
        ("NCCL_IB_PKEY", "32767", "32767"),
        ("NCCL_BUFFSIZE", "8388608", "8388608"),
    ],
)
def test_variables(name, value, recorded):
    assert performance_variables({name: value}).get(name) == recorded


def test_a_text_loses_the_values_of_secret_variables_and_private_folders(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0a1b2c3d4e5f")
    monkeypatch.setenv("HOME", "/lustre/alice")
    text = "0a1b2c3d4e5f in /lustre/alice/a.py and /tmp/torchinductor_alice/b.py, not /opt/tmp/c"
    assert (
        redacted_text(text) == "*** in ~/a.py and $TMPDIR/torchinductor_$USER/b.py, not /opt/tmp/c"
    )


@given(st.lists(st.sampled_from(["a://", "b@", "?", "key=", "/tmp", "/", '"', "\\", " ", "é"])))
def test_json_stays_valid_and_a_second_pass_changes_nothing(parts):
    once = redacted_text(json.dumps(["".join(parts)]))
    assert len(json.loads(once)) == 1 and redacted_text(once) == once
