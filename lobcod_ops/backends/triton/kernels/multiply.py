"""The main loop of `convolve`: a tile of the windows of a source times a packed weight."""

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.arithmetic import FLOAT32, add_shifted_products, add_split_product, nudge
from lobcod_ops.backends.triton.kernels.control import span
from lobcod_ops.backends.triton.kernels.window import Positions, corners, load_windows, locate


@triton.jit
def multiply_windows(
    source: tl.tensor,
    packed: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    positions: Positions,
    WINDOW: tl.constexpr,
    CELL: tl.constexpr,
    TILE: tl.constexpr,
    ARITHMETIC: tl.constexpr,
) -> tl.tuple:
    """The product for each position of a strip. Their windows overlap, so a loaded block serves several of them."""
    IS_FLOAT32: tl.constexpr = source.dtype.element_ty == tl.float32
    PADDING: tl.constexpr = TILE.depth * TILE.half_depth_factor
    DEPTH: tl.constexpr = TILE.depth if IS_FLOAT32 else PADDING
    LENGTH: tl.constexpr = (WINDOW.height * WINDOW.width * WINDOW.pitch + PADDING - 1) // PADDING * PADDING
    COLUMN_BLOCKS: tl.constexpr = (CELL.height * CELL.width * CELL.channels + TILE.columns - 1) // TILE.columns
    # An iteration takes TAPS taps of one row of the window, `step_across` apart.
    TAPS: tl.constexpr = WINDOW.width // WINDOW.step_across if TILE.strip > 1 else 1
    ROW_ITERATIONS: tl.constexpr = WINDOW.width * WINDOW.pitch // (TAPS * DEPTH)
    weights = packed + (first_column + tl.arange(0, TILE.columns))[None, :] * LENGTH + tl.arange(0, DEPTH)[:, None]
    pixel, y, x = corners((first_row + tl.arange(0, TILE.rows))[:, None], positions, WINDOW, TILE.strip)

    products = (tl.zeros((TILE.rows, TILE.columns), tl.float32),) * TILE.strip
    for iteration in span(_count_unused_rows(first_column, CELL) * ROW_ITERATIONS, LENGTH // (TAPS * DEPTH)):
        entry = iteration * DEPTH
        if TAPS > 1:
            entry += iteration // ROW_ITERATIONS * ((TAPS - 1) * ROW_ITERATIONS * DEPTH)
        taps: tl.tuple = ()
        for tap in tl.static_range(TAPS):
            taps += (tl.load(weights + (entry + tap * WINDOW.step_across * WINDOW.pitch)),)
        for shift in tl.static_range(TILE.strip + TAPS - 1):
            corner = pixel + shift * WINDOW.step_across, y, x + shift * WINDOW.step_across
            windows = load_windows(source, corner, entry, tl.arange(0, DEPTH)[None, :], positions, WINDOW)
            if ARITHMETIC.precision == FLOAT32:
                low = tl.load(weights + (COLUMN_BLOCKS * TILE.columns * LENGTH + entry))
                products = (add_split_product(products[0], windows, taps[0], low),)
            else:
                windows = nudge(windows) if IS_FLOAT32 and ARITHMETIC.rounds_source else windows
                products = add_shifted_products(products, windows, taps, shift)
    return products


@triton.jit
def multiply_boxes(
    source: tl.tensor_descriptor,
    packed: tl.tensor_descriptor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    positions: Positions,
    WINDOW: tl.constexpr,
    CELL: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The same product by TMA, which fills the padding itself. The tile's rows are a box of adjacent windows."""
    DEPTH: tl.constexpr = TILE.depth * TILE.half_depth_factor
    ROW_LENGTH: tl.constexpr = WINDOW.width * WINDOW.pitch
    sample, down, across = locate(first_row, positions)
    product = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    for entry in span(_count_unused_rows(first_column, CELL) * ROW_LENGTH, WINDOW.height * ROW_LENGTH, DEPTH):
        y, x = down + positions.top + entry // ROW_LENGTH, across + positions.left + entry % ROW_LENGTH // WINDOW.pitch
        windows = source.load([sample, y, x, entry % WINDOW.pitch]).reshape(TILE.rows, DEPTH)
        product = tl.dot(windows, packed.load([first_column, entry]).T, product)
    return (product,)


@triton.jit
def _count_unused_rows(first_column: tl.tensor, CELL: tl.constexpr) -> tl.tensor:
    """In a synthesis the window's first row may reach only the early phases."""
    count = 0
    if CELL.kernel_height % CELL.height != 0:
        count = tl.where(first_column // (CELL.width * CELL.channels) < CELL.kernel_height % CELL.height, 0, 1)
    return count
