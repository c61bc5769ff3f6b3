"""Timeouts and the choice of a cause, with fake ranks and a fake clock."""

import signal
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import commbench
from commbench.core.errors import Failure, Interruption, RunError, UsageError
from commbench.core.plan import Inspection
from commbench.launch import follower, leader, pool, watchdog
from commbench.launch.commands import COMMAND, End, GetStatus, Ping
from commbench.launch.event_loop import Channel
from commbench.launch.events import (
    EVENT,
    Crashed,
    Done,
    Exited,
    Hello,
    Importing,
    Lost,
    Pong,
    Progress,
    RankStatus,
    Signaled,
)
from commbench.launch.launcher import Launcher
from commbench.launch.rendezvous import Rendezvous, describe_member

TIMEOUT_S = 120
MEASURING = Progress("measuring", 0.5)
LOST_PEER = Crashed("Connection closed by peer", "", "lost-peer")
KILLED = Exited(-signal.SIGKILL, "")


class Script:
    """Items that arrive at given times, on a clock that only waiting advances."""

    def __init__(self):
        self.now, self.items = 0.0, []

    def monotonic(self):
        return self.now

    def add(self, *timed):
        self.items = sorted([*self.items, *timed], key=lambda item: item[0])

    def wait(self, seconds):
        # A real wait is never instant, or a loop that polls would never end.
        end = self.now + min(max(seconds, 0.001), pool.TICK_S)
        if self.items and self.items[0][0] <= end:
            at, *item = self.items.pop(0)
            self.now = max(at, self.now + 0.001)
            return [tuple(item)]
        self.now = end
        return []


@pytest.fixture
def script(monkeypatch):
    made = Script()
    for module in (watchdog, leader, follower):
        monkeypatch.setattr(module, "time", made)
    return made


class FakePool:
    hosts = ("a", "b")
    rank_name = "Rank {}".format

    def __init__(self, script, statuses=()):
        self.receive, self._script, self._statuses = script.wait, script, statuses

    def send(self, ranks, command):
        if isinstance(command, GetStatus):
            self._script.add(*((0, rank, one) for rank, one in enumerate(self._statuses) if one))

    def restart(self, *settings):
        pass

    stop_workers = restart


@pytest.fixture(scope="module")
def plan():
    return commbench.plan("allreduce", sizes="1K", ranks=2, device="cpu", timeout=TIMEOUT_S)


def error_of(script, plan, *events, statuses=(), kind=RunError):
    script.add((1, 0, MEASURING), *events)
    with pytest.raises(kind) as caught:
        watchdog.run_task(FakePool(script, statuses), plan, lambda report: None)
    return caught.value


def test_any_progress_restarts_the_timeout_and_reports_are_passed_on(script, plan):
    script.add((100, 1, Importing()), (200, 0, MEASURING), (300, 0, Done()), (400, 1, Done()))
    reports = []
    watchdog.run_task(FakePool(script), plan, reports.append)
    assert script.now == 400 and list(filter(None, reports)) == [MEASURING]
    # The progress display is redrawn about once per second.
    assert len(reports) == pytest.approx(400, abs=5)


@pytest.mark.parametrize(
    ("statuses", "cause", "ranks"),
    [
        ([RankStatus((4, 1)), RankStatus((4, 0))], "Rank 1 keeps the others waiting", (1,)),
        ([RankStatus(stopped=True), RankStatus((4, 0))], "Rank 0 is stopped", (0,)),
        ([RankStatus((4, 1)), None], "Rank 1 does not respond", (1,)),
        ([RankStatus((4, 1))] * 2, "raise --timeout", ()),
    ],
)
def test_a_hang_ends_after_the_timeout_and_names_the_rank(script, plan, statuses, cause, ranks):
    error = error_of(script, plan, statuses=statuses)
    assert "no progress for 120 s while measuring" in str(error) and cause in str(error)
    assert error.failure == Failure("hang", ranks, tuple("ab"[rank] for rank in ranks))
    assert 1 + TIMEOUT_S <= script.now <= 1.1 + TIMEOUT_S + watchdog.ANSWER_WAIT_S


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("delay_s", [-0.1, 0.1, 1.5])
def test_a_death_is_the_cause_even_if_a_peer_reports_first(script, plan, victim, delay_s):
    error = error_of(script, plan, (5, 1 - victim, LOST_PEER), (5 + delay_s, victim, KILLED))
    assert str(error).startswith(f"Rank {victim} died while measuring")
    assert error.failure == Failure("died", (victim,), ("ab"[victim],)) and script.now < 7


def test_a_lost_connection_is_reported_if_no_cause_follows(script, plan):
    assert "Connection closed" in str(error_of(script, plan, (5, 1, LOST_PEER)))
    assert script.now == pytest.approx(5 + watchdog.SETTLE_S + watchdog.CAUSE_WAIT_S, abs=0.01)


