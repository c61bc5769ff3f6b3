"""The table of a `pairs` run, with a row for each pair, and its conclusion."""

import statistics

from commbench.benchmarks.pairs.spec import RANKS
from commbench.core.errors import LARGE_LOST, NO_CONNECTION
from commbench.core.results import Run
from commbench.diagnosis.pairs import Pair, PairSet, is_pairs_run, pair_sets, shares_cores
from commbench.render.benchmark_row import BenchmarkRow
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_bytes, format_seconds, significant
from commbench.text.table import Column, table_lines
from commbench.text.wording import capitalized, counted, printable, wrapped

MAX_LISTED = 28
_CAUSES = {NO_CONNECTION: "no TCP connection", LARGE_LOST: "large packets lost"}


def pair_lines(run: Run) -> list[str]:
    sets = pair_sets([run]) if is_pairs_run(run) else []
    return [line for found in sets for line in _set_lines(found)]


def pair_verdicts(run: Run) -> list[Verdict]:
    sets = pair_sets([run]) if is_pairs_run(run) else []
    return list(map(Verdict, filter(None, map(_conclusion, sets))))


def _set_lines(found: PairSet) -> list[str]:
    first, pairs = found.first, list(found.pairs)
    title = f"pairs of {pairs[0].between} on the {first.case.link_name}, both sending at once"
    timed = next((pair for pair in pairs if not pair.broken), pairs[0])
    if latency := timed.latency:
        title += f"; latency at {format_bytes(latency.case.size_bytes)}"
    if sizes := dict.fromkeys(format_bytes(row.case.size_bytes) for row in timed.largest):
        title += f"; bandwidth per direction at {', '.join(sizes)}"
    if len(pairs) > MAX_LISTED:
        title += f". The slowest {MAX_LISTED} of {len(pairs)}; --format csv has all"
        pairs = sorted(pairs, key=lambda pair: pair.busbw_gb_s or 0)[:MAX_LISTED]

    def remark(pair: Pair) -> str:
        if (broken := pair.broken) and broken.failure:
            return f" {_CAUSES[broken.failure.kind]}"
        statuses = dict.fromkeys(row.status_name for row in pair.rows if row.status != "ok")
        return " ".join(["", *statuses, "slow" if pair in found.shortfalls else ""])

    interval = BenchmarkRow.time_interval.cell
    columns: list[Column[Pair]] = [
        Column("pair", max(len(_name(pair)) for pair in pairs), _name, left=True),
        Column("latency", 11, lambda pair: pair.latency_s, format_seconds),
        Column("GB/s", 11, lambda pair: pair.busbw_gb_s, significant),
        Column("95% CI", 11, lambda pair: next(reversed(pair.largest), None), interval),
    ]
    if rate := first.expect_bit_s:
        columns.append(
            Column("expected", 11, columns[2].value, lambda gb_s: f"{8e9 * gb_s / rate:.1%}")
        )
    lines = table_lines([*columns, Column("", 0, remark, left=True)], pairs)
    reasons = dict.fromkeys(row.reason for one in found.pairs for row in one.rows if row.reason)
    lines += [line for reason in list(reasons)[:3] for line in wrapped(f"{reason.rstrip('.')}.")]
    return ["", *wrapped(title, indent="  "), *lines]


def _name(pair: Pair) -> str:
    name = " - ".join(end.host if end.rank is None else str(end.rank) for end in pair.ends)
    if pair.between == RANKS and len(pair.run.hosts) > 1:
        name += f" ({', '.join(pair.hosts)})"
    return printable(name)


def _conclusion(found: PairSet) -> str:
    sentences = []
    if rates := [rate for pair in found.pairs if (rate := pair.busbw_gb_s)]:
        median = significant(statistics.median(rates))
        sentences.append(
            f"On the {found.first.case.link_name}, the median pair reaches {median} GB/s."
        )
    counts = {
        "not measured": sum(bool(p.broken) for p in found.pairs),
        "slow": len(found.shortfalls),
    }
    if bad := [f"{name}: {counted(count, 'pair')}" for name, count in counts.items() if count]:
        sentences.append(f"{capitalized('; '.join(bad))}; commbench diagnose says more.")
    if len(found.pairs) > 1 and any(map(shares_cores, found.pairs)):
        sentences.append("Ranks that share cores are not compared with each other.")
    return " ".join(sentences)
