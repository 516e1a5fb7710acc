"""Triton kernels for atoms of few values: the analysis, the update of the code and the synthesis in one pass.

The correlation stays in registers. Each needle's synthesis is stored as a patch, and `fold_patches` adds them up.
"""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.arithmetic import add_split_product
from lobcod_ops.solvers.fista.kernels import compute_candidate, load_momentum, shrink

NEEDLE_BLOCK = tl.constexpr(128)
ATOM_BLOCK = tl.constexpr(32)
PIXEL_BLOCK = tl.constexpr(256)


class Layer(NamedTuple):
    """The compile-time part of the geometry."""

    atoms: int
    channels: int
    kernel_y: int
    kernel_x: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int


class Sizes(NamedTuple):
    height: int
    width: int
    code_height: int
    code_width: int


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, weight: tl.tensor, PART_SIZE: tl.constexpr) -> tl.tensor:
    return add_split_product(total, left, tl.load(weight), tl.load(weight + PART_SIZE))


@triton.jit
def shrink_and_synthesize(
    signal: tl.tensor,
    weights: tl.tensor,
    lam: tl.tensor,
    state: tl.tuple,
    patches: tl.tensor,
    partials: tl.tensor,
    sizes: Sizes,
    LAYER: tl.constexpr,
    PATCH_BLOCK: tl.constexpr,
    NONNEGATIVE: tl.constexpr,
) -> None:
    """One block of a sample's needles.

    `weights` holds the high and the low TF32 part of the zero-padded (atoms, patch) matrix, then of its transpose.
    `patches` is (batch, patch, needles rounded up to a block). `partials` is (2, programs).

    With `state`, which is (new code, code, previous code, step size, steps since restart), this is FISTA's step, and
    the partials are those of `kernels.update_code`. With None, the code is `shrink(correlation, lam)` and is not
    stored, and the partials are its squared norm and its largest magnitude.
    """
    PATCH: tl.constexpr = LAYER.channels * LAYER.kernel_y * LAYER.kernel_x
    PADDED_ATOMS: tl.constexpr = (LAYER.atoms + ATOM_BLOCK - 1) // ATOM_BLOCK * ATOM_BLOCK
    PART_SIZE: tl.constexpr = PADDED_ATOMS * PATCH_BLOCK
    needle_count = sizes.code_height * sizes.code_width
    block_count = tl.cdiv(needle_count, NEEDLE_BLOCK)
    sample = tl.program_id(0) // block_count
    needle = tl.program_id(0) % block_count * NEEDLE_BLOCK + tl.arange(0, NEEDLE_BLOCK)
    tap, atom = tl.arange(0, PATCH_BLOCK), tl.arange(0, ATOM_BLOCK)
    is_needle, is_tap = (needle < needle_count)[:, None], (tap < PATCH)[None, :]

    y = (needle // sizes.code_width * LAYER.stride_y - LAYER.padding_y)[:, None]
    x = (needle % sizes.code_width * LAYER.stride_x - LAYER.padding_x)[:, None]
    y += (tap // (LAYER.channels * LAYER.kernel_x))[None, :]
    x += (tap // LAYER.channels % LAYER.kernel_x)[None, :]
    in_signal = is_needle & is_tap & (y >= 0) & (y < sizes.height) & (x >= 0) & (x < sizes.width)
    pixel = (sample * sizes.height + y) * sizes.width + x
    window = tl.load(signal + pixel * LAYER.channels + (tap % LAYER.channels)[None, :], in_signal, 0.0)

    if state is None:
        threshold = tl.load(lam + sample).to(tl.float32)
    else:
        new_code, code, previous_code, step_size, steps_since_restart = state
        threshold = (tl.load(step_size + sample) * tl.load(lam + sample)).to(tl.float32)
        step, momentum = tl.load(step_size + sample).to(tl.float32), load_momentum(steps_since_restart + sample)
    synthesis = tl.zeros((NEEDLE_BLOCK, PATCH_BLOCK), tl.float32)
    energy, statistic = tl.zeros((NEEDLE_BLOCK,), tl.float32), tl.zeros((NEEDLE_BLOCK,), tl.float32)
    for first_atom in range(0, PADDED_ATOMS, ATOM_BLOCK):
        atoms = first_atom + atom
        if state is not None:
            offset = (sample * needle_count + needle)[:, None] * LAYER.atoms + atoms[None, :]
            in_code = is_needle & (atoms < LAYER.atoms)[None, :]
            current, previous = tl.load(code + offset, in_code, 0.0), tl.load(previous_code + offset, in_code, 0.0)
        analysis_weight = weights + atoms[None, :] * PATCH_BLOCK + tap[:, None]
        correlation = _add_product(tl.zeros((NEEDLE_BLOCK, ATOM_BLOCK), tl.float32), window, analysis_weight, PART_SIZE)
        if state is None:
            candidate = shrink(correlation, threshold, NONNEGATIVE)
            energy += tl.sum(candidate * candidate, 1)
            statistic = tl.maximum(statistic, tl.max(tl.abs(candidate), 1))
        else:
            candidate, squares, products = compute_candidate(
                step * correlation, current, previous, momentum, threshold, NONNEGATIVE
            )
            tl.store(new_code + offset, candidate, in_code)
            energy += tl.sum(squares, 1)
            statistic += tl.sum(products, 1)
        synthesis_weight = weights + 2 * PART_SIZE + tap[None, :] * PADDED_ATOMS + atoms[:, None]
        synthesis = _add_product(synthesis, candidate, synthesis_weight, PART_SIZE)

    plane = (sample * PATCH + tap)[None, :] * (block_count * NEEDLE_BLOCK)
    tl.store(patches + plane + needle[:, None], synthesis, is_tap)
    tl.store(partials + tl.program_id(0), tl.sum(energy))
    total = tl.max(statistic) if state is None else tl.sum(statistic)
    tl.store(partials + tl.num_programs(0) + tl.program_id(0), total)


@triton.jit
def fold_patches(
    patches: tl.tensor, signal: tl.tensor, out: tl.tensor, element_count: tl.tensor, sizes: Sizes, LAYER: tl.constexpr
) -> None:
    """`signal` minus the synthesis, or the synthesis itself where `signal` is None."""
    TAPS_Y: tl.constexpr = (LAYER.kernel_y + LAYER.stride_y - 1) // LAYER.stride_y
    TAPS_X: tl.constexpr = (LAYER.kernel_x + LAYER.stride_x - 1) // LAYER.stride_x
    index = tl.program_id(0) * PIXEL_BLOCK + tl.arange(0, PIXEL_BLOCK)
    in_bounds, channel, pixel = index < element_count, index % LAYER.channels, index // LAYER.channels
    sample, y, x = pixel // (sizes.height * sizes.width), pixel // sizes.width % sizes.height, pixel % sizes.width
    y, x = y + LAYER.padding_y, x + LAYER.padding_x
    plane_size = tl.cdiv(sizes.code_height * sizes.code_width, NEEDLE_BLOCK) * NEEDLE_BLOCK
    total = tl.zeros((PIXEL_BLOCK,), tl.float32)
    for rows_back in tl.static_range(TAPS_Y):
        for columns_back in tl.static_range(TAPS_X):
            row, column = y // LAYER.stride_y - rows_back, x // LAYER.stride_x - columns_back
            tap_y, tap_x = y - row * LAYER.stride_y, x - column * LAYER.stride_x
            covers = in_bounds & (row >= 0) & (row < sizes.code_height) & (tap_y < LAYER.kernel_y)
            covers &= (column >= 0) & (column < sizes.code_width) & (tap_x < LAYER.kernel_x)
            plane = ((sample * LAYER.kernel_y + tap_y) * LAYER.kernel_x + tap_x) * LAYER.channels + channel
            total += tl.load(patches + plane * plane_size + row * sizes.code_width + column, covers, 0.0)
    if signal is not None:
        total = tl.load(signal + index, in_bounds) - total
    tl.store(out + index, total, in_bounds)
