"""The targets of `tune`, for one model and link at a time: tune, then a full sweep."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from observing import Figure, observe

from commbench.analysis.choice import choose_best, median_s
from commbench.analysis.overlap import slowest
from commbench.analysis.ratios import Ratios
from commbench.api import load_runs
from commbench.benchmarks.ddp.spec import DdpCase
from commbench.benchmarks.tune.costs import typical_forward_s
from commbench.benchmarks.tune.spec import TuneCase, TuneFacts
from commbench.core.case import Chunk
from commbench.core.results import CaseResult, Run
from commbench.tuning.search import CapSearch
from commbench.tuning.simulation import STEP_COSTS

MODELS = {"60m": "60m", "resnet50": "resnet50", "distilgpt2": "hf:distilbert/distilgpt2"}
LINKS = ("1gbit", "2.5gbit")
TWELVE_CAPS = "0,512K..128M,default,none"


def tuning(name: str, link: str, folder: Path) -> Iterator[Figure]:
    def run(command: str, more: str = "") -> tuple[float, Run]:
        out = f"{command}-{name}-{link}"
        words = f"{command} --model {MODELS[name]} --link {link} --out {out} {more}"
        return observe(words, folder).seconds, load_runs(folder / out)[0]

    tune_s, tuned = run("tune")
    # The sweep varies the cap alone.
    choice = choose_best([one for one in tuned.results if not cast(TuneCase, one.case).changes])
    assert choice and choice.recommended and choice.baseline
    recommended = choice.recommended.case.chunk
    # A recommendation that is not among the twelve takes turns with them, and its share of the
    # time is taken off.
    sweep_s, swept = run("ddp-step", f"--chunks {TWELVE_CAPS},{_as_flag(recommended)}")
    sweep_s *= 12 / len(swept.results)
    steal_share = swept.results[0].facts.steal_share or 0
    remark = f"{tune_s:.0f} s vs. {sweep_s:.0f} s, steal {steal_share:.1%}"
    title = f"{name} at {link}: tune over sweep time"
    yield Figure(title, 100 * tune_s / sweep_s, "%", most=100 / 3, remark=remark)
    yield from _predictions(choice.baseline, swept.results)
    yield from _regret(recommended, swept.results)
    yield from _uneven_gain(choice.candidates)


def _predictions(default: CaseResult, swept: Sequence[CaseResult]) -> Iterator[Figure]:
    """tune's costs were measured before the sweep, so none of its caps took part in the fit."""
    assert isinstance(default.facts, TuneFacts) and isinstance(default.case, DdpCase)
    costs = STEP_COSTS.validate_json(default.facts.step_costs or "")
    forward_s = typical_forward_s(swept)
    adjusted = CapSearch(costs.with_forward_s(forward_s), default.case.bucket_rule)
    wrong = sum(adjusted.bucket_bytes(one.case.chunk) != one.facts.transfer_bytes for one in swept)
    yield Figure("  layouts that differ from PyTorch's", wrong, "", most=0)

    def error(search: CapSearch) -> float:
        ratios = [search.predicted_s(one.case.chunk) / median_s(one) for one in swept]
        return 100 * statistics.mean(abs(ratio - 1) for ratio in ratios)

    yield Figure("  prediction error", error(adjusted), "%", most=5)
    remark = f"the forward pass drifted by {forward_s / costs.forward_s - 1:+.0%}"
    yield Figure(
        "    not adjusted for drift",
        error(CapSearch(costs, default.case.bucket_rule)),
        "%",
        remark=remark,
    )


def _regret(recommended: Chunk, swept: Sequence[CaseResult]) -> Iterator[Figure]:
    (ours,) = (one for one in swept if one.case.chunk == recommended)
    best = min(swept, key=median_s)
    remark = f"{_as_flag(recommended)} vs. {_as_flag(best.case.chunk)}"
    excess = median_s(ours) / median_s(best) - 1
    yield Figure("  recommended over the sweep's best", 100 * excess, "%", most=3, remark=remark)
    # The lowest of twelve noisy medians is lucky. Here each round judges the best of the others.
    times_s = np.array([slowest(one.samples, "time_s") for one in swept])
    rounds = np.arange(times_s.shape[1])
    winners = [np.median(times_s[:, rounds != left], axis=1).argmin() for left in rounds]
    ratios = np.log(times_s[swept.index(ours)] / times_s[winners, rounds])
    spread = float(np.mean(times_s.std(axis=1, ddof=1) / times_s.mean(axis=1)))
    remark = f"a cap's steps spread by {spread:.0%}"
    yield Figure("    on held-out rounds", 100 * np.expm1(ratios.mean()), "%", remark=remark)


def _uneven_gain(timed: Sequence[CaseResult]) -> Iterator[Figure]:
    ranked = sorted(timed, key=lambda one: one.facts.predicted_s or 0)
    even = next(one for one in ranked if one.case.chunking == "fixed")
    uneven = next(one for one in ranked if one.case.chunking == "uneven")
    gain = Ratios([even, uneven]).saved(even, uneven)
    assert gain and uneven.facts.predicted_s and even.facts.predicted_s
    remark = (
        f"{uneven.case.variant_name} vs. {even.case.variant_name}, "
        f"interval {gain.lo:.1%} to {gain.hi:.1%}, "
        f"predicted {1 - uneven.facts.predicted_s / even.facts.predicted_s:.1%}"
    )
    yield Figure("  uneven caps over the best even cap", 100 * gain.value, "%", remark=remark)


def _as_flag(cap: Chunk) -> str:
    return "/".join(map(str, cap)) if isinstance(cap, tuple) else str(cap)


TUNINGS: dict[str, Callable[[Path], Iterator[Figure]]] = {
    f"tune-{name}-{link}": partial(tuning, name, link) for name in MODELS for link in LINKS
}
