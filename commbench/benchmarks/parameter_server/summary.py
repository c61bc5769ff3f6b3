"""What the results of parameter servers lack, and what limits them."""

from collections.abc import Iterator

from commbench.benchmarks.strategies.summary import StrategySummary


class ServerSummary(StrategySummary):
    def absence_reasons(self) -> dict[str, str]:
        reason = "servers update while workers are in the backward pass"
        phases = ("forward_s", "backward_s", "optimizer_s")
        return super().absence_reasons() | dict.fromkeys(phases, reason)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.emulated and self.world.world_size > 2:
            yield (
                "Each connection is rate-limited separately, so a server gets more bandwidth than "
                "a real host's link would give it."
            )


SUMMARY = ServerSummary
