"""Times settings in turns: DDP's bucket caps, or FSDP's resharding and prefetching."""

from __future__ import annotations

import sys
from typing import Any

from . import wrappers
from .rank import JobError, Rank, Task
from .recording import record
from .sharding import ShardedModel, sharded_states
from .wrappers import Wrapper

TIMED_ITERATIONS = 3
# How many optimizer steps to try for one with no pass pending, and to wait for a reduction.
MOST_TRIES, MOST_STEPS = 20, 100
_REFUSAL = "tune cannot change the buckets of this script"


def tune(rank: Rank) -> Task:
    if not (wrappers.existing() or sharded_states()):
        raise JobError(
            "The script uses neither DistributedDataParallel nor fully_shard, so it has no setting "
            "to tune. commbench profile works for FSDP1 and other strategies."
        )
    if rank.world_size == 1:
        raise JobError("tune needs 2 ranks or more: a single rank sends nothing.")
    yield from record(rank)
    if rank.joined < rank.world_size:
        raise JobError("tune must start the command of every host, because all ranks take part.")
    yield from _tune_ddp(rank) if wrappers.existing() else _tune_fsdp(rank)


def _tune_fsdp(rank: Rank) -> Task:
    model = ShardedModel()
    with model.watched():
        yield from _steps(1)
    spare_bytes = rank.device.spare_bytes()
    if spare_bytes is None:
        spare_bytes = rank.spare_host_bytes()
    about = {
        "rank": rank.described(),
        "extra_bytes": model.extra_bytes(),
        "spare_bytes": spare_bytes,
    }
    turns = rank.ask_together("profiled", about)
    while turns:
        timed = []
        for changes in turns:
            with model.changed(changes):
                # The allocator settles in the first step.
                yield from _steps(1)
                start = rank.device.now()
                yield from _steps(TIMED_ITERATIONS)
                time_s = rank.device.seconds(start, rank.device.now()) / TIMED_ITERATIONS
            timed.append({"time_s": time_s})
        turns = rank.ask_together("timed", timed)


def _steps(count: int) -> Task:
    while count:
        count -= yield


def _tune_ddp(rank: Rank) -> Task:
    models = _TrainedModels(rank)
    first, dynamo = models.wrappers[0], sys.modules.get("torch._dynamo.utils")
    about = {
        "rank": rank.described(),
        "cap_mb": first.arguments.get("bucket_cap_mb_list") or first.arguments.get("bucket_cap_mb"),
        "size_bytes": first.size_bytes,
        "is_compiled": bool(dynamo and dynamo.counters["stats"]["unique_graphs"]),
    }
    # Each turn has the arguments that differ from the script's. No turns end the task.
    turns = rank.ask_together("profiled", about)
    while turns:
        timed = []
        for changes in turns:
            yield from models.reconstruct(changes)
            # DDP rebuilds its buckets in the second iteration, or the third with a static graph.
            yield from models.iterate(1)
            models.check_replicas()
            yield from models.iterate(1 + any(one.ddp.static_graph for one in models.wrappers))
            start = rank.device.now()
            yield from models.iterate(TIMED_ITERATIONS)
            time_s = rank.device.seconds(start, rank.device.now()) / TIMED_ITERATIONS
            buckets = first.ddp.reducer._get_zeros_like_grad_buckets()
            timed.append({"time_s": time_s, "bucket_bytes": [b.buffer().nbytes for b in buckets]})
            del buckets
        models.check_replicas()
        turns = rank.ask_together("timed", timed)


class _TrainedModels:
    """The wrappers whose gradients are reduced. Every rank sees the same reductions."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._has_changed = rank, False
        self.wrappers: list[Wrapper] = wrappers.existing()
        self.wrappers = [one for one, count in zip(self.wrappers, self._reductions()) if count]
        if not self.wrappers:
            raise JobError(f"{_REFUSAL}: DDP reduced no gradients in the traced steps.")
        for wrapper in self.wrappers:
            wrapper.check_can_change()
        self.check_replicas()

    def _reductions(self) -> list[int]:
        for wrapper in self.wrappers:
            wrapper.update()
        return [wrapper.reductions for wrapper in self.wrappers]

    def _await_reductions(self, least: int) -> Task:
        """Until an optimizer steps after at least so many wrappers have reduced gradients."""
        before, steps = self._reductions(), 0
        while sum(old != new for old, new in zip(before, self._reductions())) < least:
            steps += yield
            if steps > MOST_STEPS:
                raise JobError(f"{_REFUSAL}: a model was not trained for {MOST_STEPS} steps.")

    def iterate(self, count: int) -> Task:
        """An iteration trains every model once or more."""
        for _ in range(count):
            yield from self._await_reductions(len(self.wrappers))

    def reconstruct(self, changes: dict[str, Any]) -> Task:
        """A new reducer would not reduce the gradients of an earlier forward pass."""
        for _ in range(MOST_TRIES):
            for wrapper in self.wrappers:
                wrapper.check_can_change()
            if not self._rank.agree(any(one.is_pending for one in self.wrappers), any):
                for wrapper in self.wrappers:
                    wrapper.reconstruct(changes)
                self._has_changed = True
                return
            yield from self._await_reductions(1)
        raise JobError(
            f"{_REFUSAL}: at every optimizer step, a forward pass still waits for its backward "
            "pass. Run any forward pass that has none under torch.no_grad()."
        )

    def check_replicas(self) -> None:
        def are_equal(parts: list[Any]) -> bool:
            return all([group, total] in parts[group[0]] for part in parts for group, total in part)

        if self._rank.agree([one.checksum() for one in self.wrappers], are_equal):
            return
        if self._has_changed:
            raise JobError(
                "The ranks' parameters began to differ while tune changed the buckets, so it "
                "stopped the job. Do not use a checkpoint from the job's last steps."
            )
        raise JobError(
            f"{_REFUSAL}: the ranks' parameters already differ, so tune could not check that it "
            "leaves training unchanged."
        )
