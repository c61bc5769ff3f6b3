"""The fixed compute work that `--overlap` runs alongside the transfers."""

import torch

from commbench.benchmarks.collectives.case import parse_compute
from commbench.core.device import CPU, GPU
from commbench.worker.workload import Action, Stopwatch

# Small enough to divide evenly among many chunks; large enough to outweigh the launch overhead.
_MATRIX_WIDTH = {CPU: 96, GPU: 1024}
_CALIBRATION_PRODUCTS = 500


class MatrixWork:
    """Products of two fixed matrices, so that the values never grow or shrink."""

    def __init__(self, device: torch.device) -> None:
        width = _MATRIX_WIDTH[device.type]
        generator = torch.Generator().manual_seed(0)
        matrices = torch.rand(3, width, width, generator=generator).to(device)
        self._left, self._right, self._product = matrices
        self.product_flop = 2 * width**3

    def run(self, products: int) -> None:
        for _ in range(products):
            torch.mm(self._left, self._right, out=self._product)

    def calibrate(self, amount: str, transfer: Action, write: Action, stopwatch: Stopwatch) -> int:
        """The number of products that, together with `write`, take the time given by `amount`."""
        kind, wanted = parse_compute(amount)
        if kind == "flop":
            return max(round(wanted / self.product_flop), 1)
        if kind == "ratio":
            wanted *= stopwatch(transfer)
        wanted -= stopwatch(write)
        products = _CALIBRATION_PRODUCTS
        # The second pass times the work at nearly its real length.
        for _ in range(2):
            products = max(round(products * wanted / stopwatch(self._action(products))), 1)
        return products

    def _action(self, products: int) -> Action:
        return Action(lambda marks: self.run(products))


def distribute(products: int, lengths: list[int]) -> list[int]:
    """Products for each chunk in proportion to its length, summing exactly to `products`."""
    total, before, shares = sum(lengths), 0, []
    for length in lengths:
        shares.append(products * (before + length) // total - products * before // total)
        before += length
    return shares
