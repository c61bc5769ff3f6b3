"""Replays recorded calls as a GPU would run them: each rank has one queue, and runs it in order."""

from collections import deque
from typing import NamedTuple


class Part(NamedTuple):
    """A collective, or one send or receive. A call is a list of parts that run at once."""

    # Equal on all ranks that take part in it.
    key: object
    ranks: tuple
    duration: float = 0


def transfer(sender, receiver, communicator=None, duration=0):
    return Part((communicator, sender, receiver), (sender, receiver), duration)


def finish_time(calls_by_rank):
    """Fails if the ranks would deadlock."""
    queues = [deque(list(call) for call in calls if call) for calls in calls_by_rank]
    started, ended = [0] * len(queues), [0] * len(queues)

    def own_part(rank, key):
        return next((p for p in queues[rank][0] if p.key == key), None) if queues[rank] else None

    while heads := [part for queue in queues if queue for part in queue[0]]:
        ready = (part for part in heads if all(own_part(rank, part.key) for rank in part.ranks))
        part = next(ready, None)
        assert part, f"deadlock at {[queue[0] if queue else None for queue in queues]}"
        end = max(started[rank] for rank in part.ranks) + part.duration
        for rank in part.ranks:
            queues[rank][0].remove(own_part(rank, part.key))
            ended[rank] = max(ended[rank], end)
            if not queues[rank][0]:
                queues[rank].popleft()
                started[rank] = ended[rank]
    return max(ended)
