"""Formats predictions as text. Each heading says that it is a prediction."""

from collections.abc import Sequence
from operator import itemgetter

from commbench.core.table import ABSENT, Column, row_lines, table_lines
from commbench.core.text import counted, few, joined, note_lines, wrapped
from commbench.core.units import GIB, format_rate, format_seconds, significant
from commbench.prediction.forecast import Forecast, Prediction
from commbench.prediction.iteration import Iteration
from commbench.prediction.layouts import Training
from commbench.prediction.memory import USABLE_SHARE

MAX_LISTED = 12
PARTS = {
    "compute_s": "compute",
    "tensor_s": "tensor-parallel communication",
    "pipeline_s": "pipeline communication",
    "data_s": "data-parallel communication",
    "bubble_s": "pipeline bubble",
}


def subject(made: Forecast) -> str:
    training, cluster = made.training, made.cluster
    network = "measured network"
    if not any(one.curves for one in made.shown()):
        network = f"{format_rate(round(8 * cluster.inter_node))} per node"
    return joined(
        f"{_params(training)} parameters ({training.layers} layers, hidden {training.hidden})",
        f"global batch {training.global_batch} x {training.seq} tokens",
        f"{'no' if training.recompute == 'none' else training.recompute} recomputation",
        training.sequence_parallel and "sequence parallel",
        training.zero and f"ZeRO-{training.zero}",
        f"cluster {cluster.name} ({network})",
    )


def _params(training: Training) -> str:
    scale, word = (1e9, "billion") if training.params >= 1e9 else (1e6, "million")
    return f"{training.params / scale:,.1f} {word}"


def forecast_lines(made: Forecast) -> list[str]:
    shown = made.shown()
    is_range = len(made.predictions) + len(made.obstacles) > 1
    lines = [*wrapped(f"Prediction, not a measurement: {subject(made)}", indent="  "), ""]
    if is_range or len(shown) > 1:
        listed = shown if is_range else shown[:MAX_LISTED]
        lines += _table_lines(listed)
        if len(listed) < len(shown):
            lines.append(f"The fastest {len(listed)} of {len(shown)} layouts that fit.")
        shown, lines = listed, [*lines, ""]
    if not is_range:
        is_best = made.is_search and shown[0].iteration.fits
        opening = "The best layout" if is_best else "Layout"
        if made.is_search and not is_best:
            opening = "No layout fits in memory. The smallest"
        lines += [*_detail_lines(opening, shown[0].iteration, made), ""]
    for gpus, why in made.obstacles.items():
        lines += note_lines(f"{counted(gpus, 'GPU')} left out: {why}")
    caveats = dict.fromkeys(text for one in shown for text in one.caveats)
    if caveats:
        lines.append("This prediction goes beyond what was validated or measured:")
    for text in caveats:
        # A caveat that applies only to some rows names them.
        rows = [_short_name(one.iteration, is_range) for one in shown if text in one.caveats]
        which = f"For {few(rows, 4)}: " if len(rows) < len(shown) else ""
        lines += wrapped(f"  - {which}{text}", indent="    ")
    lines = lines if lines[-1] else lines[:-1]
    if curves := list(dict.fromkeys(fit for one in made.shown() for fit in one.curves)):
        from commbench.prediction.fit_table import fit_lines

        lines += ["", "The measured curves that were used:", *fit_lines(curves)]
    return lines


def _short_name(one: Iteration, is_range: bool) -> str:
    return counted(one.layout.gpus, "GPU") if is_range else f"TP={one.layout.tp} PP={one.layout.pp}"


def _table_lines(predictions: Sequence[Prediction]) -> list[str]:
    def share(title: str, width: int, *keys: str) -> Column[Iteration]:
        def value(one: Iteration) -> float:
            return float(sum(getattr(one, key) for key in keys) / one.predicted_s)

        return Column(title, width, value, "{:z.0%}".format)

    columns: list[Column[Iteration]] = [
        Column("GPUs", 6, lambda one: one.layout.gpus),
        Column("TP", 3, lambda one: one.layout.tp),
        Column("PP", 3, lambda one: one.layout.pp),
        Column("DP", 5, lambda one: one.layout.dp),
        Column("micro", 5, lambda one: one.layout.microbatch_size),
        Column("v", 3, lambda one: one.layout.interleave),
        Column("predicted", 9, lambda one: one.predicted_s, format_seconds),
        Column("TFLOP/s", 7, Iteration.tflop_s, significant),
        share("compute", 7, "compute_s"),
        share("comm", 5, "tensor_s", "pipeline_s", "data_s"),
        share("bubble", 6, "bubble_s"),
        Column("memory", 10, lambda one: _gibibytes(one.memory_bytes) + (" " if one.fits else "!")),
    ]
    rows = [prediction.iteration for prediction in predictions]
    lines = table_lines(columns, rows)
    lines.append("micro = microbatch size, v = interleave; TFLOP/s and memory are per GPU.")
    return lines if all(one.fits for one in rows) else [*lines, "! does not fit."]


def _gibibytes(size_bytes: float) -> str:
    return f"{significant(size_bytes / GIB)} GiB"


def _detail_lines(opening: str, one: Iteration, made: Forecast) -> list[str]:
    layout, cluster = one.layout, made.cluster
    count = layout.microbatches(one.training)
    text = joined(
        f"{opening}: {counted(layout.gpus, 'GPU')} as TP={layout.tp}, PP={layout.pp}",
        f"DP={layout.dp}",
        f"{count} {'microbatch' if count == 1 else 'microbatches'} of {layout.microbatch_size}",
        layout.interleave > 1 and f"interleave {layout.interleave}",
    )
    rows = [("predicted iteration", format_seconds(one.predicted_s), "")]
    for key, name in PARTS.items():
        part_s = getattr(one, key)
        time = format_seconds(part_s) if part_s else ABSENT
        rows.append((f"  {name}", time, f"{part_s / one.predicted_s:z5.0%}"))
        if key == "data_s" and one.straggler_s:
            rows.append(("    of which straggler wait", format_seconds(one.straggler_s), ""))
    mfu = one.tflop_s(recomputed=False) / cluster.peak_tflops
    room = f"{USABLE_SHARE:.0%} of {cluster.memory_gib:g} GiB"
    rows += [
        ("hardware TFLOP/s per GPU", significant(one.tflop_s()), f" (MFU {mfu:.1%})"),
        (
            "memory per GPU",
            _gibibytes(one.memory_bytes),
            f" {'fits' if one.fits else 'DOES NOT FIT'} in {room}",
        ),
    ]
    columns: list[Column[tuple[str, str, str]]] = [
        Column("", width, itemgetter(index), left=index != 1)
        for index, width in enumerate((32, 9, 0))
    ]
    return [*wrapped(text), *(line for row in rows for line in row_lines(columns, row))]
