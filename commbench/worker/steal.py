"""Steal time: CPU time that a virtual machine's host gave to other guests."""

import psutil

# The kernel counts in ticks of 10 ms, which is too coarse for a shorter period.
MIN_PROCESSOR_S = 1.0


class StealMeter:
    def __init__(self) -> None:
        self._start = psutil.cpu_times()._asdict()

    def share(self) -> float | None:
        """The stolen fraction of all cores' time since construction, or None if it is unknown."""
        spent = {name: s - self._start[name] for name, s in psutil.cpu_times()._asdict().items()}
        total_s = sum(spent.values())
        if "steal" not in spent or total_s < MIN_PROCESSOR_S:
            return None
        return float(max(spent["steal"], 0) / total_s)
