"""What limits FSDP's results."""

from collections.abc import Iterator

from commbench.benchmarks.strategies.summary import StrategySummary


class FsdpSummary(StrategySummary):
    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.run.world.on_cpu:
            yield "On CPUs, FSDP waits for each transfer; only on GPUs can it hide them."


SUMMARY = FsdpSummary
