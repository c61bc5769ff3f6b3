"""The order of the rounds, their arithmetic and their number, on a clock that the test moves."""

from collections import Counter
from itertools import cycle, groupby

import pytest

from commbench.core.plan import MIN_ROUNDS, Sampling
from commbench.worker import passes
from commbench.worker.loop import TimingLoop
from commbench.worker.passes import MAX_ROUNDS, PASSES, Passes, Series
from commbench.worker.workload import Action, Workload
from made_up import result


class Bench:
    """A clock and a lone rank in one."""

    rank, enqueues = 0, False

    def __init__(self):
        self.backend = self
        self.time, self.barrier_s, self.log = 0, 0, []

    def now(self):
        return self.time

    monotonic = now

    def synchronize(self):
        pass

    def seconds(self, start, end):
        return end - start

    def barrier(self):
        self.spend("barrier", self.barrier_s)

    def all_gather(self, value):
        return [value]

    def spend(self, name, seconds):
        self.log.append(name)
        self.time += seconds

    def action(self, name, *seconds, **more):
        durations = cycle(seconds)
        return Action(lambda marks: self.spend(name, next(durations)), **more)

    def measure(self, *groups, iters=None, warmup=0, budget_s=1, limit_s=None):
        loop = TimingLoop(self, self, lambda phase, done: None)
        series = [Series(workloads, budget_s) for workloads in groups]

        def results(one):
            return [result(m.samples["time_s"], samples=m.samples) for m in one.measured]

        sampling = Sampling(iters, warmup, 10)
        Passes(loop, self, sampling, series, lambda one: None, results, limit_s).run()
        return series

    @property
    def actions(self):
        return [name for name in self.log if name != "barrier"]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(passes, "time", made := Bench())
    return made


def test_only_the_action_is_timed_and_warm_up_is_left_out(bench):
    bench.barrier_s = 1000
    action = bench.action("op", 3, prepare=lambda: bench.spend("prepare", 500))
    (series,) = bench.measure([Workload(action, str)], iters=2, warmup=1)
    assert series.measured[0].samples == {"time_s": [3, 3]}
    assert bench.log == ["prepare", "barrier", "op"] * 3


def test_back_to_back_has_one_barrier_and_gives_the_mean(bench):
    (series,) = bench.measure([Workload(bench.action("op", 3, repeats=4), str)], iters=1)
    assert (series.measured[0].samples["time_s"], bench.log) == ([3], ["barrier", *["op"] * 4])


def overlapping(bench, comm_s):
    compute = bench.action("compute", 5)
    return [
        Workload(bench.action(f"full{n}", 10 + n), str, compute, bench.action(f"comm{n}", *times))
        for n, times in enumerate(comm_s)
    ]


def test_cases_take_turns_and_each_stands_next_to_its_two_partners(bench):
    (series,) = bench.measure(overlapping(bench, [[1], [2], [3], [4]]), iters=12)
    expected = {"time_s": [12] * 12, "compute_s": [5] * 12, "comm_s": [3] * 12}
    assert series.measured[2].samples == expected
    log = bench.actions
    for index, name in enumerate(log):
        if name.startswith("full"):
            assert {log[index - 1], log[index + 1]} == {"compute", name.replace("full", "comm")}
    fulls = [name for name in log if name.startswith("full")]
    rounds = [tuple(fulls[start : start + 4]) for start in range(0, 48, 4)]
    assert all(len(set(one)) == 4 for one in rounds)
    assert max(Counter(one[0] for one in rounds).values()) < 8


def test_only_a_steady_transfer_time_is_reused(bench):
    (series,) = bench.measure(overlapping(bench, [[2], [2], [3], [4, 5, 6, 7, 8, 9]]))
    assert series.rounds == MIN_ROUNDS
    assert [one.comm_samples for one in series.measured] == [2, 2, 2, MIN_ROUNDS]
    assert series.measured[2].samples["comm_s"] == [3] * MIN_ROUNDS
    assert bench.actions.count("comm2") == 2


def alone(bench, name, *seconds):
    return [Workload(bench.action(name, *seconds), str)]


def test_groups_take_turns_over_several_passes_and_get_exactly_their_iterations(bench):
    series = bench.measure(alone(bench, "a", 0.001), alone(bench, "b", 0.002), iters=95)
    assert [name for name, _ in groupby(bench.actions)] == ["a", "b"] * PASSES
    assert [len(one.measured[0].samples["time_s"]) for one in series] == [95, 95]


def test_a_settled_group_stops_and_a_noisy_one_uses_the_budget(bench):
    steady, noisy = bench.measure(alone(bench, "a", 0.01), alone(bench, "b", 0.005, 0.015))
    assert len(steady.pass_rounds) == MIN_ROUNDS < len(noisy.pass_rounds)
    assert 1.8 < bench.time <= 2


def test_there_is_a_most_and_a_least_number_of_rounds(bench):
    (fast,) = bench.measure(alone(bench, "a", 1e-6, 3e-6), warmup=1)
    (slow,) = bench.measure(alone(bench, "b", 10, 30))
    assert (fast.rounds, slow.rounds) == (MAX_ROUNDS, MIN_ROUNDS)


@pytest.mark.parametrize(("limit_s", "rounds"), [(0, 1), (13, 3), (81, 20)])
def test_a_time_limit_takes_the_place_of_the_budget(bench, limit_s, rounds):
    groups = alone(bench, "a", 1.9, 2.1), alone(bench, "b", 2.1, 1.9)
    assert [one.rounds for one in bench.measure(*groups, limit_s=limit_s)] == [rounds] * 2
