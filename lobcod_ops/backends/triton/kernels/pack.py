"""Lays a weight out as the right-hand matrix of `convolve`: one row for each of its columns, padded with zeros."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lobcod_ops.backends.triton.kernels.arithmetic import FLOAT32, HALF, round_to_tf32
from lobcod_ops.backends.triton.kernels.control import await_inputs
from lobcod_ops.backends.triton.kernels.scaling import compute_weight_scale

BLOCK = tl.constexpr(256)


class Packing(NamedTuple):
    is_synthesis: bool
    atoms: int
    channels: int
    kernel_height: int
    kernel_width: int
    phases_down: int
    phases_across: int
    """A synthesis has a column for each phase and channel."""
    columns: int
    depth: int
    """The padded size of the matrix."""


class PackedWeight(NamedTuple):
    """Both matrices of a weight, the analysis's first. Only a layer with float16 copies uses the other fields."""

    matrices: tuple[Tensor, ...]
    half_matrices: tuple[Tensor, ...]
    peaks: Tensor
    weight_range: Tensor


@triton.jit
def pack(
    weight: tl.tensor,
    strides: tl.tuple,
    packed: PackedWeight,
    ANALYSIS: tl.constexpr,
    ANALYSIS_WINDOW: tl.constexpr,
    SYNTHESIS: tl.constexpr,
    SYNTHESIS_WINDOW: tl.constexpr,
    PRECISION: tl.constexpr,
    WRITES_COPY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Both of a weight's matrices, since a launch costs more than either."""
    await_inputs(OVERLAP)
    index, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), ANALYSIS.columns * ANALYSIS.depth
    if tl.program_id(0) * BLOCK < size:
        matrix, half_matrix = packed.matrices[0], packed.half_matrices[0]
        value = _gather_entries(weight, strides, index, ANALYSIS, ANALYSIS_WINDOW)
    else:
        index, size = index - size, SYNTHESIS.columns * SYNTHESIS.depth
        matrix, half_matrix = packed.matrices[1], packed.half_matrices[1]
        value = _gather_entries(weight, strides, index, SYNTHESIS, SYNTHESIS_WINDOW)
    high = value if PRECISION == HALF else round_to_tf32(value)
    tl.store(matrix + index, high)
    if PRECISION == FLOAT32:
        tl.store(matrix + size + index, round_to_tf32(value - high))
    if WRITES_COPY:
        scale = compute_weight_scale(packed.peaks, packed.weight_range, ANALYSIS.atoms + ANALYSIS.channels)
        tl.store(half_matrix + index, (value * scale).to(tl.float16))


@triton.jit
def _gather_entries(
    weight: tl.tensor, strides: tl.tuple, index: tl.tensor, PACKING: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    column, entry = index // PACKING.depth, index % PACKING.depth
    tap, level = entry // WINDOW.pitch, entry % WINDOW.pitch
    down, across = tap // WINDOW.width, tap % WINDOW.width
    if PACKING.is_synthesis:
        # The window's last tap is the nearest needle, which reaches the cell with the start of its patch.
        atom, channel, phase = level, column % PACKING.channels, column // PACKING.channels
        y = (WINDOW.height - 1 - down) * PACKING.phases_down + phase // PACKING.phases_across
        x = (WINDOW.width - 1 - across) * PACKING.phases_across + phase % PACKING.phases_across
        exists = phase < PACKING.phases_down * PACKING.phases_across
    else:
        atom, channel, y, x = column, level, down, across
        exists = channel < PACKING.channels
    exists &= (atom < PACKING.atoms) & (down < WINDOW.height) & (y < PACKING.kernel_height) & (x < PACKING.kernel_width)
    offset = atom * strides[0] + channel * strides[1] + y * strides[2] + x * strides[3]
    return tl.load(weight + tl.where(exists, offset, 0), exists, 0.0)
