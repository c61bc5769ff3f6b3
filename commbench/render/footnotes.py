"""The footnotes below a table, which explain its columns and qualify its results."""

from collections.abc import Iterator

from commbench.analysis.overlap import WIDE_OVERLAP_INTERVAL
from commbench.analysis.summary import Summary
from commbench.core.plan import MIN_ROUNDS
from commbench.core.units import MIB, format_rate

# How far from an emulated rate a transfer may be before the table says so.
RATE_EXCESS, RATE_SHORTFALL = 1.05, 0.9
NOTABLE_STEAL = 0.03


def row_footnotes(row: Summary) -> Iterator[str]:
    if row.emulated:
        yield "* marks an emulated link: real TCP traffic, limited to that rate per connection."
    if row.time_s is None:
        return
    if (row.steal_share or 0) > NOTABLE_STEAL:
        yield (
            f"The host took over {NOTABLE_STEAL:.0%} of this virtual machine's CPU time during "
            "some cases (steal_share in JSON), which slows them. Rerun to confirm."
        )
    if row.launches > 1:
        yield "A time is the median of the launches' medians; its interval is from their spread."
    if row.run.is_imported:
        yield f"An imported time is the log's own ({row.statistic}), with no samples or interval."
        if not row.checked:
            yield "Some of these results were not checked by the tool that printed them."
    elif row.time_lo_s is None:
        yield f"An interval needs {MIN_ROUNDS} iterations or more; raise --iters."
    if row.overlap is not None:
        yield "exposed = time with communication - compute time; overlap = 1 - exposed / comm."
    yield from row.footnotes()
    if row.overlap_uncertain:
        yield (
            f"? marks an overlap too uncertain to rely on: its interval is missing, or wider than "
            f"{100 * WIDE_OVERLAP_INTERVAL:.0f} points. More --iters would narrow it."
        )
    if (row.overlap or 0) < 0:
        yield (
            "Overlap below zero means that overlapping was slower than running compute and "
            "communication in sequence, as when both need the same cores."
        )
    if (row.overlap or 0) > 1:
        yield "Overlap above 100% is noise: compute alone took longer than with communication."
    if row.ties_best and not row.case.picks_cases:
        yield "tie marks a case that these samples cannot tell apart from the best."
    if row.emulated and row.message:
        yield from _emulation_footnotes(row, *row.message)
    if row.expect_share is not None:
        what = "the bus bandwidth of comm" if row.comm_s else "busbw"
        yield f"expected is {what} as a percentage of {format_rate(row.expect_bit_s)}."
    if (row.expect_share or 0) > RATE_EXCESS:
        yield (
            "Bus bandwidth can exceed a link's rate if ranks share a host, if a host has several "
            "links, or if switches do the reduction."
        )


def _emulation_footnotes(row: Summary, sent_bytes: int, time_s: float) -> Iterator[str]:
    case = row.case
    ratio = case.wire_s(row.world_size) * sent_bytes / case.size_bytes / time_s
    is_one_message = case.nominal_chunk_bytes >= case.size_bytes
    if ratio > RATE_EXCESS:
        yield (
            f"Some transfers ran faster than {case.link}: the smallest messages are not limited, "
            "and each connection has its own limit."
        )
    elif ratio < RATE_SHORTFALL and is_one_message and sent_bytes >= MIB:
        yield (
            f"Some transfers stayed well under {case.link}: the cores or the library's "
            "algorithm limited their speed, not only the link."
        )
