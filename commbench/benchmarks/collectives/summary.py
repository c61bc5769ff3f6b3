"""A collective's bandwidths, tables and conclusions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from commbench.analysis.choice import Choice, median_s
from commbench.analysis.summary import Columns, Summary
from commbench.analysis.verdict import Verdict, versus_baseline
from commbench.benchmarks.collectives.case import RING, CollectiveCase
from commbench.core.metric import Metric, Shown
from commbench.core.table import Column
from commbench.core.text import few, rank_list, wrapped
from commbench.core.units import NATIVE, format_bytes, format_seconds, significant


def _bandwidth(value: float) -> str:
    return significant(value) if value >= 0.001 else f"{value:.1e}"


class CollectiveSummary(Summary):
    case: CollectiveCase
    baseline_name = "the whole message"
    quiet_traits = ("algo",)

    @Metric("chunks", 7, timed=False)
    def chunks(self) -> int | None:
        size_bytes = self.case.size_bytes
        return math.ceil(size_bytes / self.case.nominal_chunk_bytes) if size_bytes else None

    @Metric("algbw GB/s", show=_bandwidth, shown=Shown.MARKDOWN)
    def algbw_gb_s(self) -> float | None:
        # With compute in the time, size over time would not be a bandwidth.
        return None if self.case.compute else self.case.size_bytes / self.time.value / 1e9 or None

    @Metric("busbw GB/s", show=_bandwidth, shown=Shown.REPORT)
    def busbw_gb_s(self) -> float | None:
        if not self.algbw_gb_s or self.world_size == 1:
            return None
        return float(self.algbw_gb_s * self.case.bus_factor(self.world_size))

    @property
    def message(self) -> tuple[int, float] | None:
        return (self.size_bytes, self.comm_s or self.time_s) if self.size_bytes else None

    @cached_property
    def _has_several_algos(self) -> bool:
        algos = {one.case.settings["algo"] for one in self.run.results}
        return not self.run.is_imported and len(algos) > 1

    def naming_columns(self, width: int = 9) -> Columns:
        """To fit 80 characters, the group and the algorithm replace the link."""
        first, chunk = super().naming_columns()
        wanted = {"group_index": self.case.groups, "algo": self._has_several_algos}
        if keys := list(filter(wanted.get, wanted)):

            def cell(row: Summary) -> str:
                return row.marked(" ".join(str(getattr(row, key)) for key in keys))

            first = Column(" ".join(keys).replace("_index", ""), first.width, cell, left=True)
        if self.case.compute:
            return first, chunk
        size: Column[Summary] = Column("size", 9, lambda row: row.size_bytes, format_bytes)
        return (first, size, chunk) if self.case.size_bytes else (first,)

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        time = cls.time_s, cls.time_interval
        expected = [cls.expect_share] if self.expect_bit_s else []
        if self.case.compute:
            overlap = cls.exposed_s, cls.marked_overlap, cls.overlap_interval
            parts = cls.chunks, cls.compute_s, cls.comm_s
            return (*time, *overlap, cls.samples, cls.ranking), (*parts, *expected)
        if not self.case.size_bytes:
            return [(*time, cls.samples)]
        rates = (cls.busbw_gb_s, *expected) if expected else (cls.algbw_gb_s, cls.busbw_gb_s)
        return [(*time, *rates, cls.samples, cls.ranking)]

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
        lines = wrapped(title, indent="  ")
        for index, ranks in enumerate(self.run.groups_of(case) if case.groups else ()):
            if case.group_index in (None, index):
                hosts = few(self.run.ranks[rank].host for rank in ranks)
                lines += wrapped(f"  Group {index}: {rank_list(ranks)} on {hosts}", indent="    ")
        return lines

    def footnotes(self) -> Iterator[str]:
        # An operation count asks for no particular time, so any speed is fine.
        if self.case.compute and self.compute_s > 2 * self.case.work_s(self.comm_s, flop_s=1.0):
            yield "Some compute took far longer than --compute: it includes writing the chunks."
        if self.expect_share is not None and self.case.groups:
            yield "Groups run at once, so those that cross the same link share its rate."

    @classmethod
    def verdicts(cls, choices: Sequence[Choice]) -> list[Verdict]:
        """For each link and setting, on the largest message of a sweep."""
        bests: dict[Any, Choice] = {choice.best.case.sweep_key(): choice for choice in choices}
        chunking, algos = {}, {}
        for case, choice in bests.items():
            best = choice.best
            where = f"For {format_bytes(case.size_bytes)} on the {case.link_name}"
            where += f" in {case.groups_name}" if case.groups else ""
            if len(choice.candidates) > 1:
                pick = f"a chunk size of {best.case.variant}"
                how = " with the ring algorithm" if case.algo == RING else ""
                finding = versus_baseline(choice, cls.baseline_name, pick)
                chunking[case.unsized()] = f"{where}{how}, {finding}."
            if case.algo == RING and (native := bests.get(replace(case, algo=NATIVE))):
                speedup = median_s(native.best) / median_s(best)
                ring, own = (
                    f"{format_seconds(median_s(one))} ({one.case.variant})"
                    for one in (best, native.best)
                )
                algos[case.unsized()] = (
                    f"{where}, the ring is {speedup:.2f} times as fast as the library's own "
                    f"algorithm: {ring} vs. {own}."
                )
        return list(map(Verdict, (*chunking.values(), *algos.values())))

    @property
    def traits(self) -> dict[str, str | None]:
        return super().traits | {"algo": self.case.labels.get("algo", "library's algorithm")}


SUMMARY = CollectiveSummary
