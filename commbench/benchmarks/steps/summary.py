"""The results that all training steps have."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from commbench.analysis.row import seconds
from commbench.analysis.summary import typical_row
from commbench.benchmarks.steps.spec import ONE_PROCESS, SHARDS, SLOW_FLOAT32, StepCase, StepFacts
from commbench.core.case import Case
from commbench.core.metric import Metric, recorded
from commbench.render.benchmark_row import BenchmarkRow
from commbench.render.verdict import Verdict, ranking_sentences
from commbench.text.numbers import format_bytes, format_seconds, significant
from commbench.text.wording import joined


class StepSummary(BenchmarkRow):
    case: StepCase
    facts: StepFacts

    #: The number of parameters, including frozen ones.
    params = recorded("facts.params")
    #: The batch size over all ranks, and the data-parallel size.
    global_batch = Metric(timed=False)(lambda row: row.case.global_batch(row.world.world_size))
    dp = Metric(timed=False)(lambda row: row.case.replicas(row.world.world_size))
    #: The throughput of all ranks.
    samples_per_s = Metric("samples/s", 9, significant)(lambda row: row.global_batch / row.time_s)
    tokens_per_s = Metric()(lambda row: row.case.seq and row.case.seq * row.samples_per_s)
    #: The time spent compiling.
    compile_s = recorded("facts.compile_s")
    #: What the first step was compared with: `one-process` or `shards`.
    checked_against = recorded("facts.checked_against")
    #: The step's phases.
    forward_s = seconds("forward")(lambda row: row.phase_s("forward_s"))
    backward_s = seconds("backward")(lambda row: row.phase_s("backward_s"))
    optimizer_s = seconds("optimizer")(lambda row: row.phase_s("optimizer_s"))

    def phase_s(self, name: str) -> float | None:
        """On each round's slowest rank, so that the phases belong to the time that is shown."""
        samples = self.result.samples
        slowest = samples["time_s"].argmax(axis=0), np.arange(self.samples)
        return float(np.median(samples[name][slowest])) if name in samples else None

    #: A step's traffic, on the rank that sends most.
    @Metric("sent", 9, format_bytes)
    def sent_bytes(self) -> int | None:
        return None if self.facts.traffic is None else sum(self.sent_by_collective.values())

    #: The same by collective.
    sent_by_collective = Metric()(lambda row: row.by_collective("sent_bytes"))
    calls_by_collective = Metric()(lambda row: row.by_collective("calls"))
    #: The maximum over the ranks.
    peak_memory_bytes = Metric("peak memory", 11, format_bytes)(
        lambda row: max(row.facts.memory_bytes or (), default=None)
    )

    def by_collective(self, name: str) -> dict[str, int] | None:
        traffic = self.facts.traffic
        return None if traffic is None else {one.collective: getattr(one, name) for one in traffic}

    def warnings(self) -> Iterator[str]:
        if self.case.computes_in_float32 and not (self.run.world.on_cpu or self.tf32):
            yield SLOW_FLOAT32
        if self.negative_exposure:
            yield self.negative_exposure
        if self.checked_against == SHARDS:
            yield (
                "The whole model does not fit on one rank, so it was built in shards and not "
                "compared with one process. Instead, every gathered weight was compared with its "
                "shards, and every reduced gradient with the mean of the ranks' own."
            )

    @property
    def negative_exposure(self) -> str | None:
        if self.exposed_s is None or self.exposed_s >= 0:
            return None
        return (
            "A negative exposed time means no measurable cost. It is the difference of two noisy "
            "step times, and the step with communication off computes on stand-in values."
        )

    def row_notes(self) -> Iterator[str]:
        yield from super().row_notes()
        if self.compile_s is not None:
            yield f"compiling took {format_seconds(self.compile_s)}, outside the timing"

    def footnotes(self) -> Iterator[str]:
        if self.checked_against == ONE_PROCESS:
            yield "The first step's loss and gradients were compared with one process's."
        if self.case.is_compiled and self.peak_memory_bytes is not None:
            yield "Peak memory is that of an eager step; a compiled one usually needs less."
        if self.peak_memory_bytes is not None:
            yield (
                "peak memory = the live tensors of a step; sent = bytes per rank with a "
                "bandwidth-optimal algorithm. Each is the maximum over the ranks."
            )

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        verdicts = []
        for rows in sweeps:
            case, verdict = rows[0].case.sweep_key(), cls.verdict(rows)
            labels = f" ({joined(*case.labels.values())})" if case.labels else ""
            verdicts.append(
                Verdict(f"On the {case.link_name}{labels}, {verdict.sentence}", verdict.code)
            )
        return verdicts

    @classmethod
    def verdict(cls, rows: Sequence[Self]) -> Verdict:
        """The rest of a sentence that begins with the link and the settings, and any more."""
        row = typical_row(rows)
        assert row.choice
        ranking = ranking_sentences(row.choice, cls.name_of)
        is_implied = row.case.is_baseline or not (ranking or row.case.chunking != "none")
        where = "" if is_implied else f"with {cls.name_of(row.case)}, "
        return Verdict(" ".join([f"{where}{row.exposure('the step')}.", *ranking]))

    @classmethod
    def name_of(cls, case: Case) -> str:
        """In a sentence."""
        return case.variant_name

    @property
    def traits(self) -> dict[str, str | None]:
        return super().traits | {"shape": self.case.batch_name(), "dtype": self.case.dtype_name()}

    @property
    def global_batch_name(self) -> str:
        return f"global batch {self.global_batch}" + (
            f" x {self.case.seq} tokens" if self.case.seq else ""
        )
