"""The weight gradient: the windows of a signal, transposed, times a code."""

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.arithmetic import (
    FLOAT32,
    HALF,
    TF32,
    add_shifted_products,
    add_split_product,
    nudge,
    round_to_tf32,
)
from lobcod_ops.backends.triton.kernels.control import add_channel, await_inputs, span
from lobcod_ops.backends.triton.kernels.window import Positions, corners, load_windows


@triton.jit
def correlate(
    signals: tl.tuple,
    codes: tl.tuple,
    gains: tl.tuple,
    sums: tl.tensor,
    positions: Positions,
    share: tl.tensor,
    WINDOW: tl.constexpr,
    ATOMS: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One tile of (patch, atoms), summed over `share` positions of one pair. The grid is (tiles, shares, pairs).

    A step of the sum is a strip of `TILE.strip` adjacent needles, and a program keeps a tile for each of `TILE.taps`
    taps, `step_across` apart. Each program writes a sum of its own, so that the order of the additions is fixed.
    """
    PATCH: tl.constexpr = WINDOW.height * WINDOW.width * WINDOW.depth
    ATOM_BLOCKS: tl.constexpr = (ATOMS + TILE.columns - 1) // TILE.columns
    signal, code, gain = signals[0], codes[0], gains[0]
    for pair in tl.static_range(1, len(signals)):
        if tl.program_id(2) == pair:
            signal, code, gain = signals[pair], codes[pair], gains[pair]
    TAP_DISTANCE: tl.constexpr = WINDOW.step_across * WINDOW.depth
    first_entry = tl.program_id(0) // ATOM_BLOCKS * TILE.rows
    if TILE.taps > 1:
        first_entry += first_entry // TAP_DISTANCE * ((TILE.taps - 1) * TAP_DISTANCE)
    first_atom = tl.program_id(0) % ATOM_BLOCKS * TILE.columns
    start = tl.program_id(1) * share

    # Tensor cores want a 32-bit code tile transposed in shared memory. Taking its rows and atoms in a shuffled order
    # gives each thread a whole 4×4 block, which it stores in four wide writes with no bank conflict.
    RUN: tl.constexpr = 4 if PRECISION != HALF and ATOMS % 4 == 0 else 1
    if ATOMS % 4 == 0:
        down, across = tl.arange(0, TILE.depth)[:, None], tl.arange(0, TILE.columns)[None, :]
    else:  # Given narrow loads of a 2-D tile, the compiler would stage it column by column, all in one bank.
        flat = tl.arange(0, TILE.depth * TILE.columns)
        down, across = flat // TILE.columns, flat % TILE.columns
    shuffled = down % (TILE.depth // RUN) * RUN + down // (TILE.depth // RUN)

    await_inputs(OVERLAP)
    totals = (tl.zeros((TILE.rows, TILE.columns), tl.float32),) * TILE.taps
    for first in span(start, tl.minimum(start + share, positions.total), TILE.depth):
        pixel, y, x = corners(first + tl.arange(0, TILE.depth)[None, :], positions, WINDOW, TILE.strip)
        windows: tl.tuple = ()
        for shift in tl.static_range(TILE.strip + TILE.taps - 1):
            corner = pixel + shift * WINDOW.step_across, y, x + shift * WINDOW.step_across
            windows += (load_windows(signal, corner, first_entry, tl.arange(0, TILE.rows)[:, None], positions, WINDOW),)
        row = first + shuffled
        offset = tl.minimum(row, positions.total - 1) * (TILE.strip * ATOMS) + (first_atom + across) % ATOMS
        needles: tl.tuple = ()
        for position in tl.static_range(TILE.strip):
            block = tl.load(code + (offset + position * ATOMS), row < positions.total, 0.0)
            if RUN > 1:
                block = block.reshape(RUN, TILE.depth // RUN, TILE.columns // RUN, RUN).permute(1, 0, 3, 2)
            block = block.reshape(TILE.depth, TILE.columns)
            needles += (nudge(block) if PRECISION == TF32 else block,)
        for shift in tl.static_range(len(windows)):
            if PRECISION == FLOAT32:
                high = round_to_tf32(needles[0])
                totals = (add_split_product(totals[0], windows[0], high, needles[0] - high),)
            else:
                left = nudge(windows[shift]) if PRECISION == TF32 else windows[shift]
                totals = add_shifted_products(totals, left, needles, shift)

    atom = (first_atom + tl.arange(0, TILE.columns))[None, :]
    own = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * (PATCH * ATOMS)
    for tap in tl.static_range(TILE.taps):
        total = (
            totals[tap].reshape(TILE.rows, RUN, TILE.columns // RUN).permute(0, 2, 1).reshape(TILE.rows, TILE.columns)
        )
        entry = (first_entry + tap * TAP_DISTANCE + tl.arange(0, TILE.rows))[:, None]
        offset = add_channel(entry % PATCH * ATOMS, atom % ATOMS, ATOMS)
        tl.store(own + offset, gain * total, (entry < PATCH) & (atom < ATOMS))
