"""Tells which of the script's optimizer steps end an iteration of its training loop."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from types import FrameType

import torch

# The file, and the first and last line, of each loop around a call, from the outermost.
Loops = tuple[tuple[str, int, int], ...]
# An optimizer that has not stepped while others took so many steps no longer counts.
MOST_INNER_STEPS = 32


class Iterations:
    """With several optimizers, the first to take another step ends the iteration.

    One in an inner loop, such as a GAN's critic, does not count while another steps outside it.
    """

    def __init__(self) -> None:
        self.count = 0
        # Set when the steps that were counted so far turn out to be those of an inner loop.
        self.was_miscounted = self._has_inner_loop = False
        self._steps: Counter[Hashable] = Counter()
        self._inner_steps: Counter[Hashable] = Counter()
        # The optimizer that ended the last iteration, and the loops around its call.
        self._leader: Hashable = None
        self._loops: Loops = ()

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        # An optimizer is known by its parameters. A script may make it anew for each step, and
        # DeepSpeed's ZeRO steps one several times, each time with other parameters.
        firsts = (id(group["params"][0]) for group in optimizer.param_groups if group["params"])
        key, loops = tuple(firsts), enclosing_loops()
        is_behind = self._steps[key] + 1 < self.count <= MOST_INNER_STEPS
        if self._has_inner_loop and key != self._leader and _is_inside(loops, self._loops):
            self._inner_steps[key] += 1
            if self._inner_steps[key] <= MOST_INNER_STEPS:
                return
            self._steps[key] = self.count
        elif is_behind and key != self._leader and _is_inside(self._loops, loops):
            self.count, self.was_miscounted, self._has_inner_loop = 0, True, True
            self._steps.clear()
        elif key not in self._steps:
            # It may take another's place.
            self._steps[key] = max(self.count - 1, 0)
        self._steps[key] += 1
        if self._steps[key] > self.count:
            self.count, self._leader, self._loops = self._steps[key], key, loops
            self._inner_steps.clear()


def _is_inside(inner: Loops, outer: Loops) -> bool:
    return len(inner) > len(outer) > 0 and inner[0] == outer[0]


def enclosing_loops() -> Loops:
    places = [(one.f_code.co_filename, one.f_lineno) for one in frames_from(sys._getframe())]
    return tuple(
        (file, first, last)
        for file, line in reversed(places)
        for first, last in _loops_in(file)
        if first <= (line or 0) <= last
    )


@functools.cache
def _loops_in(file: str) -> list[tuple[int, int]]:
    """The first and last line of each. Code without its source has none."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return []
    loops = (one for one in nodes if isinstance(one, (ast.For, ast.While)))
    return sorted((one.lineno, one.end_lineno or one.lineno) for one in loops)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
