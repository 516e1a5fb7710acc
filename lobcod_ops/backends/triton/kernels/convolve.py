"""Analysis and synthesis, as one implicit matrix product: windows of the source times a packed weight."""

from typing import NamedTuple

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import await_inputs
from lobcod_ops.backends.triton.kernels.epilogue import GATE, Operands, finish, load_inputs
from lobcod_ops.backends.triton.kernels.multiply import multiply_boxes, multiply_windows
from lobcod_ops.backends.triton.kernels.scaling import (
    Copies,
    invert_scale,
    is_copy_accurate,
    load_scales,
    record_range,
    store_copy,
)
from lobcod_ops.backends.triton.kernels.window import Positions, locate


class Cell(NamedTuple):
    """The pixels that one row of the product fills: one in an analysis, one of each stride phase in a synthesis."""

    height: int
    width: int
    channels: int
    kernel_height: int
    """In a synthesis this tells how many of the window's rows reach a phase."""


class Arithmetic(NamedTuple):
    """The number formats of a launch."""

    precision: int
    rounds_source: bool
    """Whether a float32 source has yet to be rounded to TF32."""
    reads_copy: bool
    writes_copy: bool


@triton.jit
def convolve(
    source: tl.tensor,
    packed: tl.tensor,
    positions: Positions,
    origin: tl.tuple,
    operands: Operands,
    half_source: tl.tensor,
    half_packed: tl.tensor,
    copies: Copies,
    WINDOW: tl.constexpr,
    CELL: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of the result. `origin` is the first cell's corner in it.

    A row of the tile is a strip of `TILE.strip` positions along the last axis, and each has a product of its own.
    `half_source` and `half_packed` are TMA descriptors if the tile has a box, and else pointers.
    """
    COLUMNS: tl.constexpr = CELL.height * CELL.width * CELL.channels
    COLUMN_BLOCKS: tl.constexpr = (COLUMNS + TILE.columns - 1) // TILE.columns
    row_block, first_column = tl.program_id(0) // COLUMN_BLOCKS, tl.program_id(0) % COLUMN_BLOCKS * TILE.columns
    row = row_block * TILE.rows + tl.arange(0, TILE.rows)
    tile_arguments = row_block * TILE.rows, first_column, positions
    slice_arguments = row, first_column, positions, origin, operands

    # The epilogue takes a slice of the columns at a time, so that its operands fit the registers.
    ENTRIES: tl.constexpr = TILE.rows * TILE.columns // (32 * TILE.warps)
    SLICES: tl.constexpr = max(1, ENTRIES // TILE.finished_at_once)
    # Where they fit beside the products, it loads a slice's operands ahead: the first ones before the main loop.
    INPUT_COUNT: tl.constexpr = FORM.terms + (1 if FORM.finish == GATE else 0) + (1 if FORM.varies else 0)
    INPUT_REGISTERS: tl.constexpr = INPUT_COUNT * min(ENTRIES * TILE.strip, 2 * TILE.finished_at_once)
    PRELOADS: tl.constexpr = ARITHMETIC.reads_copy and ENTRIES * TILE.strip + INPUT_REGISTERS <= 128

    await_inputs(OVERLAP)
    if ARITHMETIC.reads_copy:
        uses_copy, inverse_weight_scale = is_copy_accurate(copies), tl.load(copies.weight_range)
    if PRELOADS:
        scale = load_scales(row, positions, copies)
        next_inputs = _load_slice_inputs(*slice_arguments, 0, SLICES, CELL, FORM, TILE)

    if ARITHMETIC.reads_copy:
        if not uses_copy:
            products = multiply_windows(source, packed, *tile_arguments, WINDOW, CELL, TILE, ARITHMETIC)
        elif TILE.box_width > 0:
            products = multiply_boxes(half_source, half_packed, *tile_arguments, WINDOW, CELL, TILE)
        else:
            products = multiply_windows(half_source, half_packed, *tile_arguments, WINDOW, CELL, TILE, ARITHMETIC)
    else:
        products = multiply_windows(source, packed, *tile_arguments, WINDOW, CELL, TILE, ARITHMETIC)

    if not PRELOADS and (ARITHMETIC.reads_copy or ARITHMETIC.writes_copy):
        scale = load_scales(row, positions, copies)
    if ARITHMETIC.reads_copy:
        inverse_scale = tl.where(uses_copy, invert_scale(scale) * inverse_weight_scale, 1.0)
    peaks = tl.zeros((TILE.rows,), tl.float32)
    slices: tl.tuple = ()
    for position in tl.static_range(TILE.strip):
        slices += _slice_columns(products[position], SLICES)
    for index in tl.static_range(len(slices)):
        inputs = next_inputs if PRELOADS else _load_slice_inputs(*slice_arguments, index, SLICES, CELL, FORM, TILE)
        if PRELOADS and index + 1 < len(slices):
            next_inputs = _load_slice_inputs(*slice_arguments, index + 1, SLICES, CELL, FORM, TILE)
        product = slices[index] * inverse_scale if ARITHMETIC.reads_copy else slices[index]
        value = finish(product, inputs, row_block * TILE.strip + index // SLICES, operands, FORM, COLUMNS)
        if ARITHMETIC.writes_copy:
            peaks = tl.maximum(peaks, store_copy(value * scale, inputs[0], inputs[1], copies))
    if ARITHMETIC.writes_copy:
        record_range(peaks, copies)


@triton.jit
def _load_slice_inputs(
    row: tl.tensor,
    first_column: tl.tensor,
    positions: Positions,
    origin: tl.tuple,
    operands: Operands,
    INDEX: tl.constexpr,
    SLICES: tl.constexpr,
    CELL: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The epilogue's inputs for one slice. `INDEX` counts `SLICES` slices for each position of a strip."""
    column = first_column + INDEX % SLICES * (TILE.columns // SLICES) + tl.arange(0, TILE.columns // SLICES)
    pixel, inside = _compute_output_coordinates(
        row, INDEX // SLICES, column, positions, origin, operands, CELL, TILE.strip
    )
    return load_inputs(pixel, column, inside, operands, FORM, CELL.channels)


@triton.jit
def _slice_columns(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    if COUNT == 1:
        # This changes no value. It hides the tensor cores' layout from the compiler, which then converts the
        # product to the layout of the epilogue's loads, and not each of those to the product's.
        return (tl.sum(tile.reshape(tile.shape[0], tile.shape[1], 1), 2),)
    else:
        left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        return _slice_columns(left, COUNT // 2) + _slice_columns(right, COUNT // 2)


@triton.jit
def _compute_output_coordinates(
    row: tl.tensor,
    POSITION: tl.constexpr,
    column: tl.tensor,
    positions: Positions,
    origin: tl.tuple,
    operands: Operands,
    CELL: tl.constexpr,
    STRIP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pixel of the result that each entry of the product belongs to, and whether there is one."""
    inside = (row < positions.total)[:, None] & (column < CELL.height * CELL.width * CELL.channels)[None, :]
    if CELL.height * CELL.width * STRIP == 1:
        pixel = tl.minimum(row, positions.total - 1)[:, None]
    else:
        sample, down, across = locate(row[:, None], positions)
        y, x = down * CELL.height + origin[0], (across * STRIP + POSITION) * CELL.width + origin[1]
        if CELL.height * CELL.width > 1:
            y += (column // (CELL.width * CELL.channels))[None, :]
            x += (column // CELL.channels % CELL.width)[None, :]
        exists = (row < positions.total)[:, None] & (y >= 0) & (y < operands.out_height)
        exists &= (x >= 0) & (x < operands.out_width)
        pixel = tl.where(exists, (sample * operands.out_height + y) * operands.out_width + x, 0)
        inside &= exists
    return pixel, inside
