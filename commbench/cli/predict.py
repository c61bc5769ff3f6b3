"""The command that predicts."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from commbench import api
from commbench.cli import flags
from commbench.cli.flags import flag
from commbench.cli.results import print_as
from commbench.core.errors import choose
from commbench.core.text import printable

_MODEL, _LAYOUT, _CLUSTER = "The model", "The layout (what is left out is searched)", "The cluster"
_PLOTS = f"{api.DEFAULT_FOLDER}/plots"


def predict(
    context: typer.Context,
    layers: Annotated[int | None, flag(_MODEL, "N", "Transformer layers.")] = None,
    hidden: Annotated[int | None, flag(_MODEL, "N", "Their width.")] = None,
    heads: Annotated[int | None, flag(_MODEL, "N", "Attention heads.")] = None,
    seq: Annotated[int | None, flag(_MODEL, "N", "Tokens a sample. Default: 2048.")] = None,
    vocab: Annotated[int | None, flag(_MODEL, "N", "The vocabulary. Default: 51200.")] = None,
    global_batch: Annotated[int | None, flag(_MODEL, "N", "Samples over all GPUs.")] = None,
    gpus: Annotated[
        str | None,
        flag(_CLUSTER, "N", "A number; or a range, as 256..4096, for the scaling curve."),
    ] = None,
    cluster: Annotated[
        str | None, flag(_CLUSTER, "NAME", "a100 (default), h100 or a TOML file.")
    ] = None,
    inter_node: Annotated[
        str | None, flag(_CLUSTER, "RATE", "A node's total network, as in 800gbit.")
    ] = None,
    results: Annotated[
        list[str] | None,
        flag(
            _CLUSTER,
            "RESULTS",
            "Take the network from these results. With no model, show their fitted costs.",
            "--from",
        ),
    ] = None,
    tp: Annotated[int | None, flag(_LAYOUT, "N", "GPUs that split each layer.")] = None,
    pp: Annotated[int | None, flag(_LAYOUT, "N", "GPUs in a pipeline.")] = None,
    microbatch_size: Annotated[int | None, flag(_LAYOUT, "N", "Samples a microbatch.")] = None,
    interleave: Annotated[
        str | None, flag(_LAYOUT, "N", "Stages a GPU, or a list to search. Default: 1.")
    ] = None,
    recompute: Annotated[
        str | None, flag(_LAYOUT, "[full|selective|none]", "Activations. Default: full.")
    ] = None,
    sequence_parallel: Annotated[
        str | None, flag(_LAYOUT, "[on|off]", "Split the norms along the sequence. Default: off.")
    ] = None,
    zero: Annotated[
        int | None,
        flag(
            _LAYOUT, "0..3", "Shard 1 the optimizer, 2 also gradients, 3 also weights. Default: 0."
        ),
    ] = None,
    out: Annotated[
        str, flag("Output", "FOLDER", f"Where the scaling curve goes. Default: {_PLOTS}.")
    ] = _PLOTS,
    image: flags.Image = "png",
    output_format: flags.Format = "table",
) -> None:
    """Predict a GPT's iteration time on many GPUs, and search for its best layout."""
    output_format = choose("--format", output_format, flags.FORMATS)
    image = api.checked_image(image, out)
    of_output = ("results", "out", "image", "output_format")
    options = {name: value for name, value in context.params.items() if name not in of_output}
    if results and all(value is None for value in options.values()):
        _show_fits(results, output_format)
        return
    made = api.forecast(results or None, options)
    from commbench.prediction.forecast import prediction_rows
    from commbench.prediction.tables import forecast_lines

    lines = forecast_lines(made)
    if curves := list(dict.fromkeys(fit for one in made.shown() for fit in one.curves)):
        from commbench.prediction.fit_table import fit_lines

        lines += ["", "The measured curves that were used:", *fit_lines(curves)]
    print_as(lines, prediction_rows(made), output_format)
    if len(made.predictions) > 1:
        print(f"Saved {printable(str(api.draw_forecast(made, out, image)))}", file=sys.stderr)


def _show_fits(results: list[str], output_format: str) -> None:
    from commbench.prediction.fit import fit_rows
    from commbench.prediction.fit_table import fit_lines
    from commbench.prediction.options import fits_of

    fits = fits_of(api.load(results))
    print_as(fit_lines(fits), fit_rows(fits), output_format)
