"""Launches the weight gradient."""

import math

import torch
from torch import Tensor

from lobcod_ops.backends.base import QueuedCorrelation
from lobcod_ops.backends.triton import plans, tiles
from lobcod_ops.backends.triton.kernels.correlate import correlate
from lobcod_ops.backends.triton.launch import Card, Variant, align_tensor, launch
from lobcod_ops.geometry import Geometry


class TritonCorrelation(QueuedCorrelation):
    PAIRS = 8
    LONGEST_SHARE = 8192
    """Tensor cores truncate as they accumulate. Over this many positions the bias stays well below TF32's error."""

    def __init__(self, geometry: Geometry, precision: int, card: Card, uses_strips: bool) -> None:
        super().__init__(self.PAIRS)
        self.geometry, self.precision, self.card = geometry, precision, card
        is_aligned = tiles.is_aligned(precision, geometry.channels, geometry.atoms)
        strip_tile = tiles.select_correlation_strip_tile(geometry) if uses_strips else None
        self.tile = strip_tile or tiles.correlation_tile(geometry.patch, geometry.atoms, is_aligned, precision, card)
        self.sum: Tensor | None = None

    def total(self) -> Tensor:
        self.flush()
        assert self.sum is not None
        return self.sum.permute(3, 2, 0, 1)

    def launch(self, pairs: list[tuple[Tensor, Tensor, float]]) -> None:
        g, tile, count = self.geometry, self.tile, len(pairs)
        window, positions = plans.signal_windows(g, tile.strip)
        blocks = math.prod(tile.blocks(g.patch, g.atoms)) // tile.taps
        shares = max(tiles.correlation_programs(tile, self.card) // (blocks * count), 1)
        share = min(math.ceil(positions.total / shares), self.LONGEST_SHARE // tile.strip)
        share = math.ceil(max(share, positions.total / 65535) / tile.depth) * tile.depth
        shares = math.ceil(positions.total / share)

        sums = pairs[0][0].new_empty((count * shares, *g.kernel, g.channels, g.atoms), dtype=torch.float32)
        pairs = [(align_tensor(signal), align_tensor(code), float(gain)) for signal, code, gain in pairs]
        signals, codes, gains = zip(*pairs, *pairs[:1] * (self.PAIRS - count), strict=True)
        variant = Variant(
            correlate, (window, g.atoms, tile, self.precision), (codes[0].dtype,), tile.warps, tile.stages
        )
        launch(variant, sums.device, (blocks, shares, count), signals, codes, gains, sums, positions, share)
        self.sum = sums.sum(0) if self.sum is None else self.sum.add_(sums.sum(0))
