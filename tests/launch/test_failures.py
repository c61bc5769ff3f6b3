import signal

import pytest

from commbench.launch.events import Crashed, Exited, Lost, RankStatus, Signaled
from commbench.launch.failures import failure, hang

name = "Rank {}".format
LOST_PEER = Crashed("Connection closed by peer", "", cause="lost-peer")
KILLED, TERMINATED = Exited(-signal.SIGKILL, ""), Exited(-signal.SIGTERM, "")


@pytest.mark.parametrize(
    ("symptom", "cause", "start"),
    [
        (LOST_PEER, KILLED, "Rank 1 died while measuring: killed by SIGKILL"),
        (LOST_PEER, Crashed("ValueError: no\nmore", ""), "Rank 1 failed while measuring: Value"),
        (Signaled("SIGTERM"), Lost(1, "died", "it is gone"), "Rank 1 died while measuring: it"),
        (TERMINATED, Signaled("SIGTERM"), "Rank 1 got SIGTERM while measuring."),
        (LOST_PEER, TERMINATED, "Rank 1 died while measuring: killed by signal 15"),
    ],
)
def test_the_cause_is_named_whichever_was_reported_first(symptom, cause, start):
    for troubles in ({0: symptom, 1: cause}, {1: cause, 0: symptom}):
        assert str(failure(troubles, name, "ab", "measuring")).startswith(start)


@pytest.mark.parametrize(
    ("standings", "phase", "cause"),
    [
        (
            [RankStatus((4, 1)), RankStatus((3, 7)), RankStatus((3, 7))],
            "measuring",
            "Ranks 1-2 keep the others waiting",
        ),
        ([RankStatus((4, 1)), None], "measuring", "Rank 1 does not respond"),
        (
            [RankStatus((4, 1)), RankStatus((4, 1))],
            "measuring",
            "while measuring. If one step really takes",
        ),
        (
            [RankStatus((2, 0)), RankStatus((2, 0))],
            "joining",
            "they cannot connect. Check the firewall",
        ),
    ],
)
def test_a_hang_names_a_rank_only_where_one_stands_out(standings, phase, cause):
    assert cause in str(hang(standings, name, "abc", phase, 5, ""))
