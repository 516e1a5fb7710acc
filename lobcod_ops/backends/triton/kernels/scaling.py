"""Scaled float16 copies of float32 tensors: TF32's 11 significant bits in half the bytes.

A sample's scale is only an estimate. So the kernel that writes a copy records its range, and the kernel that reads
it uses the float32 tensor instead if the range does not fit float16.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lobcod_ops.backends.triton.kernels.control import await_inputs, span
from lobcod_ops.backends.triton.kernels.window import Positions, locate

RANGE_COUNT = tl.constexpr(64)
"""The copies that share one estimate of the scales."""
PROBE_RUN_COUNT = tl.constexpr(512)
"""The runs of 8 values from which a sample's scale is estimated."""
_BLOCK = tl.constexpr(1024)
_MAX_HALF = tl.constexpr(65504.0)
_MAX_INVERSE_PEAK = tl.constexpr(2.0**14)
"""The reciprocal of float16's smallest normal value."""
_MIN_WEIGHT_PEAK = tl.constexpr(1.0)
_INFINITY = tl.constexpr(float("inf"))


class Copies(NamedTuple):
    """What a launch needs to read one copy and to write the next."""

    half_out: Tensor
    scales: Tensor
    """A power of two for each sample."""
    ranges: Tensor
    """For each copy, the largest reciprocal of a non-zero peak, or infinity after an overflow.

    A peak is the largest magnitude in one row of a tile, after scaling.
    """
    source_index: int
    out_index: int
    weight_range: Tensor
    """The reciprocal of the weight's scale, and the ratio of its largest to its smallest peak."""


@triton.jit
def estimate_scales(
    source: tl.tensor,
    sample_size: tl.tensor,
    stride: tl.tensor,
    scales: tl.tensor,
    ranges: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """Scale one sample so that the largest value in runs `stride` apart is near 2**9, and clear `ranges`."""
    index = tl.arange(0, 8 * PROBE_RUN_COUNT)
    offset = index // 8 * stride + index % 8
    await_inputs(OVERLAP)
    values = tl.load(source + tl.program_id(0) * sample_size + offset, offset < sample_size, 0.0)
    peak = tl.max(_compute_magnitude(values))
    tl.store(scales + tl.program_id(0), _compute_scale(tl.where(peak > 0, peak, 1.0), 9))
    if tl.program_id(0) == 0:
        tl.store(ranges + tl.arange(0, RANGE_COUNT), 0.0)


@triton.jit
def find_weight_peaks(
    weight: tl.tensor, strides: tl.tuple, peaks: tl.tensor, PACKING: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """The largest magnitude of one atom, or of one channel. `peaks` holds the atoms' first."""
    TAPS: tl.constexpr = PACKING.kernel_height * PACKING.kernel_width
    is_atom = tl.program_id(0) < PACKING.atoms
    start = tl.where(is_atom, tl.program_id(0) * strides[0], (tl.program_id(0) - PACKING.atoms) * strides[1])
    count, stride = tl.where(is_atom, PACKING.channels, PACKING.atoms) * TAPS, tl.where(is_atom, strides[1], strides[0])
    await_inputs(OVERLAP)
    peak = tl.zeros((_BLOCK,), tl.float32)
    for first in span(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        y, x = index % TAPS // PACKING.kernel_width, index % PACKING.kernel_width
        offset = tl.where(index < count, start + index // TAPS * stride + y * strides[2] + x * strides[3], start)
        peak = tl.maximum(peak, _compute_magnitude(tl.load(weight + offset)))
    tl.store(peaks + tl.program_id(0), tl.max(peak))


@triton.jit
def compute_weight_scale(peaks: tl.tensor, weight_range: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The scale that brings the largest of `COUNT` peaks near 2**14. The first program also fills `weight_range`."""
    values = tl.load(peaks + tl.minimum(tl.arange(0, triton.next_power_of_2(COUNT)), COUNT - 1))
    scale = _compute_scale(tl.max(values), 14)
    if tl.program_id(0) == 0:
        largest, smallest = tl.max(values) * scale, tl.min(values) * scale
        fits = (largest <= _MAX_HALF) & (smallest >= _MIN_WEIGHT_PEAK)
        tl.store(weight_range, invert_scale(scale))
        tl.store(weight_range + 1, tl.where(fits, largest / tl.maximum(smallest, _MIN_WEIGHT_PEAK), _INFINITY))
    return scale


@triton.jit
def is_copy_accurate(copies: Copies) -> tl.tensor:
    """Whether float16 rounds the source like TF32, even where its small channels meet the weight's large ones."""
    return tl.load(copies.ranges + copies.source_index) < _MAX_INVERSE_PEAK / tl.load(copies.weight_range + 1)


@triton.jit
def load_scales(row: tl.tensor, positions: Positions, copies: Copies) -> tl.tensor:
    """The scale of each row's sample, as a column."""
    return tl.load(copies.scales + locate(tl.minimum(row, positions.total - 1), positions)[0])[:, None]


@triton.jit
def store_copy(scaled: tl.tensor, offset: tl.tensor, inside: tl.tensor, copies: Copies) -> tl.tensor:
    """Store a scaled tile, and return the peak of each row."""
    tl.store(copies.half_out + offset, scaled.to(tl.float16), inside)
    return tl.max(tl.where(inside, _compute_magnitude(scaled), 0.0), 1)


@triton.jit
def record_range(peaks: tl.tensor, copies: Copies) -> None:
    inverses = tl.where(peaks > _MAX_HALF, _INFINITY, tl.where(peaks > 0, 1 / tl.maximum(peaks, 1e-30), 0.0))
    # Non-negative floats order like their bits, and a maximum does not depend on the order of the programs.
    address = (copies.ranges + copies.out_index).to(tl.pointer_type(tl.int32))
    tl.atomic_max(address, tl.max(inverses).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def invert_scale(scale: tl.tensor) -> tl.tensor:
    """The exact reciprocal of a power of two."""
    return ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _compute_scale(peak: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """The power of two that gives `peak` this exponent, clamped so that a product of two scales stays normal."""
    exponent = EXPONENT + 127 - (peak.to(tl.int32, bitcast=True) >> 23)
    return ((tl.minimum(tl.maximum(exponent, -60), 60) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _compute_magnitude(value: tl.tensor) -> tl.tensor:
    """NaN counts as 0, since it is NaN in float16 at any scale."""
    return tl.maximum(tl.abs(value), 0.0)
