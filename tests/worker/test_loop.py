"""The loop's order and arithmetic, on a clock that the test moves."""

from collections import Counter

from commbench.core.plan import Sampling
from commbench.worker.loop import TimingLoop
from commbench.worker.workload import Action, Workload


class Bench:
    """A clock and a lone rank in one. Barriers and preparation take long, and must not count."""

    def __init__(self):
        self.time, self.log = 0, []

    def now(self):
        return self.time

    def synchronize(self):
        pass

    def seconds(self, start, end):
        return end - start

    def barrier(self):
        self.spend("barrier", 1000)

    def all_gather(self, value):
        return [value]

    def spend(self, name, seconds):
        self.log.append(name)
        self.time += seconds

    def action(self, name, seconds, **more):
        return Action(lambda marks: self.spend(name, seconds), **more)

    def measure(self, workloads, iters, warmup=0):
        loop = TimingLoop(self, self, Sampling(iters, warmup, 10), lambda phase, done: None)
        return loop.measure(workloads, budget_s=1, warm_s=0)


def test_only_the_action_is_timed_and_warm_up_is_left_out():
    bench = Bench()
    action = bench.action("op", 3, prepare=lambda: bench.spend("prepare", 500))
    (measured,) = bench.measure([Workload(action, str)], iters=2, warmup=1)
    assert measured.samples == {"time_s": [3, 3]}
    assert bench.log == ["prepare", "barrier", "op"] * 3


def test_back_to_back_has_one_barrier_and_gives_the_mean():
    bench = Bench()
    (measured,) = bench.measure([Workload(bench.action("op", 3, repeats=4), str)], iters=1)
    assert (measured.samples["time_s"], bench.log) == ([3], ["barrier", *["op"] * 4])


def test_cases_take_turns_and_each_stands_next_to_its_two_partners():
    bench = Bench()
    compute = bench.action("compute", 5)
    workloads = [
        Workload(bench.action(f"full{n}", 10 + n), str, compute, bench.action(f"comm{n}", n))
        for n in (1, 2, 3, 4)
    ]
    measured = bench.measure(workloads, iters=12)
    assert measured[2].samples == {"time_s": [13] * 12, "compute_s": [5] * 12, "comm_s": [3] * 12}
    log = [name for name in bench.log if name != "barrier"]
    for index, name in enumerate(log):
        if name.startswith("full"):
            assert {log[index - 1], log[index + 1]} == {"compute", name.replace("full", "comm")}
    fulls = [name for name in log if name.startswith("full")]
    rounds = [tuple(fulls[start : start + 4]) for start in range(0, 48, 4)]
    assert all(len(set(one)) == 4 for one in rounds)
    assert max(Counter(one[0] for one in rounds).values()) < 8
