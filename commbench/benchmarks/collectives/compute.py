"""The fixed compute work that `--overlap` runs alongside the transfers."""

from collections.abc import Callable

import torch

from commbench.benchmarks.collectives.case import parse_compute
from commbench.core.device import CPU, GPU
from commbench.worker.workload import Action, Stopwatch

# The matrices' width, and the rows of their product that are one unit of work. A GPU needs wide
# matrices to outweigh a launch, and then a whole transfer lasts only a few products.
SHAPES = {CPU: (96, 96), GPU: (1024, 1)}
_CALIBRATION_PRODUCTS = 500


class MatrixWork:
    """Products of two fixed matrices, so that the values never grow or shrink."""

    def __init__(self, device: torch.device) -> None:
        self._width, self._unit_rows = width, rows = SHAPES[device.type]
        generator = torch.Generator().manual_seed(0)
        matrices = torch.rand(3, width, width, generator=generator).to(device)
        self._left, self._right, self._product = matrices
        self.unit_flop = 2 * rows * width**2

    def runner(self, units: int) -> Callable[[], None]:
        """Slices in advance, so that a timed call includes only the products."""
        products, rows = divmod(units * self._unit_rows, self._width)
        left, right, product = self._left, self._right, self._product
        left_rows, product_rows = left[:rows], product[:rows]

        def run() -> None:
            for _ in range(products):
                torch.mm(left, right, out=product)
            if rows:
                torch.mm(left_rows, right, out=product_rows)

        return run

    def calibrate(self, amount: str, transfer: Action, write: Action, stopwatch: Stopwatch) -> int:
        """The units of work that, together with `write`, take the time given by `amount`."""
        kind, wanted = parse_compute(amount)
        if kind == "flop":
            return max(round(wanted / self.unit_flop), 1)
        if kind == "ratio":
            wanted *= stopwatch(transfer)
        wanted -= stopwatch(write)
        units = _CALIBRATION_PRODUCTS * self._width // self._unit_rows
        # The second pass times the work at nearly its real length.
        for _ in range(2):
            time_s = stopwatch(Action(self.runner(units), marked=False))
            units = max(round(units * wanted / time_s), 1)
        return units


def distribute(units: int, lengths: list[int]) -> list[int]:
    """Units for each chunk in proportion to its length, summing exactly to `units`."""
    total, before, shares = sum(lengths), 0, []
    for length in lengths:
        shares.append(units * (before + length) // total - units * before // total)
        before += length
    return shares
