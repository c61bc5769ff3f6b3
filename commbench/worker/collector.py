"""Gathers the ranks' samples on rank 0, along with what disturbed them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commbench.core.case import Case
from commbench.core.results import LATE, CaseResult, Span
from commbench.worker.device import device_of
from commbench.worker.host_clocks import HostClocks
from commbench.worker.interference import InterferenceMeter, Usage, busy_shares
from commbench.worker.loop import Measured
from commbench.worker.passes import Series
from commbench.worker.peers import Peers
from commbench.worker.workload import Workloads


class Collector:
    """Created just before the timing. All ranks call each method together."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._clocks = HostClocks(peers)
        self._clocks.compare()
        self._meter = InterferenceMeter()
        self._is_stopped = False

    def stop(self) -> None:
        self._read_meter()
        self._clocks.compare()
        self._is_stopped = True

    def _read_meter(self) -> None:
        usage = self._meter.usage()
        usages = [one and Usage(**one) for one in self._peers.gather(usage and vars(usage))]
        self._steal_share, self._busy_shares = self._meter.steal_share(), busy_shares(usages)

    def results(
        self, cases: Sequence[Case], number: int, series: Series, built: Workloads
    ) -> list[CaseResult]:
        """Unchecked, and without samples on the other ranks."""
        if not self._is_stopped:
            self._read_meter()
        by_rank = self._peers.gather(list(map(vars, series.measured)))
        results = []
        for index, (case, mine) in enumerate(zip(cases, series.measured, strict=True)):
            ranks = [Measured(**one[index]) for one in by_rank]
            timelines = tuple(
                tuple(Span(n, *span) for n, spans in enumerate(one.timelines) for span in spans)
                for one in (ranks if mine.timelines else ())
            )
            samples = {key: np.array([one.samples[key] for one in ranks]) for key in mine.samples}
            facts = replace(
                series.workloads[index].facts,
                steal_share=self._steal_share,
                busy_shares=self._busy_shares,
                pass_rounds=tuple(series.pass_rounds),
                comm_samples=mine.comm_samples or None,
                tf32=device_of(self._peers.device).uses_tf32(),
            )
            # Hosts' clocks drift, so lateness needs the comparison after the timing as well.
            if built.tracks_arrival and self._is_stopped and len(ranks) > 1:
                samples[LATE] = self._clocks.lateness_s([one.arrivals_s for one in ranks])
                facts = replace(facts, clock_error_s=self._clocks.error_s)
            results.append(CaseResult(case, number, "ok", None, samples, timelines, facts))
        return results