def test_an_exception_keeps_its_rank_and_traceback(script, plan):
    error = error_of(script, plan, (5, 1, Crashed("ValueError: planted", "Traceback")))
    assert str(error) == "Rank 1 failed while measuring: ValueError: planted"
    assert (error.details, error.failure) == ("Traceback", Failure("exception", (1,), ("b",)))


def test_a_schedulers_signal_to_every_process_is_an_interruption(script, plan):
    events = (5, 1, Exited(-signal.SIGTERM, "")), (5, 0, LOST_PEER), (5.1, 0, Signaled("SIGTERM"))
    error = error_of(script, plan, *events, kind=Interruption)
    assert str(error) == "Rank 0 got SIGTERM while measuring."


@pytest.mark.parametrize(
    ("event", "kind"),
    [(Crashed("Rank 7 is not a matrix", ""), UsageError), (Lost.dead(1), RunError)],
)
def test_only_the_models_own_failure_is_bad_usage(script, plan, event, kind):
    script.add((1, 0, event))
    world = commbench.plan("allreduce", ranks=1, device="cpu").world
    with pytest.raises(kind):
        task = Inspection(world, plan.sampling, "Rank.py:build", None, None, "float32")
        watchdog.Inspector(FakePool(script), reuses=False).profile(task, {})


class FakeLoop:
    def __init__(self, script, adapter):
        self.wait, self.signals, self.sent, self._adapter = script.wait, [], [], adapter
        self.register = Channel

    def send(self, channel, line):
        self.sent.append(self._adapter.validate_json(line))


@pytest.fixture
def connection():
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        yield stack.enter_context(socket.create_connection(server.getsockname()))


def launcher(rank):
    return Launcher("env", rank, 2, True, "", ("127.0.0.1",), 29500, True)


@pytest.fixture
def rank_0(script, connection):
    loop, channel = FakeLoop(script, COMMAND), Channel(connection)
    hello = Hello("", 1, 2, describe_member("127.0.0.1"), ())
    joined = Rendezvous(launcher(0), loop, {1: hello}, {channel: 1})
    alarm = SimpleNamespace(set=lambda seconds: None)
    return leader.LeaderPool(joined, (), alarm, TIMEOUT_S, verbose=False), loop, channel


def first_event(workers):
    while not (events := workers.receive()):
        pass
    return events[0]


def test_rank_0_notices_a_rank_that_stops_answering_within_the_timeout(script, rank_0):
    workers, loop, channel = rank_0
    script.add(*((at, channel, EVENT.dump_json(Pong())) for at in range(1, 302, 30)))
    assert first_event(workers) == (1, Lost.silent(1))
    assert 301 + TIMEOUT_S / 2 < script.now <= 301 + TIMEOUT_S + pool.TICK_S
    assert set(loop.sent) == {Ping(TIMEOUT_S)}


def test_rank_0_notices_a_closed_connection_at_once(script, rank_0):
    workers, _, channel = rank_0
    script.add((5, channel, None))
    assert (first_event(workers), script.now) == ((1, Lost.dead(1)), 5)


def test_the_others_wait_longer_only_while_rank_0_saves(rank_0):
    workers, loop, _ = rank_0
    workers.extend_timeout()
    workers.receive()
    assert loop.sent[1:] == [Ping(TIMEOUT_S + leader.FILE_ALLOWANCE_S), Ping(TIMEOUT_S)]


@pytest.fixture
def rank_1(script, connection):
    loop, alarms = FakeLoop(script, EVENT), []
    alarm = SimpleNamespace(set=alarms.append)
    workers = follower._FollowerPool(loop, connection, launcher(1), (), alarm, verbose=False)
    script.add((1, None, COMMAND.dump_json(Ping(TIMEOUT_S))))
    return workers, loop, alarms


def test_a_rank_gives_up_on_a_silent_rank_0_and_is_resumed_only_after_that(script, rank_1):
    workers, loop, alarms = rank_1
    with pytest.raises(RunError, match="Rank 0 stopped responding") as caught:
        workers.serve(timeout_s=10)
    assert caught.value.failure == Failure("unreachable", (0,))
    assert loop.sent[1:] == [Pong(), Lost.silent(0)]
    assert TIMEOUT_S < script.now - 1 < alarms[0] == TIMEOUT_S + leader.WAKE_MARGIN_S


def test_a_rank_that_was_stopped_reads_how_the_run_ended(script, rank_1):
    workers, loop, _ = rank_1
    end = End("failed", "Rank 1 stopped responding.")

    def wait(seconds):
        script.now += 2 * TIMEOUT_S if script.now > 1 else 0
        return script.wait(seconds)

    loop.wait = wait
    script.add((TIMEOUT_S, None, COMMAND.dump_json(end)))
    assert workers.serve(TIMEOUT_S) == end


def test_a_signaled_rank_ends_by_itself_if_rank_0_does_not_answer(script, rank_1):
    workers, loop, _ = rank_1
    loop.signals.append("SIGTERM")
    assert workers.serve(TIMEOUT_S) == End("interrupted", "Rank 1 got SIGTERM.", shown=False)
    assert script.now == pytest.approx(follower.SIGNAL_WAIT_S, abs=0.1)
