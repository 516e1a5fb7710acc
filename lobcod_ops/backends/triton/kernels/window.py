"""The implicit matrix behind every product: one row for each position, holding the window of the source there."""

from typing import NamedTuple

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import add_channel


class Window(NamedTuple):
    """What the compiler knows of a window. Its columns run over taps, row by row, and within a tap over channels."""

    depth: int
    """The source's channels."""
    pitch: int
    """The columns given to one tap: `depth`, or more so that no block straddles two taps."""
    height: int
    width: int
    step_down: int
    step_across: int


class Positions(NamedTuple):
    """Where the windows lie. These are run-time values, so a new input size compiles nothing."""

    total: int
    height: int
    width: int
    by_height: tuple[int, int]
    by_width: tuple[int, int]
    source_height: int
    source_width: int
    top: int
    left: int
    """The first window's corner in the source, negative in the padding."""


def reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier, as a signed 32-bit int, and the shift with which `divide` divides."""
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << 32) // divisor + 1
    return multiplier - (multiplier >> 31 << 32), shift


@triton.jit
def divide(value: tl.tensor, by: tl.tuple) -> tl.tensor:
    """Division of a non-negative int in three instructions, where a GPU's own takes about twenty."""
    unsigned = value.to(tl.uint32)
    return ((tl.umulhi(unsigned, by[0].to(tl.uint32)) + unsigned) >> by[1].to(tl.uint32)).to(tl.int32)


@triton.jit
def locate(row: tl.tensor, positions: Positions) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sample of each position, and how far down and across it lies."""
    line = divide(row, positions.by_width)
    sample = divide(line, positions.by_height)
    return sample, line - sample * positions.height, row - line * positions.width


@triton.jit
def corners(
    row: tl.tensor, positions: Positions, WINDOW: tl.constexpr, STRIP: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The source pixel, y and x of each strip's first corner. A row past the end lies below the source."""
    sample, down, across = locate(row, positions)
    y = tl.where(row < positions.total, down * WINDOW.step_down + positions.top, positions.source_height)
    x = across * (STRIP * WINDOW.step_across) + positions.left
    return (sample * positions.source_height + y) * positions.source_width + x, y, x


@triton.jit
def load_windows(
    source: tl.tensor,
    corner: tl.tuple,
    first_column: tl.tensor,
    columns: tl.tensor,
    positions: Positions,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """A block of the implicit matrix, zero in the padding. Even masked addresses stay within the source.

    `columns` counts from 0 along one axis of the block, and `corner` runs along the other.
    """
    COLUMNS: tl.constexpr = columns.numel.value
    pixel, y, x = corner
    if WINDOW.pitch % COLUMNS == 0:
        tap = first_column // WINDOW.pitch
        channel = tl.multiple_of(first_column % WINDOW.pitch, COLUMNS) + columns
    else:
        column = first_column + columns
        tap = column // WINDOW.pitch
        channel = column % WINDOW.pitch
    down, across = tap // WINDOW.width, tap % WINDOW.width
    # As unsigned ints, negative coordinates are too large, so one comparison tests both ends.
    inside = (y + down).to(tl.uint32) < tl.cast(positions.source_height, tl.uint32)
    inside &= (x + across).to(tl.uint32) < tl.cast(positions.source_width, tl.uint32)
    if WINDOW.pitch % COLUMNS != 0:
        inside &= down < WINDOW.height
    start = tl.where(inside, pixel + (down * positions.source_width + across), 0) * WINDOW.depth
    if WINDOW.pitch != WINDOW.depth:
        inside = inside & (channel < WINDOW.depth)
        channel %= WINDOW.depth
    offset = add_channel(start, channel, WINDOW.depth) if columns.shape[0] == 1 else start + channel
    return tl.load(source + offset, inside, 0.0)
