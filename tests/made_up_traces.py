"""Profiler traces of a made-up DDP job on GPUs, whose right answers follow from its timings.

In milliseconds, a step is: the data loader, the host's own work, 10 of forward, and four gradients
of 1 MiB that take 4 each. Two buckets of two gradients take 3 each to send, and the optimizer 2.
"""

import gzip
import json
from itertools import count

import numpy as np

ORIGIN_US = 1.7e15
GRADIENT = [512, 512]
BUCKET_ELEMENTS, BUCKET_BYTES = 2 * 512 * 512, 2 * 2**20


def job(ranks=2, steps=3, late=(), late_ms=20, cause="host", form="new", offsets_us=None):
    """Each rank's trace. The `late` ranks spend `late_ms` longer on `cause` in every step."""
    return [
        _Rank(rank, ranks, form, (offsets_us or {}).get(rank, 0)).trace(
            steps, late_ms if late else 0, {cause: late_ms} if rank in late else {}
        )
        for rank in range(ranks)
    ]


def write(folder, traces, name="rank-{}.json"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, trace in enumerate(traces):
        path = folder / name.format(trace.get("distributedInfo", {}).get("rank", index))
        data = json.dumps(trace).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return folder


def retimed(traces, steps_ms, later_s=0, host=None):
    """Stretches the 33 ms steps of a job with no late rank to these lengths."""
    edges = np.r_[0, np.cumsum(steps_ms)] * 1e3
    for trace in traces:
        trace |= {"host_name": host} if host else {}
        for event in trace["traceEvents"]:
            span = np.cumsum([event["ts"] - ORIGIN_US, event["dur"]])
            start, end = np.interp(span, np.arange(len(edges)) * 33e3, edges).round().tolist()
            event |= {"ts": ORIGIN_US + 1e6 * later_s + start, "dur": end - start}
    return traces


def merged(traces):
    events = [
        event | {"args": event["args"] | {"rank": rank}}
        for rank, trace in enumerate(traces)
        for event in trace["traceEvents"]
    ]
    return {"traceEvents": events}


def without(traces, is_dropped):
    kept = ([event for event in one["traceEvents"] if not is_dropped(event)] for one in traces)
    return [one | {"traceEvents": events} for one, events in zip(traces, kept, strict=True)]


def on_gloo(traces):
    """The job on CPUs: a call is an annotation on one of Gloo's threads, and there is no kernel."""
    for trace in traces:
        for event in trace["traceEvents"]:
            if event["name"].startswith("ncclKernel"):
                shapes = {"Input Dims": [[BUCKET_ELEMENTS]], "Input type": ["float"]}
                event |= {"cat": "user_annotation", "name": "gloo:all_reduce", "args": shapes}
            elif event["name"] == "nccl:all_reduce":
                event["name"] = "c10d::allreduce_"
    return without(traces, lambda event: event["cat"] == "kernel")


class _Rank:
    def __init__(self, rank, ranks, form, offset_us):
        self.rank, self.ranks, self.form = rank, ranks, form
        self.origin_us, self.events, self.ids = ORIGIN_US + offset_us, [], count(1)

    def add(self, cat, name, start, length, **args):
        times = {"ts": self.origin_us + round(1e3 * start), "dur": round(1e3 * length)}
        place = {"pid": 100 + self.rank, "tid": 7 if cat == "kernel" else 1}
        self.events.append({"ph": "X", "cat": cat, "name": name, **place, **times, "args": args})

    def kernel(self, name, launch, start, length, **args):
        number = next(self.ids)
        self.add("cuda_runtime", "cudaLaunchKernel", launch, 0.002, correlation=number)
        self.add("kernel", name, start, length, correlation=number, device=0, **args)

    def shapes(self, dims):
        return {} if self.form == "bare" else {"Input Dims": [dims], "Input type": ["float"]}

    def collective(self, name, launch, start, end):
        self.add("user_annotation", f"nccl:{name}", launch, 0.01, **self.shapes([BUCKET_ELEMENTS]))
        described = {
            "Collective name": name.replace("_", ""),
            "In msg nelems": BUCKET_ELEMENTS,
            "Out msg nelems": BUCKET_ELEMENTS,
            "dtype": "Float",
            "Group size": self.ranks,
            "Process Group Name": "0",
            "Process Group Ranks": str(list(range(self.ranks))),
        }
        args = described if self.form == "new" else {}
        self.kernel("ncclKernel_SendRecv(x)", launch + 0.004, start, end - start, **args)

    def trace(self, steps, latest_ms, extra):
        step_ms = 33 + latest_ms
        for step in range(steps):
            now = step * step_ms
            for cat in ("user_annotation", "gpu_user_annotation"):
                self.add(cat, f"ProfilerStep#{step + 4}", now, step_ms)
            loader = 1 + extra.get("data-loader", 0)
            self.add("user_annotation", "enumerate(DataLoader)#_Iter.__next__", now, loader)
            now += loader + 1 + extra.get("host", 0)
            self.add("user_annotation", "DistributedDataParallel.forward", now, 1)
            self.kernel("gemm", now, now, forward := 10 + extra.get("compute", 0))
            host, now, sent = now + 2, now + forward, 0
            for index in range(4):
                self.kernel("gemm_backward", host, now, 4)
                accumulate = "torch::autograd::AccumulateGrad"
                self.add(
                    "cpu_op", f"autograd::engine::evaluate_function: {accumulate}", host + 1, 0.5
                )
                self.add("cpu_op", accumulate, host + 1.1, 0.1, **self.shapes(GRADIENT))
                now += 4
                if index % 2:
                    last_ready = now - sum(extra.values()) + latest_ms
                    self.collective(
                        "all_reduce", host + 1.3, max(now, sent), sent := last_ready + 3
                    )
                host += 2
            self.add("user_annotation", "Optimizer.step#SGD.step", host, 1)
            self.kernel("sgd", host + 0.5, sent, 2)
        about = {"backend": "nccl", "rank": self.rank, "world_size": self.ranks}
        devices = [{"id": 0, "name": "Made-up GPU"}]
        return {"deviceProperties": devices, "distributedInfo": about, "traceEvents": self.events}
