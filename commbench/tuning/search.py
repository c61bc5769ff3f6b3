"""Searches bucket caps, even and uneven, for the shortest predicted step."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial

from commbench.core.case import Chunk
from commbench.core.units import KIB, MIB
from commbench.tuning.buckets import BucketRule, Layout, bucket_layout, layout_bytes
from commbench.tuning.caps import TUNE_PICKS
from commbench.tuning.simulation import StepCosts, predict_step_s

MAX_UNEVEN_CAPS = 8
# A longer list of caps, or another search step, must save this fraction of the step time.
MIN_GAIN = 0.001
# Picks must differ by this factor in their number of buckets.
DISTINCT_RATIO = 1.5
CURVE_POWERS = 12


class CapSearch:
    def __init__(self, costs: StepCosts, rule: BucketRule) -> None:
        self._rule = rule
        self.size_bytes = sum(one.size_bytes for one in costs.gradients)
        self._gradients = costs.gradients
        self._predict = cache(partial(predict_step_s, costs))
        self._layouts: dict[Chunk, Layout] = {}

    def layout(self, cap: Chunk) -> Layout:
        if cap not in self._layouts:
            self._layouts[cap] = bucket_layout(self._gradients, cap, self._rule)
        return self._layouts[cap]

    def bucket_bytes(self, cap: Chunk) -> tuple[int, ...]:
        return layout_bytes(self._gradients, self.layout(cap))

    def predicted_s(self, cap: Chunk) -> float:
        return self._predict(self.layout(cap))

    def curve(self) -> list[int]:
        """The caps whose predictions are kept: 0, and powers of two up to a single bucket."""
        top = self.size_bytes.bit_length()
        return [0, *(1 << power for power in range(max(top + 1 - CURVE_POWERS, 1), top + 1))]

    @property
    def best_even_cap(self) -> int:
        return min(self._even_caps.values(), key=self.predicted_s)

    def cap_giving(self, layout: Layout) -> Chunk | None:
        return "default" if layout == self.layout("default") else self._even_caps.get(layout)

    def picks(self, timed: Sequence[Chunk], uneven: bool) -> list[Chunk]:
        """The best caps to time besides `timed`, best first. Each gives different buckets."""
        ranked = sorted(self._even_caps.values(), key=self.predicted_s)
        found = [ranked[0], *(self._best_uneven(ranked[0]) if uneven else [])]
        taken = {self.layout(cap) for cap in timed}
        usable = filter(self._rule.allows, found)
        picks = [cap for cap in usable if self.layout(cap) not in taken]
        # The other picks are spread out, in case the simulation misjudges small or large buckets.
        counts = [len(self.layout(cap)) for cap in (ranked[0], *timed)]
        for cap in ranked:
            count = len(self.layout(cap))
            apart = all(max(count / other, other / count) >= DISTINCT_RATIO for other in counts)
            if apart and len(picks) < TUNE_PICKS:
                picks.append(cap)
                counts.append(count)
        return picks

    @cached_property
    def _even_caps(self) -> dict[Layout, int]:
        """Every layout that a cap with two significant digits gives, and its simplest such cap."""
        caps = [0, *(cap for cap in _round_caps() if cap <= 2 * self.size_bytes + KIB)]
        simplest: dict[Layout, int] = {}
        for cap in [one for one in caps if self._rule.allows(one)] or [MIB]:
            simplest.setdefault(self.layout(cap), cap)
        return simplest

    def _best_uneven(self, best_even: int) -> list[Chunk]:
        """Improves a few starting lists, one cap at a time, until no change helps."""
        total = self.size_bytes
        starts: list[tuple[int, ...]] = [(max(best_even, KIB),) * 2, (MIB, 25 * MIB)]
        starts += [
            tuple(rounded_cap(share * total) for share in shares)
            for shares in (
                (0.01, 0.02, 0.04, 0.08, 0.16, 0.2),
                (0.03, 0.1, 0.2, 0.25, 0.2, 0.1, 0.05),
            )
        ]
        best = min(map(self._local_search, starts), key=self._penalized_s)
        return [best] if self._penalized_s(best) < math.inf else []

    def _local_search(self, caps: tuple[int, ...]) -> tuple[int, ...]:
        while True:
            better = min(_neighbors(caps), key=self._penalized_s)
            if self._penalized_s(better) >= self._penalized_s(caps) * (1 - MIN_GAIN / 10):
                return caps
            caps = better

    def _penalized_s(self, caps: tuple[int, ...]) -> float:
        # A list that gives the same buckets as some even cap is not useful.
        if len(caps) == 1 or self.layout(caps) in self._even_caps:
            return math.inf
        return self.predicted_s(caps) * (1 + MIN_GAIN * len(caps))


def _round_caps() -> Iterator[int]:
    """0.001 to 99,000 MiB. Whole numbers come first, and one digit before two."""
    for digits in (range(10, 100, 10), range(10, 100)):
        for power in (*range(-1, 4), -2, -3, -4):
            yield from (int(round(value * 10.0**power, 4) * MIB) for value in digits)


def rounded_cap(cap_bytes: float) -> int:
    return int(max(float(f"{cap_bytes / MIB:.2g}"), 0.001) * MIB)


def _neighbors(caps: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for index, cap in enumerate(caps):
        before, after = caps[:index], caps[index + 1 :]
        for factor in (0.25, 0.5, 0.75, 1.33, 2, 4):
            yield (*before, rounded_cap(cap * factor), *after)
        if len(caps) > 1:
            yield (*before, *after)
        if len(caps) < MAX_UNEVEN_CAPS:
            for factor in (0.25, 1):
                yield (*before, rounded_cap(cap * factor), cap, *after)
            yield (*before, cap, rounded_cap(cap / 4), *after)
