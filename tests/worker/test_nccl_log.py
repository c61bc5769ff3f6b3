import os
from pathlib import Path

import pytest

from commbench.launch.events import JOINING, RankStatus
from commbench.launch.failures import hang
from commbench.worker import nccl_log
from commbench.worker.crashes import explain

PRINTED = """b:7:9 [1] NCCL INFO Bootstrap: Using docker0:172.17.0.1<0>
b:7:9 [1] NCCL INFO NCCL_AUTH_TOKEN set by environment to hunter2

b:7:9 [1] misc/socket.cc:589 NCCL WARN socketStartConnect: Connect to 10.0.0.1<4> failed : No route
"""


@pytest.fixture
def logged(monkeypatch):
    monkeypatch.setattr(nccl_log, "_paths", [])
    monkeypatch.setattr(os, "environ", {})
    with nccl_log.recording():
        Path(os.environ["NCCL_DEBUG_FILE"]).write_text(PRINTED)
    assert not os.environ


def test_a_rank_that_cannot_connect_shows_nccls_lines(logged):
    crash = explain(RuntimeError("NCCL error in: a.cpp, unhandled system error"), False)
    assert crash.message.endswith("Connect to 10.0.0.1<4> failed : No route")
    assert "docker0:172.17.0.1" in crash.traceback and "hunter2" not in crash.traceback


def test_so_does_one_that_hangs_while_it_connects(logged):
    statuses = [RankStatus(), RankStatus(nccl_log=nccl_log.shown_lines())]
    assert "NCCL WARN socketStartConnect" in hang(statuses, str, "ab", JOINING, 5, "").details
