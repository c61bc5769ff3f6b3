"""Runs a made-up program on made-up GPUs, and gives each rank's trace.

A program gives the operations of a rank's step. Times are in milliseconds. The host launches each
kernel just in time, and waits for each call unless that is `hidden` until a later `Wait`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

ORIGIN_US = 1.7e15
BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
OPTIMIZER = "Optimizer.step#AdamW.step"
LOADER = "enumerate(DataLoader)#_Iter.__next__"


@dataclass
class Compute:
    ms: float
    under: str = "aten::linear"
    kernel: str = "gemm"


@dataclass
class Host:
    ms: float
    name: str | None = None


@dataclass
class Comm:
    name: str
    ms: float
    ranks: tuple
    # The host's events around its launch, from the outermost.
    under: tuple = ()
    elements: int = 2**20
    peer: int | None = None
    kernel: str = "ncclDevKernel_Generic"
    is_described: bool = True
    hidden: bool = False
    args: dict = field(default_factory=dict)


class Wait:
    """For the hidden calls."""


def traces_of(program, ranks, steps=4, offsets_ms=(), descriptions=None, mark=None):
    """`program(rank, step)` gives a list of operations, and `mark(step)` a step's name."""
    job = _Job(ranks, offsets_ms, descriptions or {})
    running = [
        job.run(rank, program, steps, mark or "ProfilerStep#{}".format) for rank in range(ranks)
    ]
    for _ in range(10**4):
        if not (running := [one for one in running if next(one, True) is None]):
            return [job.trace(rank) for rank in range(ranks)]
    raise AssertionError("the program hangs")


def step_ms(traces):
    """The mean, from the first rank's start to the last rank's end. The clocks must agree."""
    marks = [e for one in traces for e in one["traceEvents"] if e["name"].startswith("Profiler")]
    return (max(e["ts"] + e["dur"] for e in marks) - ORIGIN_US) / 1e3 / (len(marks) / len(traces))


class _Job:
    def __init__(self, ranks, offsets_ms, descriptions):
        self.ranks, self.offsets_ms, self.descriptions = (
            ranks,
            dict(enumerate(offsets_ms)),
            descriptions,
        )
        self.events, self.ids = defaultdict(list), count(1)
        self.arrivals, self.counts, self.groups = defaultdict(dict), Counter(), {}

    def add(self, rank, cat, name, start, length, **args):
        ts = ORIGIN_US + round(1e3 * (start + self.offsets_ms.get(rank, 0)))
        place = {"pid": rank, "tid": 7 if cat == "kernel" else 1}
        times = {"ts": ts, "dur": round(1e3 * length)}
        self.events[rank].append(
            {"ph": "X", "cat": cat, "name": name, "args": args} | place | times
        )

    def launch(self, rank, now, under, shapes=None):
        for depth, name in enumerate(under):
            self.add(rank, "cpu_op", name, now, 0.009 - depth / 1000, **shapes or {})
        self.add(
            rank, "cuda_runtime", "cudaLaunchKernel", now, 0.001, correlation=(n := next(self.ids))
        )
        return n

    def run(self, rank, program, steps, mark):
        now = 0
        for step in range(steps):
            began, pending = now, []
            for one in [*program(rank, step), Wait]:
                if isinstance(one, Compute):
                    number = self.launch(rank, now, [one.under])
                    self.add(rank, "kernel", one.kernel, now, one.ms, correlation=number)
                elif isinstance(one, Host) and one.name:
                    self.add(rank, "user_annotation", one.name, now, one.ms)
                elif isinstance(one, Comm):
                    pending.append(self.begin(rank, one, now))
                now += one.ms if isinstance(one, Compute | Host) else 0
                if one is Wait or (isinstance(one, Comm) and not one.hidden):
                    while pending:
                        now = max(now, (yield from self.finish(rank, *pending.pop())))
            self.add(rank, "user_annotation", mark(step), began, now - began)

    def begin(self, rank, call, now):
        ends = (rank, call.peer) if call.name == "send" else (call.peer, rank)
        channel = call.ranks if call.peer is None else ("message", *ends)
        self.counts[rank, channel] += 1
        arrivals = self.arrivals[channel, self.counts[rank, channel]]
        arrivals[rank] = now
        shapes = {"Input Dims": [[call.elements]], "Input type": ["float"]}
        return call, arrivals, self.launch(rank, now, call.under, shapes)

    def finish(self, rank, call, arrivals, number):
        while len(arrivals) < (len(call.ranks) if call.peer is None else 2):
            yield
        end, name = (
            max(arrivals.values()) + call.ms,
            self.groups.setdefault(call.ranks, str(len(self.groups))),
        )
        args = {
            "Collective name": call.name,
            "In msg nelems": call.elements,
            "dtype": "Float",
            "Group size": len(call.ranks),
            "Process Group Name": name,
            "Dst Rank" if call.name == "send" else "Src Rank": call.peer,
        }
        args = args | call.args if call.is_described else {}
        start = arrivals[rank]
        self.add(rank, "kernel", call.kernel, start, end - start, correlation=number, **args)
        return end

    def trace(self, rank):
        groups = [
            {"pg_name": name, "pg_desc": self.descriptions.get(ranks, "undefined"), "ranks": ranks}
            for ranks, name in self.groups.items()
            if rank in ranks
        ]
        about = {"backend": "nccl", "rank": rank, "world_size": self.ranks, "pg_config": groups}
        return {"distributedInfo": about, "traceEvents": self.events[rank]}


def fsdp_layer(ranks, reshard=True, reduces=True, gathers=True, reduce_ms=4, name="layers.0"):
    """A forward and a backward pass of 10 and 20, with blocking all-gathers of 3."""
    gather = f"FSDP::all_gather ({name})"
    again = [Comm("allgather", 3, ranks, (BACKWARD, gather))]
    reduce = [
        Comm("reduce_scatter", reduce_ms, ranks, (BACKWARD, f"FSDP::post_backward_reduce ({name})"))
    ]
    forward = [Comm("allgather", 3, ranks, ("FSDP::pre_forward", gather))] if gathers else []
    return [
        *forward,
        Compute(10),
        *(again if reshard else []),
        Compute(20, BACKWARD),
        *(reduce if reduces else []),
    ]


def gpipe(stage, ranks, microbatches, work_ms, send_ms=0.1):
    """`work_ms` is the stage's forward pass for the whole batch. Backward takes twice as long."""

    def message(name, peer):
        return [Comm(name, send_ms, ranks, peer=ranks[peer])] if 0 <= peer < len(ranks) else []

    each_ms = work_ms / microbatches
    forward = [*message("recv", stage - 1), Compute(each_ms), *message("send", stage + 1)]
    backward = [
        *message("recv", stage + 1),
        Compute(2 * each_ms, BACKWARD),
        *message("send", stage - 1),
    ]
    return [*forward * microbatches, *backward * microbatches]
