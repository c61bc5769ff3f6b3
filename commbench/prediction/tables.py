"""Formats predictions as text. Each heading says that it is a prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

from commbench.core.grouping import group_by
from commbench.core.units import GIB, format_rate
from commbench.prediction.forecast import Forecast, Prediction, Question
from commbench.prediction.iteration import Iteration
from commbench.prediction.memory import FITS, TIGHT, TOO_LARGE, USABLE_SHARE
from commbench.prediction.options import BF16, FLASH
from commbench.prediction.ranges import variants
from commbench.text.numbers import format_seconds, significant
from commbench.text.table import ABSENT, Column, row_lines, table_lines
from commbench.text.wording import counted, few, joined, note_lines, printable, wrapped

MAX_LISTED = 8
PARTS = {
    "compute_s": "compute",
    "tensor_s": "tensor-parallel communication",
    "pipeline_s": "pipeline communication",
    "data_s": "data-parallel communication",
    "bubble_s": "pipeline bubble",
}


# What the user can do about the largest part besides compute.
_REMEDIES = {
    "tensor_s": "a smaller --tp or --cp reduces it, and --tp-overlap hides some of it",
    "pipeline_s": "a faster network or a smaller --interleave reduces it",
    "data_s": "a faster network or more tokens per GPU per step would reduce it",
    "bubble_s": "more microbatches or --interleave reduce it",
}
LIMITING_SHARE = 0.15
_MARKS = {FITS: " ", TIGHT: "?", TOO_LARGE: "!"}
# By the verdict and the best guess.
_TIGHT = {
    (FITS, True): "",
    (TIGHT, True): ", which is tight",
    (TIGHT, False): ", which is tight and more likely not to fit",
}


def subject(made: Forecast) -> str:
    question = made.question
    training, cluster, shape = question.trainings[0], question.cluster, question.trainings[0].shape
    network = "measured network"
    if not any(one.curves for one in made.shown()):
        network = f"{format_rate(round(8 * cluster.inter_node))} per node"
    scale, word = (1e9, "billion") if shape.params >= 1e9 else (1e6, "million")
    return joined(
        question.model and printable(question.model.name),
        f"{shape.params / scale:,.1f} {word} parameters ({shape.layers} layers, "
        f"hidden {shape.hidden})",
        f"global batch {training.global_batch} x {training.seq} tokens",
        "FlashAttention" if training.attention == FLASH else "no FlashAttention",
        training.precision != BF16 and training.precision,
        f"cluster {cluster.name} ({network})",
    )


def forecast_lines(made: Forecast) -> list[str]:
    shown = made.shown()
    told: Sequence[str] = ()
    is_range = len(made.predictions) + len(made.obstacles) > 1
    lines = [*wrapped(f"Prediction, not a measurement: {subject(made)}", indent="  "), ""]
    if not is_range:
        told = shown[0].caveats[:1]
        lines += [*wrapped(_answer(shown[0], made.question))]
        lines += [*(line for text in told for line in note_lines(text)), ""]
        lines += [*_detail_lines(shown[0].iteration, made.question), ""]
        lines += _suggestion_lines([one.iteration for one in shown if one.is_suggested])
    if is_range and made.question.anchor:
        lines += [*wrapped(_basis(shown[0], made.question)), ""]
    if is_range or len(shown) > 1:
        listed = shown if is_range else _best_interleaves(shown, made.question)[:MAX_LISTED]
        lines += _table_lines([one.iteration for one in listed], made.question)
        if len(listed) < len(shown):
            lines.append(f"The best {len(listed)} of {len(shown)} layouts that fit.")
        shown, lines = listed, [*lines, ""]
    for gpus, why in made.obstacles.items():
        lines += note_lines(f"{counted(gpus, 'GPU')} left out: {why}")
    caveats = dict.fromkeys(text for one in shown for text in one.caveats if text not in told)
    if caveats:
        lines.append(f"This {'also ' if told else ''}goes beyond what was validated or measured:")
    for text in caveats:
        # A caveat that applies only to some rows names them.
        rows = [_short_name(one.iteration, is_range) for one in shown if text in one.caveats]
        which = f"For {few(list(dict.fromkeys(rows)), 4, '; ')}: " if len(rows) < len(shown) else ""
        lines += wrapped(f"  - {which}{text}", indent="    ")
    lines = lines if lines[-1] else lines[:-1]
    if curves := list(dict.fromkeys(fit for one in made.shown() for fit in one.curves)):
        from commbench.prediction.fit_table import fit_lines

        lines += ["", "The measured curves that were used:", *fit_lines(curves)]
    return lines


def _best_interleaves(shown: Sequence[Prediction], question: Question) -> list[Prediction]:
    """Unless the user listed several, they would only fill the table."""

    def key(one: Prediction) -> object:
        layout = replace(one.iteration.layout, interleave=1, microbatch_size=1)
        return layout, one.iteration.training.zero

    return (
        list(shown)
        if question.choice.interleaves
        else [own[0] for own in group_by(shown, key).values()]
    )


def _answer(prediction: Prediction, question: Question) -> str:
    one, (least_s, most_s) = prediction.iteration, prediction.range_s
    room = f"{USABLE_SHARE:.0%} of {question.cluster.memory_gib:g} GiB"
    if one.memory_verdict == TOO_LARGE:
        which = "No layout fits in memory: the smallest" if question.is_search else "This layout"
        return (
            f"{which} needs {_gibibytes(one.memory_bytes)} per GPU, which is more than {room}. Try "
            f"{', or '.join(_ways_to_fit(question))}."
        )
    text = (
        f"{significant(one.tokens_per_s_per_gpu)} tokens per second per GPU "
        f"({_mfu(one, question)}), using {_gibibytes(one.memory_bytes)} per "
        f"GPU{_TIGHT[one.memory_verdict, one.fits]}. "
        "A step takes "
        f"{format_seconds(one.predicted_s)} ({format_seconds(least_s)} to "
        f"{format_seconds(most_s)}). "
    )
    if question.tokens:
        days = one.days(question.tokens)
        times_s = least_s, one.predicted_s, most_s
        least, middle, most = (significant(days * s / one.predicted_s) for s in times_s)
        hours = f"{float(f'{one.gpu_hours(question.tokens):.3g}'):,.10g}"
        text += f"Training takes {middle} days ({least} to {most}), or {hours} GPU-hours. "
    return f"{text}{_limit(one)} {_basis(prediction, question)}"


def _basis(prediction: Prediction, question: Question) -> str:
    """What the range rests on, and what would narrow it."""
    one = prediction.iteration
    if anchor := question.anchor:
        compute, comm = anchor.factors
        run, how = anchor.predicted, f"The prediction is multiplied by {anchor.factor:.2f}"
        if compute != comm:
            how = (
                f"Compute is multiplied by {compute:.2f} and the communication that it had by "
                f"{comm:.2f}"
            )
        return (
            f"{how}, to match your step of {format_seconds(anchor.step_s)} with global batch "
            f"{run.training.global_batch} on {_layout_name(run)}."
        )
    if "framework" in question.given or len(list(variants(one))) < 2:
        return (
            f"The range is that of published runs of {one.training.framework.evidence}, and "
            "--measured would narrow it."
        )
    return (
        "The range spans the frameworks that could run this layout; --framework or --measured "
        "would narrow it."
    )


def _suggestion_lines(suggested: Sequence[Iteration]) -> list[str]:
    if len(suggested) < 2:
        return []
    lines = ["Layouts to try, since their order is uncertain:"]
    for one in suggested:
        layout, training = one.layout, one.training
        flags = {
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp > 1 and layout.cp,
            "interleave": layout.interleave > 1 and layout.interleave,
            "microbatch-size": layout.microbatch_size,
            "zero": str(training.zero),
            "shard-size": layout.shard_size,
            "recompute": training.recompute,
        }
        text = " ".join(f"--{name}={value}" for name, value in flags.items() if value)
        tight = "" if one.memory_verdict == FITS else " (tight)"
        lines += wrapped(f"  {format_seconds(one.predicted_s):>7}  {text}{tight}", " " * 11)
    return [*lines, ""]


def _ways_to_fit(question: Question) -> Iterator[str]:
    yield "more GPUs"
    if len({one.zero for one in question.trainings}) == 1 and question.trainings[0].zero < 3:
        yield "--zero auto"
    if all(one.recompute != "full" for one in question.trainings):
        yield "--recompute auto"
    if question.choice.tp or question.choice.pp:
        yield "omit --tp and --pp to search other layouts"


def _mfu(one: Iteration, question: Question) -> str:
    mfu, training = one.mfu(question.cluster), one.training
    text = f"MFU {mfu:.0%}" + ("" if training.precision == BF16 else " of the 16-bit peak")
    if training.attention == FLASH and training.masked_share >= LIMITING_SHARE:
        text += f", or {mfu * (1 - training.masked_share):.0%} without the masked attention"
    return text


def _limit(one: Iteration) -> str:
    key = max(_REMEDIES, key=lambda key: getattr(one, key))
    if (share := getattr(one, key) / one.predicted_s) >= LIMITING_SHARE:
        return f"The {PARTS[key]} takes {share:.0%} of the step; {_REMEDIES[key]}."
    limit = "The host's kernel launches limit" if one.is_host_bound else "Compute limits"
    return f"{limit} the step, with {one.compute_s / one.predicted_s:.0%} of its time."


def _short_name(one: Iteration, is_range: bool) -> str:
    layout = one.layout
    hybrid = " hybrid" if layout.shards < layout.replicas else ""
    return counted(layout.gpus, "GPU") if is_range else f"TP={layout.tp} PP={layout.pp}{hybrid}"


def _table_lines(rows: Sequence[Iteration], question: Question) -> list[str]:
    def share(title: str, *keys: str) -> Column[Iteration]:
        def value(one: Iteration) -> float:
            return float(sum(getattr(one, key) for key in keys) / one.predicted_s)

        return Column(title, len(title), value, "{:z.0%}".format)

    def zero(one: Iteration) -> str:
        return f"{one.training.zero}{'h' if one.layout.shards < one.layout.replicas else ''}"

    is_range, is_varied = len({one.layout.gpus for one in rows}) > 1, len(question.trainings) > 1
    has_days = is_range and question.tokens is not None
    optional: list[tuple[Column[Iteration], bool]] = [
        (Column("GPUs", 5, lambda one: one.layout.gpus), is_range or not is_varied),
        (Column("TP", 2, lambda one: one.layout.tp), True),
        (Column("PP", 2, lambda one: one.layout.pp), True),
        (Column("CP", 2, lambda one: one.layout.cp), any(one.layout.cp > 1 for one in rows)),
        (Column("DP", 4, lambda one: one.layout.dp), not (is_varied and is_range)),
        (Column("micro", 5, lambda one: one.layout.microbatch_size), True),
        (Column("v", 2, lambda one: one.layout.interleave), True),
        (Column("ZeRO", 4, zero), is_varied),
        (
            Column("AC", 4, lambda one: one.training.recompute.replace("selective", "sel")),
            is_varied,
        ),
        (Column("predicted", 9, lambda one: one.predicted_s, format_seconds), True),
        (Column("tokens/s", 8, lambda one: one.tokens_per_s_per_gpu, significant), True),
        (Column("days", 6, lambda one: one.days(question.tokens or 0), significant), has_days),
        (share("comm", "tensor_s", "pipeline_s", "data_s"), True),
        (share("bubble", "bubble_s"), not (is_varied and has_days)),
        (
            Column(
                "GiB",
                6,
                lambda one: significant(one.memory_bytes / GIB) + _MARKS[one.memory_verdict],
            ),
            True,
        ),
    ]
    legend = "micro = microbatch size, v = interleave"
    if is_varied:
        legend += ", AC = activation recomputation"
    if is_varied and any(one.layout.shards < one.layout.replicas for one in rows):
        legend += ", h = hybrid sharding"
    legend += "; tokens/s and GiB are per GPU."
    frameworks = group_by(rows, lambda one: one.training.framework.name)
    for name, own in frameworks.items() if len(frameworks) > 1 else ():
        stages = " and ".join(sorted({str(one.training.zero) for one in own}))
        legend += f" ZeRO {stages}: as in {name}."
    if len(frameworks) > 1:
        legend += " Their kernels differ too; --framework compares the stages within one."
    for verdict in sorted({one.memory_verdict for one in rows} - {FITS}):
        legend += f" {_MARKS[verdict]} = {verdict}."
    columns = [column for column, is_shown in optional if is_shown]
    return [*table_lines(columns, rows), *wrapped(legend)]


def _gibibytes(size_bytes: float) -> str:
    return f"{significant(size_bytes / GIB)} GiB"


def _layout_name(one: Iteration) -> str:
    training, layout = one.training, one.layout
    count = layout.microbatches(training)
    return joined(
        f"{counted(layout.gpus, 'GPU')} as TP={layout.tp}, PP={layout.pp}",
        layout.cp > 1 and f"CP={layout.cp}",
        f"DP={layout.dp}",
        f"{count} {'microbatch' if count == 1 else 'microbatches'} of {layout.microbatch_size}",
        layout.interleave > 1 and f"interleave {layout.interleave}",
        training.zero and f"ZeRO-{training.zero}{' (FSDP)' if training.has_fsdp else ''}",
        layout.shards < layout.replicas and f"sharded over {layout.shards}",
        f"{'no' if training.recompute == 'none' else training.recompute} recomputation",
        layout.tp > 1 and training.sequence_parallel and "sequence parallel",
        layout.tp > 1 and training.tp_overlap and "TP overlap",
    )


def _detail_lines(one: Iteration, question: Question) -> list[str]:
    cluster = question.cluster
    opening = (
        ("The best layout" if one.fits else "The layout that needs the least memory")
        if question.is_search
        else "Layout"
    )
    text = f"{opening}: {_layout_name(one)}, in {one.training.framework.title}"
    rows = [("predicted step time", format_seconds(one.predicted_s), "")]
    for key, name in PARTS.items():
        part_s = getattr(one, key)
        time = format_seconds(part_s) if part_s else ABSENT
        rows.append((f"  {name}", time, f"{part_s / one.predicted_s:z5.0%}"))
        if key == "tensor_s" and one.context_s:
            rows.append(("    of which context-parallel", format_seconds(one.context_s), ""))
        if key == "data_s" and one.straggler_s:
            rows.append(("    of which straggler wait", format_seconds(one.straggler_s), ""))
    mfu = one.mfu(cluster)
    room = f"{USABLE_SHARE:.0%} of {cluster.memory_gib:g} GiB"
    rows += [
        ("TFLOP/s per GPU", significant(one.tflop_s()), f" (MFU {mfu:.1%})"),
        (
            "memory per GPU",
            _gibibytes(one.memory_bytes),
            f" of {room}: {one.memory_verdict}",
        ),
    ]
    columns: list[Column[tuple[str, str, str]]] = [
        Column("", width, itemgetter(index), left=index != 1)
        for index, width in enumerate((32, 9, 0))
    ]
    return [*wrapped(text), *(line for row in rows for line in row_lines(columns, row))]
