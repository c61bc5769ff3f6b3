"""A collective's bandwidths, tables and conclusions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from commbench.analysis.choice import Choice, median_s
from commbench.analysis.summary import typical_row
from commbench.benchmarks.collectives.case import RING, CollectiveCase
from commbench.core.case import Case
from commbench.core.grouping import group_by
from commbench.core.metric import Metric
from commbench.core.units import NATIVE
from commbench.render.benchmark_row import BenchmarkRow
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict, ranking_sentences
from commbench.text.numbers import bandwidth, format_bytes, format_seconds, significant
from commbench.text.table import Column
from commbench.text.wording import capitalized, few, rank_list

# The host's share of a time from which it counts as the host's. A single call's kernel starts only
# after the host is done, while in a queue of calls the two work in parallel.
HOST_BOUND_SINGLE, HOST_BOUND_QUEUE = 0.5, 0.8


class CollectiveSummary(BenchmarkRow):
    case: CollectiveCase
    baseline_name = "the whole message"
    quiet_traits = ("algo",)
    host_bound_warning = (
        "^ marks a time that mostly measures the host, which takes that long to enqueue the calls "
        "from Python (enqueue_s in JSON). NCCL and the network are faster."
    )

    #: The number of chunks.
    @Metric("chunks", 7, timed=False)
    def chunks(self) -> int | None:
        size_bytes = self.case.size_bytes
        return math.ceil(size_bytes / self.case.nominal_chunk_bytes) if size_bytes else None

    #: Algorithm bandwidth, if timed without compute.
    @Metric("algbw", 7, bandwidth)
    def algbw_gb_s(self) -> float | None:
        # With compute in the time, size over time would not be a bandwidth.
        return None if self.case.compute else self.case.size_bytes / self.time.value / 1e9 or None

    #: Bus bandwidth, likewise.
    @Metric("busbw GB/s", show=bandwidth)
    def busbw_gb_s(self) -> float | None:
        if not self.algbw_gb_s or self.world.world_size == 1:
            return None
        return float(self.algbw_gb_s * self.case.bus_factor(self.world.world_size))

    #: Whether `enqueue_s` determines the time.
    @Metric()
    def host_bound(self) -> bool | None:
        if self.enqueue_s is None:
            return None
        is_single = self.case.ops_per_sample * (self.chunks or 1) == 1 and self.case.algo != RING
        share = HOST_BOUND_SINGLE if is_single and not self.case.compute else HOST_BOUND_QUEUE
        # A barrier blocks the host until it is over.
        return bool(self.case.size_bytes and self.enqueue_s >= share * self.time_s)

    def marked(self, text: str) -> str:
        return f"{text}^" if self.host_bound else super().marked(text)

    @property
    def message(self) -> tuple[int, float] | None:
        return (self.case.size_bytes, self.comm_s or self.time_s) if self.case.size_bytes else None

    @cached_property
    def _has_several_algos(self) -> bool:
        algos = {one.case.settings["algo"] for one in self.run.results}
        return not self.run.is_imported and len(algos) > 1

    def naming_columns(self, width: int = 9) -> Columns:
        """To fit 80 characters, the group and the algorithm replace the link."""
        first, chunk = super().naming_columns()
        wanted = {"group_index": self.case.groups, "algo": self._has_several_algos}
        if keys := list(filter(wanted.get, wanted)):

            def cell(row: BenchmarkRow) -> str:
                return row.marked(" ".join(str(row.value(key)) for key in keys))

            first = Column(" ".join(keys).replace("_index", ""), first.width, cell, left=True)
        if self.case.compute:
            return first, chunk
        size: Column[BenchmarkRow] = Column(
            "size", 9, lambda row: row.case.size_bytes, format_bytes
        )
        return (first, size, chunk) if self.case.size_bytes else (first,)

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        time = cls.time_s, cls.time_interval
        expected = [cls.expect_share] if self.expect_bit_s else []
        if self.case.compute:
            overlap = cls.exposed_s, cls.marked_overlap, cls.overlap_interval
            mixed = cls.time_s, *(expected or [cls.time_interval]), *overlap, cls.ranking_column
            return mixed, (cls.chunks, cls.compute_s, cls.comm_s, cls.samples)
        if not self.case.size_bytes:
            return [(*time, cls.samples)]
        usual = cls.algbw_gb_s, cls.busbw_gb_s, cls.samples
        main = *time, *((cls.busbw_gb_s, *expected) if expected else usual), cls.ranking_column
        return [main]

    @property
    def section(self) -> CollectiveCase:
        case = self.case.sweep_key()
        case = replace(case, algo=NATIVE) if self._has_several_algos else case
        return case if case.compute else case.unsized().of_all_groups()

    def heading(self) -> list[str]:
        case, title = self.section, self.section.title
        if case.compute:
            flop = self.compute_flop
            title = (
                f"{case.benchmark} of {format_bytes(case.size_bytes)} on the {case.link_name}: "
                f"{replace(case, compute=None).description}, alongside "
                f"{f'{significant(flop / 1e9)} GFLOP' if flop else case.compute} of compute"
            )
        lines = [title]
        for index, ranks in enumerate(self.run.groups_of(case) if case.groups else ()):
            if case.group_index in (None, index):
                hosts = few(self.run.ranks[rank].host for rank in ranks)
                lines.append(f"Group {index}: {rank_list(ranks)} on {hosts}")
        return lines

    def warnings(self) -> Iterator[str]:
        if self.host_bound:
            yield self.host_bound_warning
        # An operation count asks for no particular time, so any speed is fine.
        if self.case.compute and self.compute_s > 2 * self.case.work_s(self.comm_s, flop_s=1.0):
            yield "Some compute took far longer than --compute: it includes writing the chunks."
        if self.expect_share is not None and self.case.groups:
            yield "Groups run at once, so those that cross the same link share its rate."

    def _headline(self, where: str, smallest: Self) -> str:
        size = format_bytes(self.case.size_bytes) if self.case.size_bytes else None
        subject = " of ".join(filter(None, (self.case.benchmark, size)))
        if self.case.compute:
            return f"For {subject} {where}, {self.exposure('an iteration')}."
        text = f"{capitalized(where)}, {subject} takes {format_seconds(self.time_s)}"
        if self.busbw_gb_s:
            text += f", a bus bandwidth of {bandwidth(self.busbw_gb_s)} GB/s"
        if self.host_bound:
            text += ", which mostly measures the host"
        if smallest.case.size_bytes < self.case.size_bytes and not smallest.host_bound:
            size = format_bytes(smallest.case.size_bytes)
            text += f". A message of {size} takes {format_seconds(smallest.time_s)}"
        return f"{text}."

    @classmethod
    def name_of(cls, case: Case) -> str:
        return cls.baseline_name if case.is_baseline else f"chunk size {case.variant}"

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        """For each link and setting, on the largest message of a sweep."""
        by_setting = group_by(map(typical_row, sweeps), lambda row: row.case.sweep_key().unsized())
        bests: dict[Any, Choice] = {
            rows[0].case.sweep_key(): rows[0].choice for rows in sweeps if rows[0].choice
        }
        sentences = []
        for rows in by_setting.values():
            smallest, *_ = rows = sorted(rows, key=lambda one: one.case.size_bytes)
            row, case = rows[-1], rows[-1].case.sweep_key()
            choice = bests[case]
            best = choice.best
            where = f"on the {case.link_name}" + (f" in {case.groups_name}" if case.groups else "")
            how = " with the ring algorithm" if case.algo == RING else ""
            if case.compute or not row.case.is_baseline:
                how += " in one piece" if row.case.is_baseline else f" in {row.case.variant_name}"
            headline = row._headline(where + how, smallest)
            ranking = " ".join(
                ranking_sentences(choice, cls.name_of, "chunking does not help here")
            )
            sentences.append(f"{headline} {ranking}".strip())
            if case.algo == RING and (native := bests.get(replace(case, algo=NATIVE))):
                speedup = median_s(native.best) / median_s(best)
                ring, own = (
                    f"{format_seconds(median_s(one))} ({one.case.variant})"
                    for one in (best, native.best)
                )
                sentences.append(
                    f"For {format_bytes(case.size_bytes)} {where}, the ring is {speedup:.2f} times "
                    f"as fast as the library's own algorithm: {ring} vs. {own}."
                )
        return list(map(Verdict, sentences))

    @property
    def traits(self) -> dict[str, str | None]:
        return super().traits | {"algo": self.case.labels.get("algo", "library's algorithm")}


SUMMARY = CollectiveSummary
