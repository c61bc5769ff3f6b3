"""Judges a run's bus bandwidth by a rate that the user gave, or by a published figure."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.grouping import group_by
from commbench.core.platforms import Platform, platforms
from commbench.core.results import Run
from commbench.core.units import MIB
from commbench.diagnosis.pairs import SLOW_SHARE, pairs_of
from commbench.diagnosis.scatter import Tolerance
from commbench.diagnosis.two_hosts import (
    ASK_FOR_RING,
    caveat,
    expected_busbw_gb_s,
    least_share,
    may_be_inflated,
)
from commbench.text.numbers import format_bytes, significant

# Smaller messages do not reach a link's rate.
LEAST_JUDGED_BYTES = 16 * MIB
# Healthy machines come this close to a figure that a vendor has measured.
MEASURED_SHARE = 0.9
# Other collectives spread a rank's data over all network cards of its host.
_PER_CARD = ("alltoall", "sendrecv")
# Above this, the expected rate is probably that of one card. A tree all-reduce can exceed a host's.
ONE_CARD_SHARE = 2.0


@dataclass(frozen=True)
class Judgment:
    run: Run
    text: str
    outcome: Literal["met", "below", "unknown"]
    # False for the figure of a platform that the run only resembles.
    is_asked: bool = True

    @property
    def is_fault(self) -> bool:
        return self.is_asked and self.outcome == "below"


def judgments(run: Run, tolerance: Tolerance) -> Iterator[Judgment]:
    for result in (one for one in run.results if one.facts.failed_average_gb_s is not None):
        text = (
            f"{result.case.benchmark} in {run.name} averages "
            f"{significant(result.facts.failed_average_gb_s or 0)} GB/s, which the log marks as "
            "FAILED: it is below the NCCL_TESTS_MIN_BW that the test was given."
        )
        yield Judgment(run, text, "below")
    if run.expect_platform in platforms():
        platform = platforms()[str(run.expect_platform)]
        other_test = f"{platform.figure}, but {run.name} is a different test."
        yield _by_platform(run, platform, is_asked=True) or Judgment(run, other_test, "unknown")
    elif run.expect_bit_s:
        is_pair = pairs_of(run) and all(
            expected_busbw_gb_s(row, 1) for row in largest_rows(run).values()
        )
        yield from () if is_pair else _by_rate(run, run.expect_bit_s / 8e9, tolerance)
    else:
        alike = (one for one in platforms().values() if _is_like(run, one))
        yield from filter(None, (_by_platform(run, one, is_asked=False) for one in alike))


def largest_rows(run: Run) -> dict[str, CollectiveSummary]:
    """For each collective, the fastest row of its largest size."""
    rows = (row for row in rows_of_kind(run, CollectiveSummary) if row.busbw_gb_s)
    whole_job = (row for row in rows if not (row.case.group_size or row.emulated or row.host_bound))
    return {
        name: max(own, key=lambda row: (row.case.size_bytes, row.busbw_gb_s))
        for name, own in group_by(whole_job, lambda row: row.case.collective.name).items()
    }


def reached(row: CollectiveSummary) -> str:
    return (
        f"{row.case.benchmark} of {format_bytes(row.case.size_bytes)} in {row.run.name} "
        f"reaches {significant(row.busbw_gb_s)} GB/s"
    )


def _by_rate(run: Run, expected_gb_s: float, tolerance: Tolerance) -> Iterator[Judgment]:
    for row in (
        one for one in largest_rows(run).values() if one.case.size_bytes >= LEAST_JUDGED_BYTES
    ):
        share = row.busbw_gb_s / expected_gb_s
        text = f"{reached(row)}: {share:.0%} of the {significant(expected_gb_s)} GB/s expected."
        if may_be_inflated(row):
            text += f" {caveat(row, expected_gb_s)} {ASK_FOR_RING}"
        has_many_cards = 1 < len(run.hosts) < run.world.world_size and not run.world.on_cpu
        if has_many_cards and row.case.collective.name in _PER_CARD:
            reason = "Each of its ranks uses one network card, so a host's rate does not apply."
            yield Judgment(run, f"{reached(row)}. {reason}", "unknown")
        elif share * row.time_s / (row.time_lo_s or row.time_s) < least_share(
            row, tolerance.slow_share
        ):
            yield Judgment(run, text, "below")
        elif has_many_cards and share > ONE_CARD_SHARE:
            yield Judgment(
                run, f"{text} Give --expect the sum of a host's network cards.", "unknown"
            )
        else:
            yield Judgment(run, text, "met")


def _is_like(run: Run, platform: Platform) -> bool:
    has_layout = platform.has_layout(len(run.hosts), run.world.world_size)
    return has_layout and re.search(platform.gpu, run.ranks[0].device_model) is not None


def _by_platform(run: Run, platform: Platform, is_asked: bool) -> Judgment | None:
    row = largest_rows(run).get(platform.collective)
    if row is None or not platform.has_layout(len(run.hosts), run.world.world_size):
        return None
    share = row.busbw_gb_s / platform.busbw_gb_s
    text = f"{reached(row)}. That is {share:.0%} of a published figure: {platform.figure}."
    is_met = share >= (1 if platform.is_threshold else MEASURED_SHARE)
    # Bandwidth still rises a little at these sizes, so a smaller message must fall far short.
    size_share = row.case.size_bytes / platform.size_bytes
    is_short = not is_met and (size_share > 0.49 or (size_share > 0.06 and share < SLOW_SHARE))
    if not (is_met or is_short):
        text += f" Measure up to {format_bytes(platform.size_bytes)} to judge by it."
    return Judgment(run, text, "met" if is_met else "below" if is_short else "unknown", is_asked)
