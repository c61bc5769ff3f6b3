"""The predicted scaling curve."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from commbench.prediction.forecast import Forecast
from commbench.prediction.tables import PARTS, subject
from commbench.render.plots.style import COLORS, FIGURE_WIDTH_INCHES, heading

MAX_TICKS = 8


def forecast_figure(made: Forecast) -> Figure:
    shown = [prediction.iteration for prediction in made.shown()]
    gpus = np.array([one.layout.gpus for one in shown])
    rates = np.array([one.training.global_batch / one.predicted_s for one in shown])
    fits = np.array([one.fits for one in shown])
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 4.9), layout="constrained")
    (panel,) = figure.subfigures(1, 1, squeeze=False).flat
    rate_axes, share_axes = panel.subplots(1, 2)

    first = int(fits.argmax())
    ideal = rates[first] * gpus / gpus[first]
    fitting = np.where(fits, rates, np.nan)
    keys = [
        *rate_axes.plot(gpus, fitting, "o-", color="black", markersize=5, label="predicted"),
        *rate_axes.plot(gpus, ideal, ":", color="#777777", label="ideal scaling"),
    ]
    if not fits.all():
        look = {"marker": "X", "linestyle": "", "color": COLORS[1], "markersize": 10}
        keys += rate_axes.plot(gpus[~fits], rates[~fits], label="does not fit in memory", **look)
    rate_axes.set_xscale("log", base=2)
    rate_axes.set_yscale("log", base=2)
    if rates.max() < 4 * rates.min():
        rate_axes.yaxis.set_major_locator(MaxNLocator(5))
    rate_axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    stride = -(-len(gpus) // MAX_TICKS)
    rate_axes.set_xticks(gpus[::stride], list(map(str, gpus[::stride])))
    rate_axes.xaxis.set_minor_locator(NullLocator())
    rate_axes.set(xlabel="GPUs", ylabel="Predicted samples per second")

    below, places = np.zeros(len(shown)), np.arange(len(shown))
    fills: list[Patch | Line2D] = []
    for color, (key, name) in zip(COLORS, PARTS.items(), strict=False):
        shares = np.array([getattr(one, key) / one.predicted_s for one in shown])
        share_axes.bar(places, shares, 0.7, below, color=color)
        fills.append(Patch(color=color, label=name))
        below += shares
    names = [f"{one.layout.gpus}\n{one.layout.tp}x{one.layout.pp}" for one in shown]
    share_axes.set_xticks(places[::stride], names[::stride])
    share_axes.grid(visible=False, axis="x")
    share_axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    share_axes.set(xlabel="GPUs, and TP x PP", ylabel="Fraction of the iteration time", ylim=(0, 1))

    smallest = "" if fits.all() else ", or the smallest if none fits"
    remark = (
        f" The best layout for each number of GPUs{smallest}." if made.question.is_search else ""
    )
    if any(one.caveats for one in made.shown()):
        remark += " Goes beyond what was validated or measured; the printed notes say how."
    heading(panel, "Predicted scaling", f"{subject(made)}.{remark}")
    panel.legend(handles=[*keys, *fills], loc="outside lower center", ncols=3)
    return figure
