"""The table of a run of `pairs`: a row for each pair."""

from __future__ import annotations

import statistics

from commbench.benchmarks.pairs.analysis import Pair, PairSet, pair_sets, shares_cores
from commbench.benchmarks.pairs.spec import RANKS
from commbench.core.results import Run
from commbench.core.text import counted, printable, wrapped
from commbench.core.units import format_bytes, format_seconds, significant
from commbench.render.columns import ABSENT, time_interval

MAX_LISTED = 28


def pair_lines(run: Run) -> list[str]:
    return [line for one in (pair_sets([run]) if run.has_pairs else ()) for line in _set_lines(one)]


def _set_lines(found: PairSet) -> list[str]:
    first, pairs = found.first, list(found.pairs)
    link = f"emulated {first.link}" if first.emulated else "native"
    title = f"pairs of {first.between} on the {link} link, both sending at once"
    if latency := pairs[0].latency:
        title += f"; latency at {format_bytes(latency.size_bytes)}"
    if sizes := dict.fromkeys(format_bytes(row.size_bytes) for row in pairs[0].largest):
        title += f"; bandwidth each way at {', '.join(sizes)}"
    if len(pairs) > MAX_LISTED:
        title += f". The slowest {MAX_LISTED} of {len(pairs)}; --format csv has all"
        pairs = sorted(pairs, key=lambda pair: pair.busbw_gb_s or 0)[:MAX_LISTED]
    expected = ["expected"] * (first.expect_bit_s is not None)
    rows = [["pair", "latency", "GB/s", "95% CI", *expected, ""]]
    rows += [_cells(pair, pair in found.shortfalls) for pair in pairs]
    width = max(len(row[0]) for row in rows)
    lines = [
        f"{name:<{width}}{''.join(cell.rjust(12) for cell in figures)}  {remark}".rstrip()
        for name, *figures, remark in rows
    ]
    return ["", *wrapped(title, indent="  "), *lines, "", *wrapped(_conclusion(found))]


def _cells(pair: Pair, is_slow: bool) -> list[str]:
    ends = [str(end.rank) if end.rank is not None else end.host for end in pair.ends]
    name = " - ".join(ends)
    if pair.rows[0].between == RANKS and len(pair.run.hosts) > 1:
        name += f" ({', '.join(pair.hosts)})"
    latency, rate, largest = pair.latency_s, pair.busbw_gb_s, pair.largest
    cells = [
        printable(name),
        format_seconds(latency) if latency else ABSENT,
        significant(rate) if rate else ABSENT,
        time_interval(largest[-1]) if largest else ABSENT,
    ]
    if expect_bit_s := pair.rows[0].expect_bit_s:
        cells.append(f"{8e9 * rate / expect_bit_s:.1%}" if rate else ABSENT)
    troubles = dict.fromkeys(row.status for row in pair.rows if row.status != "ok")
    return [*cells, " ".join([*troubles, *["slow"] * is_slow]).replace("wrong", "WRONG")]


def _conclusion(found: PairSet) -> str:
    reasons = dict.fromkeys(row.reason for one in found.pairs for row in one.rows if row.reason)
    sentences = [f"{reason.rstrip('.')}." for reason in list(reasons)[:3]]
    if rates := [rate for pair in found.pairs if (rate := pair.busbw_gb_s)]:
        sentences.append(f"The median pair reaches {significant(statistics.median(rates))} GB/s.")
    if slow := len(found.shortfalls):
        sentences.append(f"Slow: {counted(slow, 'pair')}; commbench diagnose says more.")
    if len(found.pairs) > 1 and any(map(shares_cores, found.pairs)):
        sentences.append("Ranks that share cores are not held against each other.")
    return " ".join(sentences)
