"""Converts the ranks' start times to rank 0's clock, because each host has its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from commbench.core.grouping import ranks_by
from commbench.core.results import Floats
from commbench.worker.peers import Peers

EXCHANGES = 8
# Distinguishes these messages from those of sendrecv.
_TAG = 1


@dataclass(frozen=True, order=True)
class _Reading:
    """Another host's clock at a time on ours, to within `error_s`."""

    error_s: float
    theirs_s: float
    ours_s: float


class HostClocks:
    """Every rank calls `compare` before and after the timing. Only rank 0 gets the readings."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        _, *others = ranks_by(peers.hosts).items()
        self._speakers = {host: ranks[0] for host, ranks in others if peers.is_fully_connected}
        self._readings: dict[str, list[_Reading]] = {host: [] for host in self._speakers}

    def compare(self) -> None:
        rank, group = self._peers.rank, self._peers.control
        moment = torch.zeros(1, dtype=torch.float64)
        if rank == 0:
            for host, speaker in self._speakers.items():
                self._readings[host].append(min(self._read(speaker) for _ in range(EXCHANGES)))
        elif rank in self._speakers.values():
            for _ in range(EXCHANGES):
                dist.recv(moment, 0, group, _TAG)
                dist.send(moment.fill_(time.monotonic()), 0, group, _TAG)

    @property
    def error_s(self) -> float:
        """Between any two hosts."""
        errors = [max((r.error_s for r in one), default=0.0) for one in self._readings.values()]
        return sum(sorted(errors)[-2:], 0.0)

    def lateness_s(self, arrivals_s: Sequence[Sequence[float]]) -> Floats:
        """How long after each round's first rank every rank arrived."""
        ours = np.array(arrivals_s)
        for rank, host in enumerate(self._peers.hosts):
            if readings := self._readings.get(host):
                # Clocks drift, so the offset moves between the readings.
                theirs_s = [one.theirs_s for one in readings]
                offsets_s = [one.theirs_s - one.ours_s for one in readings]
                ours[rank] -= np.interp(ours[rank], theirs_s, offsets_s)
        return np.asarray(ours - ours.min(axis=0))

    def _read(self, speaker: int) -> _Reading:
        moment = torch.zeros(1, dtype=torch.float64)
        sent_s = time.monotonic()
        dist.send(moment, speaker, self._peers.control, _TAG)
        dist.recv(moment, speaker, self._peers.control, _TAG)
        half_s = (time.monotonic() - sent_s) / 2
        return _Reading(half_s, moment.item(), sent_s + half_s)
