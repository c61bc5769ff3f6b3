"""What the results of parameter servers lack, and what limits them."""

from commbench.benchmarks.strategies.summary import StrategySummary


class ServerSummary(StrategySummary):
    def absence_reasons(self) -> dict[str, str]:
        reason = "servers update while workers are in the backward pass"
        phases = ("forward_s", "backward_s", "optimizer_s")
        return super().absence_reasons() | dict.fromkeys(phases, reason)


SUMMARY = ServerSummary
