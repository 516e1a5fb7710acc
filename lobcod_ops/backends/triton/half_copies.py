"""Keeps the scaled float16 copies of one layer's residual and code through a pass."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lobcod_ops.backends.triton.kernels.scaling import PROBE_RUN_COUNT, RANGE_COUNT, Copies, estimate_scales
from lobcod_ops.backends.triton.launch import Variant, launch
from lobcod_ops.backends.triton.plans import Product

ABSENT = 0
"""The argument for an operand that a kernel's constants rule out."""


class HalfCopy(NamedTuple):
    original: Tensor
    values: Tensor
    range_index: int


class HalfCopies:
    """A kernel reads the copy that the kernel before it wrote, so only the latest copy is kept."""

    def __init__(self) -> None:
        self.latest: HalfCopy | None = None
        self._next_range_index = RANGE_COUNT.value

    def bind(
        self, source: Tensor, out: Tensor | None, weight_range: Tensor | None
    ) -> tuple[Tensor | None, Copies | None]:
        """The copy of `source` if there is one, and the operands of a launch that reads it or writes one of `out`.

        Scales that are missing or due are estimated from `source`.
        """
        if out is not None and self._next_range_index == RANGE_COUNT.value:
            self._estimate_scales(source)
        source_copy = self.latest if self.latest and self.latest.original is source else None
        self.latest = None
        if out is not None:
            self.latest = HalfCopy(out, torch.empty_like(out, dtype=torch.float16), self._next_range_index)
            self._next_range_index += 1
        if (out_copy := self.latest or source_copy) is None:
            return None, None
        copies = Copies(
            out_copy.values, self._scales, self._ranges, (source_copy or out_copy).range_index, out_copy.range_index,
            self._ranges if weight_range is None else weight_range,
        )  # fmt: skip
        return source_copy.values if source_copy else None, copies

    def _estimate_scales(self, source: Tensor) -> None:
        batch, sample_size = len(source), math.prod(source.shape[1:])
        self._scales, self._ranges = source.new_empty(batch), source.new_empty(RANGE_COUNT.value)
        self.latest, self._next_range_index = None, 0
        stride = 8 * max((sample_size // (8 * PROBE_RUN_COUNT.value) - 1) | 1, 1)  # Odd, to visit most channels.
        arguments = source, sample_size, stride, self._scales, self._ranges
        launch(Variant(estimate_scales, (), (), 8, 1), source.device, (batch, 1, 1), *arguments)


def bind_half_operands(product: Product, source: Tensor | None, matrix: Tensor) -> tuple[Any, Any]:
    """The arguments `half_source` and `half_packed` of `convolve`."""
    tile = product.tile
    if source is None:
        return ABSENT, ABSENT
    if not tile.box_width:
        return source, matrix
    batch, channels, height, width = source.shape
    depth, packing = tile.depth * tile.half_depth_factor, product.packing
    box = [tile.rows // (tile.box_height * tile.box_width), tile.box_height, tile.box_width, depth]
    strides = [height * width * channels, width * channels, channels, 1]
    return (
        TensorDescriptor(source, [batch, height, width, channels], strides, box),
        TensorDescriptor(matrix, [packing.columns, packing.depth], [packing.depth, 1], [tile.columns, depth]),
    )
