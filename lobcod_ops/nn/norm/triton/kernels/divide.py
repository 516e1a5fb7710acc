"""The division of a weight by its norm, the sigmoid of a step size, and their backward."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from lobcod_ops.nn import frequencies
from lobcod_ops.nn.norm.triton.kernels.gram import (
    BLOCK,
    GRAM_BLOCK,
    compute_sine,
    compute_turns,
    locate_element,
)
from lobcod_ops.nn.norm.triton.kernels.lanczos import compute_eigenvector, load_trace

MIN_NORM = tl.constexpr(frequencies.MIN_NORM)


@triton.jit
def _rotate_vector(
    real: tl.tensor, imag: tl.tensor, index_y: tl.tensor, index_x: tl.tensor, tap: tl.tensor, W: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`vector · exp(i · frequency · tap)`, as (1, order, taps)."""
    turns = compute_turns(index_y, index_x, tap // W.taps_x, tap % W.taps_x, W)
    cosine, sine = compute_sine(turns + 0.25), compute_sine(turns)
    real, imag = real[None, :, :], imag[None, :, :]
    return real * cosine - imag * sine, real * sine + imag * cosine


@triton.jit
def divide_weight(
    program: tl.tensor, weight: tl.tensor, atoms: tl.tensor, saved: tl.tensor, workspace: tl.tensor, W: tl.constexpr
) -> None:
    """Store some rows of `weight / norm` and of the norm's gradient, at the best of the refined frequencies."""
    entry, row_block = program % W.stack, program // W.stack
    slots = tl.arange(0, GRAM_BLOCK)
    candidates = workspace + W.candidates + entry * (2 * GRAM_BLOCK)
    eigenvalues = workspace + W.refine.eigenvalues + entry * W.refine.count
    scores = tl.load(eigenvalues + slots, slots < W.refine.count, 0.0)
    slot = tl.max(tl.where((scores == tl.max(scores)) & (slots < W.refine.count), slots, 0))
    index_y, index_x = tl.load(candidates + slot).to(tl.int32), tl.load(candidates + GRAM_BLOCK + slot).to(tl.int32)
    eigenvalue = tl.load(eigenvalues + slot)
    real, imag = compute_eigenvector(workspace, entry, slot, eigenvalue, W, W.refine)
    norm = tl.sqrt_rn(eigenvalue * load_trace(workspace, entry, W))
    norm = tl.where(norm < MIN_NORM, MIN_NORM, norm)
    if row_block == 0:
        tl.store(saved + W.norm + entry, norm)
        tl.store(saved + W.frequency + 2 * entry, index_y.to(tl.float32))
        tl.store(saved + W.frequency + 2 * entry + 1, index_x.to(tl.float32))

    row = (row_block * W.row_block + tl.arange(0, W.row_block))[:, None, None]
    column, taps = tl.arange(0, W.order_block)[None, :, None], tl.arange(0, W.tap_block)[None, None, :]
    terms_real = tl.zeros((W.row_block, W.order_block, W.tap_block), tl.float32)
    terms_imag = tl.zeros_like(terms_real)
    for start in range(0, W.tap_count, W.tap_block):
        offset, exists = locate_element(row, column, start + taps, W)
        values = tl.load(weight + entry * W.size + offset, exists, 0.0).to(tl.float32) / norm
        tl.store(atoms + entry * W.size + offset, values, exists)
        rotated_real, rotated_imag = _rotate_vector(real, imag, index_y, index_x, start + taps, W)
        terms_real += values * rotated_real
        terms_imag += values * rotated_imag
    # The left singular vector.
    left_real = tl.sum(tl.sum(terms_real, 2), 1)[:, None, None]
    left_imag = tl.sum(tl.sum(terms_imag, 2), 1)[:, None, None]
    for start in range(0, W.tap_count, W.tap_block):
        offset, exists = locate_element(row, column, start + taps, W)
        rotated_real, rotated_imag = _rotate_vector(real, imag, index_y, index_x, start + taps, W)
        gradient = left_real * rotated_real + left_imag * rotated_imag
        tl.store(saved + W.gradient + entry * W.size + offset, gradient, exists)


@triton.jit
def _locate_block(program: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    index = program % W.grad_block_count * BLOCK + tl.arange(0, BLOCK)
    return program // W.grad_block_count * W.size + index, index < W.size


@triton.jit
def reduce_grad(program: tl.tensor, weight: tl.tensor, grad: tl.tensor, sums: tl.tensor, W: tl.constexpr) -> None:
    offset, is_inside = _locate_block(program, W)
    values = tl.load(weight + offset, is_inside, 0.0).to(tl.float32)
    tl.store(sums + program, tl.sum(values * tl.load(grad + offset, is_inside, 0.0).to(tl.float32)))


@triton.jit
def divide_grad(
    program: tl.tensor, grad: tl.tensor, weight_grad: tl.tensor, saved: tl.tensor, sums: tl.tensor, W: tl.constexpr
) -> None:
    """`(grad − gradient · ⟨grad, weight⟩ / norm) / norm`."""
    entry, blocks = program // W.grad_block_count, tl.arange(0, W.partial_sum_block)
    offset, is_inside = _locate_block(program, W)
    norm = tl.load(saved + W.norm + entry)
    projection = tl.sum(tl.load(sums + entry * W.grad_block_count + blocks, blocks < W.grad_block_count, 0.0)) / norm
    gradient = tl.load(saved + W.gradient + offset, is_inside, 0.0)
    values = tl.load(grad + offset, is_inside, 0.0).to(tl.float32)
    tl.store(weight_grad + offset, (values - gradient * projection) / norm, is_inside)


@triton.jit
def apply_sigmoid(program: tl.tensor, logit: tl.tensor, grad: tl.tensor, result: tl.tensor, L: tl.constexpr) -> None:
    """`bound · sigmoid(logit)`, or with `grad` its backward."""
    index = program * BLOCK + tl.arange(0, BLOCK)
    sigmoid = tl.sigmoid(tl.load(logit + index, index < L.size, 0.0).to(tl.float32))
    values = L.bound * sigmoid
    if grad is not None:
        values *= (1 - sigmoid) * tl.load(grad + index, index < L.size, 0.0).to(tl.float32)
    tl.store(result + index, values, index < L.size)
