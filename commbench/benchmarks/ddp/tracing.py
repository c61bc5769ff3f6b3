"""Records a span for each bucket's transfer, in the steps that are drawn as timelines."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from commbench.benchmarks.ddp.hooks import Reduce, Reduced
from commbench.benchmarks.steps.interception import TransferCall, intercept
from commbench.core.results import TRANSFER_SPAN
from commbench.worker.workload import Marks


class Tracer:
    """A hook cannot be removed, so DDP's own all-reduce calls are intercepted instead."""

    def __init__(self) -> None:
        self._marks: Marks | None = None
        self._pending: list[torch.futures.Future[Any]] = []
        # Whether a traced step had no transfer.
        self.saw_none = False

    def begin(self, marks: Marks) -> None:
        self._marks = marks

    def traced(self, reduce: Reduce) -> Reduce:
        """For a step that has a hook anyway. A compressed bucket can be several messages."""

        def hook(bucket: dist.GradBucket) -> Reduced:
            if self._marks is None:
                return reduce(bucket)
            end_span = self._marks.begin(TRANSFER_SPAN)
            future = reduce(bucket)
            self._pending.append(future.then(lambda _: end_span()))
            return future

        return hook

    @contextmanager
    def around_step(self, bucket_bytes: Collection[int]) -> Iterator[None]:
        """`bucket_bytes` are the sizes to intercept: none if the hook does the tracing."""

        def all_reduce(call: TransferCall) -> Any:
            (tensor, *_), marks = call.tensors(0), self._marks
            # find_unused_parameters and the model itself may send other tensors.
            if not (marks and tensor.is_floating_point() and tensor.nbytes in bucket_bytes):
                return call.proceed()
            end_span = marks.begin(TRANSFER_SPAN)
            result = call.proceed()
            future = dist.Work.unbox(result[-1]).get_future()
            self._pending.append(future.then(lambda _: end_span()))
            return result

        with intercept(all_reduce, only="allreduce"):
            yield
        self.saw_none |= not self._pending
        self._marks = None
        # A span ends in a callback, which may run after DDP has seen the transfer finish.
        while self._pending:
            self._pending.pop().wait()
