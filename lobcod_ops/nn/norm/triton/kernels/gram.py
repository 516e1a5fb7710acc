"""From a weight to the Gram matrix of each frequency, by way of the weight's autocorrelation.

A Hermitian matrix is stored as one real matrix, the sum of its symmetric real part and its antisymmetric imaginary
part. That sum is the Hartley transform of the autocorrelation.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.arithmetic import add_split_product, truncate
from lobcod_ops.backends.triton.kernels.control import span
from lobcod_ops.nn.norm.triton import schedule

BLOCK = tl.constexpr(schedule.ELEMENTWISE_BLOCK)
GRAM_BLOCK = tl.constexpr(schedule.GRAM_BLOCK)


@triton.jit
def locate_element(row: tl.tensor, column: tl.tensor, tap: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offset in one weight of an element of a tap's matrix, and whether the weight has that element."""
    atom = row if W.rows_are_atoms else column
    phase = column if W.rows_are_atoms else row
    y = tap // W.taps_x * W.stride_y + phase // W.stride_x % W.stride_y
    x = tap % W.taps_x * W.stride_x + phase % W.stride_x
    offset = ((atom * W.channels + phase // (W.stride_y * W.stride_x)) * W.kernel_y + y) * W.kernel_x + x
    return offset, (row < W.row_count) & (column < W.order) & (y < W.kernel_y) & (x < W.kernel_x)


@triton.jit
def compute_turns(index_y: tl.tensor, index_x: tl.tensor, y: tl.tensor, x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """`frequency · (y, x) / 2π`, reduced exactly."""
    return (index_y * y % W.grid_y).to(tl.float32) / W.grid_y + (index_x * x % W.grid_x).to(tl.float32) / W.grid_x


@triton.jit
def compute_sine(turns: tl.tensor) -> tl.tensor:
    """`sin(2π · turns)` to 2e-7. `tl.sin` inlines a long range reduction that needs local memory."""
    turns -= tl.floor(turns + 0.25)
    angle = 6.283185307179586 * tl.where(turns > 0.25, 0.5 - turns, turns)
    square = angle * angle
    series = 1 / 120 + square * (-1 / 5040 + square * (1 / 362880 - square * (1 / 39916800)))
    return angle * (1 + square * (-1 / 6 + square * series))


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    right_high = truncate(right)
    return add_split_product(total, left, right_high, right - right_high)


@triton.jit
def pack_weight(program: tl.tensor, weight: tl.tensor, workspace: tl.tensor, W: tl.constexpr) -> None:
    """Copy the weight to (stack, order, taps, rows) in float32."""
    index = program * BLOCK + tl.arange(0, BLOCK)
    line, is_inside = index // W.row_count, index < W.stack * W.packed_size
    offset, exists = locate_element(index % W.row_count, line // W.tap_count % W.order, line % W.tap_count, W)
    values = tl.load(weight + index // W.packed_size * W.size + offset, exists & is_inside, 0.0)
    tl.store(workspace + W.packed + index, values.to(tl.float32), is_inside)


@triton.jit
def correlate_taps(program: tl.tensor, workspace: tl.tensor, W: tl.constexpr) -> None:
    """One tile of the autocorrelation at one lag. The opposite lag has its transpose."""
    TILES: tl.constexpr = W.correlation_tiles
    DEPTH: tl.constexpr = W.tap_count * W.row_count
    left = program % TILES * W.correlation_block + tl.arange(0, W.correlation_block)
    right = program // TILES % TILES * W.correlation_block + tl.arange(0, W.correlation_block)
    entry = program // (TILES * TILES) % W.stack
    lag = program // (TILES * TILES * W.stack) + W.lag_count // 2
    lag_y, lag_x = lag // (2 * W.taps_x - 1) - (W.taps_y - 1), lag % (2 * W.taps_x - 1) - (W.taps_x - 1)
    packed, end = workspace + W.packed + entry * W.packed_size, (W.taps_y - lag_y) * (W.taps_x * W.row_count)
    shifted = packed + (lag_y * W.taps_x + lag_x) * W.row_count

    if W.correlation_block >= 16:
        total = tl.zeros((W.correlation_block, W.correlation_block), tl.float32)
    else:
        total = tl.zeros((W.correlation_block, W.correlation_block, W.depth_block), tl.float32)
    for start in span(0, end, W.depth_block):
        depth = start + tl.arange(0, W.depth_block)
        shifted_x = depth // W.row_count % W.taps_x + lag_x
        overlaps = ((depth < end) & (shifted_x >= 0) & (shifted_x < W.taps_x))[None, :]
        first = tl.load(packed + left[:, None] * DEPTH + depth[None, :], overlaps & (left < W.order)[:, None], 0.0)
        second = tl.load(shifted + right[:, None] * DEPTH + depth[None, :], overlaps & (right < W.order)[:, None], 0.0)
        if W.correlation_block >= 16:
            total = _add_product(total, first, tl.trans(second))
        else:
            total += first[:, None, :] * second[None, :, :]
    tile = total if W.correlation_block >= 16 else tl.sum(total, 2)

    LAG_STRIDE: tl.constexpr = W.stack * W.order * W.order
    matrix = workspace + W.correlation + entry * (W.order * W.order)
    is_inside = (left < W.order)[:, None] & (right < W.order)[None, :]
    tl.store(matrix + lag * LAG_STRIDE + left[:, None] * W.order + right[None, :], tile, is_inside)
    if lag != W.lag_count // 2:
        opposite = matrix + (W.lag_count - 1 - lag) * LAG_STRIDE
        tl.store(opposite + right[None, :] * W.order + left[:, None], tile, is_inside)


@triton.jit
def _form_grams(
    workspace: tl.tensor, slot: tl.tensor, index_y: tl.tensor, index_x: tl.tensor, column: tl.tensor,
    has_column: tl.tensor, W: tl.constexpr, E: tl.constexpr,
) -> None:  # fmt: skip
    """Store these columns of the stack's flattened Gram matrices, at the frequencies `(index_y, index_x)`."""
    total = tl.zeros((GRAM_BLOCK, GRAM_BLOCK), tl.float32)
    for start in range(0, W.lag_count, 16):
        lag = start + tl.arange(0, 16)
        lag_y, lag_x = lag // (2 * W.taps_x - 1) - (W.taps_y - 1), lag % (2 * W.taps_x - 1) - (W.taps_x - 1)
        turns = compute_turns(index_y[:, None], index_x[:, None], lag_y[None, :], lag_x[None, :], W)
        offset = lag[:, None] * (W.stack * W.order * W.order) + column[None, :]
        values = tl.load(workspace + W.correlation + offset, (lag < W.lag_count)[:, None] & has_column[None, :], 0.0)
        total = _add_product(total, 1.4142135623730951 * compute_sine(turns + 0.125), values)
    target = workspace + E.gram + slot[:, None] * E.frequency_stride + column[None, :] * E.column_stride
    tl.store(target, total, (slot < E.count)[:, None] & has_column[None, :])


@triton.jit
def _locate_scanned(slot: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return slot // W.scan_count_x * W.scan_stride, slot % W.scan_count_x * W.scan_stride


@triton.jit
def form_scanned_grams(program: tl.tensor, workspace: tl.tensor, W: tl.constexpr) -> None:
    SLOT_BLOCKS: tl.constexpr = (W.scan.count + GRAM_BLOCK - 1) // GRAM_BLOCK
    slot = program % SLOT_BLOCKS * GRAM_BLOCK + tl.arange(0, GRAM_BLOCK)
    column = program // SLOT_BLOCKS * GRAM_BLOCK + tl.arange(0, GRAM_BLOCK)
    index_y, index_x = _locate_scanned(slot, W)
    _form_grams(workspace, slot, index_y, index_x, column, column < W.stack * W.order * W.order, W, W.scan)


@triton.jit
def form_refined_grams(program: tl.tensor, workspace: tl.tensor, W: tl.constexpr) -> None:
    """Select the scan's best frequencies, and form the Gram matrices of their neighbours."""
    entry, column_block = program % W.stack, program // W.stack
    # A key is a score's bits above its slot. Past `selection_block` slots, each lane offers only its best.
    keys = tl.zeros((W.selection_block,), tl.int64)
    for start in range(0, W.scan.count, W.selection_block):
        scanned = start + tl.arange(0, W.selection_block)
        is_scanned = scanned < W.scan.count
        score = tl.load(workspace + W.scan.eigenvalues + entry * W.scan.count + scanned, is_scanned, 0.0)
        bits = score.to(tl.int32, bitcast=True).to(tl.int64)
        keys = tl.maximum(keys, tl.where(is_scanned, (bits << 32) + scanned, 0))

    slot = tl.arange(0, GRAM_BLOCK)
    centre = tl.zeros((GRAM_BLOCK,), tl.int32)
    for rank in range(W.candidate_count):
        best = tl.max(keys)
        keys = tl.where(keys == best, 0, keys)
        centre = tl.where(slot // (W.neighbours_y * W.neighbours_x) == rank, best.to(tl.int32), centre)
    index_y, index_x = _locate_scanned(centre, W)
    index_y = (index_y + slot // W.neighbours_x % W.neighbours_y + (W.grid_y - W.neighbours_y // 2)) % W.grid_y
    index_x = (index_x + slot % W.neighbours_x + (W.grid_x - W.neighbours_x // 2)) % W.grid_x
    if column_block == 0:
        candidates = workspace + W.candidates + entry * (2 * GRAM_BLOCK) + slot
        tl.store(candidates, index_y.to(tl.float32))
        tl.store(candidates + GRAM_BLOCK, index_x.to(tl.float32))
    element = column_block * GRAM_BLOCK + tl.arange(0, GRAM_BLOCK)
    column = entry * (W.order * W.order) + element
    _form_grams(workspace, slot, index_y, index_x, column, element < W.order * W.order, W, W.refine)
