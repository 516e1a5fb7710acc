"""The second half of a thin layer's synthesis: adds up, at each pixel, the needles' patches that cover it."""

from typing import NamedTuple

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import add_channel, await_inputs
from lobcod_ops.backends.triton.kernels.epilogue import Operands, finish, load_inputs
from lobcod_ops.backends.triton.kernels.scaling import Copies, load_scales, record_range, store_copy
from lobcod_ops.backends.triton.kernels.window import Positions, locate


class Patch(NamedTuple):
    """One needle's patch, stored as (height, width, channels) every `pitch` values."""

    height: int
    width: int
    channels: int
    pitch: int
    stride_down: int
    stride_across: int


@triton.jit
def fold(
    patches: tl.tensor,
    pixels: Positions,
    operands: Operands,
    copies: Copies,
    PATCH: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    WRITES_COPY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of pixels by channels. With a patch of height 0 this is the epilogue alone."""
    COLUMN_BLOCKS: tl.constexpr = (PATCH.channels + TILE.columns - 1) // TILE.columns
    TAPS_DOWN: tl.constexpr = (PATCH.height + PATCH.stride_down - 1) // PATCH.stride_down
    TAPS_ACROSS: tl.constexpr = (PATCH.width + PATCH.stride_across - 1) // PATCH.stride_across
    row_block = tl.program_id(0) // COLUMN_BLOCKS
    row = row_block * TILE.rows + tl.arange(0, TILE.rows)
    column = tl.program_id(0) % COLUMN_BLOCKS * TILE.columns + tl.arange(0, TILE.columns)
    inside = (row < pixels.total)[:, None] & (column < PATCH.channels)[None, :]
    pixel = tl.minimum(row, pixels.total - 1)[:, None]

    await_inputs(OVERLAP)
    inputs = load_inputs(pixel, column, inside, operands, FORM, PATCH.channels)
    total = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    if PATCH.height > 0:
        sample, y, x = locate(pixel, pixels)
        y, x = y - pixels.top, x - pixels.left
        for tap in tl.range(TAPS_DOWN * TAPS_ACROSS, loop_unroll_factor=min(16, TAPS_DOWN * TAPS_ACROSS)):
            down, across = y // PATCH.stride_down - tap // TAPS_ACROSS, x // PATCH.stride_across - tap % TAPS_ACROSS
            patch_y, patch_x = y - down * PATCH.stride_down, x - across * PATCH.stride_across
            covers = (down >= 0) & (down < pixels.source_height) & (patch_y < PATCH.height)
            covers &= (across >= 0) & (across < pixels.source_width) & (patch_x < PATCH.width)
            needle = (sample * pixels.source_height + down) * pixels.source_width + across
            start = tl.where(covers, needle * PATCH.pitch + (patch_y * PATCH.width + patch_x) * PATCH.channels, 0)
            offset = add_channel(start, (column % PATCH.channels)[None, :], PATCH.channels)
            total += tl.load(patches + offset, covers, 0.0)
    value = finish(total, inputs, row_block, operands, FORM, PATCH.channels)
    if WRITES_COPY:
        scale = load_scales(row, pixels, copies)
        record_range(store_copy(value * scale, inputs[0], inside, copies), copies)
