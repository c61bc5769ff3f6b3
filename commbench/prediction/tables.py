"""Predictions for people. Each heading says that it is one."""

from __future__ import annotations

from collections.abc import Sequence

from commbench.core.text import counted, few, note_lines, wrapped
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
_ROW = "{:>6} {:>3} {:>3} {:>5} {:>5} {:>3} {:>9} {:>7} {:>7} {:>5} {:>6} {:>10}"


def subject(made: Forecast) -> str:
    training, cluster = made.training, made.cluster
    network = "measured network"
    if not any(one.curves for one in made.shown()):
        network = f"{format_rate(round(8 * cluster.inter_node))} a node"
    settings = [
        f"{_params(training)} parameters ({training.layers} layers, hidden {training.hidden})",
        f"global batch {training.global_batch} x {training.seq} tokens",
        f"{training.recompute} recomputation".replace("none", "no"),
        "sequence parallel" * training.sequence_parallel,
        f"ZeRO-{training.zero}" * bool(training.zero),
        f"cluster {cluster.name} ({network})",
    ]
    return ", ".join(filter(None, settings))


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
            lines.append(f"The quickest {len(listed)} of {len(shown)} layouts that fit.")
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
    lines += ["This prediction goes beyond what was validated or measured:"] * bool(caveats)
    for text in caveats:
        # A doubt about some rows says which.
        rows = [_short_name(one.iteration, is_range) for one in shown if text in one.caveats]
        which = f"For {few(rows, 4)}: " * (len(rows) < len(shown))
        lines += wrapped(f"  - {which}{text}", indent="    ")
    return lines if lines[-1] else lines[:-1]


def _short_name(one: Iteration, is_range: bool) -> str:
    return counted(one.layout.gpus, "GPU") if is_range else f"tp {one.layout.tp} pp {one.layout.pp}"


def _table_lines(predictions: Sequence[Prediction]) -> list[str]:
    titles = "GPUs tp pp dp micro v predicted TFLOP/s compute comm bubble memory"
    lines = [_ROW.format(*titles.split())]
    for one in (prediction.iteration for prediction in predictions):
        layout, parts_s = one.layout, (one.tensor_s, one.pipeline_s, one.data_s)
        shares = (
            part_s / one.predicted_s for part_s in (one.compute_s, sum(parts_s), one.bubble_s)
        )
        lines.append(
            _ROW.format(
                *(layout.gpus, layout.tp, layout.pp, layout.dp),
                *(layout.microbatch_size, layout.interleave),
                *(format_seconds(one.predicted_s), significant(one.tflop_s())),
                *(f"{share:z.0%}" for share in shares),
                _gibibytes(one.memory_bytes) + (" " if one.fits else "!"),
            ).rstrip()
        )
    lines.append("micro is the microbatch size, v the interleave; TFLOP/s and memory are a GPU's.")
    return lines + ["! does not fit."] * any(not one.iteration.fits for one in predictions)


def _gibibytes(size_bytes: float) -> str:
    return f"{significant(size_bytes / GIB)} GiB"


def _detail_lines(opening: str, one: Iteration, made: Forecast) -> list[str]:
    layout, cluster = one.layout, made.cluster
    count = layout.microbatches(one.training)
    text = (
        f"{opening}: {counted(layout.gpus, 'GPU')} as tp {layout.tp} x pp {layout.pp} x dp "
        f"{layout.dp}, {count} microbatch{'es' * (count != 1)} of {layout.microbatch_size}"
        + f", interleave {layout.interleave}"
        * (layout.interleave > 1)
    )
    lines = [*wrapped(text), f"{'predicted iteration':<33}{format_seconds(one.predicted_s):>9}"]
    for key, name in PARTS.items():
        part_s = getattr(one, key)
        time = format_seconds(part_s) if part_s else "-"
        lines.append(f"  {name:<31}{time:>9}{part_s / one.predicted_s:z6.0%}")
        if key == "data_s" and one.straggler_s:
            lines.append(
                f"{'    of which, the slowest replica':<33}{format_seconds(one.straggler_s):>9}"
            )
    mfu = one.tflop_s(recomputed=False) / cluster.peak_tflops
    room = f"{USABLE_SHARE:.0%} of {cluster.memory_gib:g} GiB"
    return [
        *lines,
        f"{'TFLOP/s a GPU, as computed':<33}{significant(one.tflop_s()):>9}  (MFU {mfu:.1%})",
        f"{'memory a GPU':<33}{_gibibytes(one.memory_bytes):>9}  "
        + (f"fits in {room}" if one.fits else f"DOES NOT FIT in {room}"),
    ]
