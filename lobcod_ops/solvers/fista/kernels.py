"""Triton kernels for the element-wise work, the reductions and the step-size control of `iteration`.

A program takes one block of one sample. Sums go through one partial sum for each block, so their order is fixed.
"""

# mypy: allow-untyped-decorators

from typing import Any

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import span
from lobcod_ops.solvers.fista.iteration import STEP_GROWTH, STEP_SAFETY_FACTOR

BLOCK = tl.constexpr(2048)
_STEP_GROWTH = tl.constexpr(STEP_GROWTH)
_STEP_SAFETY_FACTOR = tl.constexpr(STEP_SAFETY_FACTOR)


def launch(kernel: Any, program_count: int, *arguments: object, **options: int) -> None:
    kernel[(program_count,)](*arguments, enable_fp_fusion=True, **options)


@triton.jit
def _locate_block(sample_size: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's sample, its elements' offsets in the batch, and which of them lie within the sample."""
    block_count = tl.cdiv(sample_size, BLOCK)
    sample = (tl.program_id(0) // block_count).to(tl.int64)
    index = (tl.program_id(0) % block_count).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return sample, sample * sample_size + index, index < sample_size


@triton.jit
def load_momentum(steps_since_restart: tl.tensor) -> tl.tensor:
    steps = tl.load(steps_since_restart).to(tl.float32)
    return tl.maximum(steps - 1, 0.0) / (steps + 2)


@triton.jit
def shrink(value: tl.tensor, threshold: tl.tensor, NONNEGATIVE: tl.constexpr) -> tl.tensor:
    result = tl.where(value <= threshold, 0.0, value - threshold)
    return result if NONNEGATIVE else tl.where(value < -threshold, value + threshold, result)


@triton.jit
def compute_candidate(
    update: tl.tensor,
    code: tl.tensor,
    previous_code: tl.tensor,
    momentum: tl.tensor,
    threshold: tl.tensor,
    NONNEGATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The candidate code, the terms of its step's squared norm, and those of the restart criterion."""
    extrapolated = code + momentum * (code - previous_code)
    candidate = shrink(extrapolated + update, threshold, NONNEGATIVE)
    negative_step = extrapolated - candidate
    return candidate, negative_step * negative_step, negative_step * (candidate - code)


@triton.jit
def _sum_partials(partials: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float64)
    for start in span(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        total += tl.load(partials + index, index < count, 0.0).to(tl.float64)
    return tl.sum(total)


@triton.jit
def extrapolate_residual(
    residual: tl.tensor,
    previous_residual: tl.tensor,
    importance: tl.tensor,
    steps_since_restart: tl.tensor,
    extrapolated: tl.tensor,
    weighted: tl.tensor,
    sample_size: tl.tensor,
) -> None:
    """`importance` may be None, and then `weighted` is not written."""
    sample, offset, in_bounds = _locate_block(sample_size)
    value = tl.load(residual + offset, in_bounds)
    value += load_momentum(steps_since_restart + sample) * (value - tl.load(previous_residual + offset, in_bounds))
    tl.store(extrapolated + offset, value, in_bounds)
    if importance is not None:
        tl.store(weighted + offset, value * tl.load(importance + offset, in_bounds), in_bounds)


@triton.jit
def update_code(
    correlation: tl.tensor,
    code: tl.tensor,
    previous_code: tl.tensor,
    lam: tl.tensor,
    step_size: tl.tensor,
    steps_since_restart: tl.tensor,
    partials: tl.tensor,
    sample_size: tl.tensor,
    NONNEGATIVE: tl.constexpr,
) -> None:
    """Overwrites `correlation` with the candidate code. `partials`, (2, programs), gets `compute_candidate`'s sums."""
    sample, offset, in_bounds = _locate_block(sample_size)
    current, previous = tl.load(code + offset, in_bounds, 0.0), tl.load(previous_code + offset, in_bounds, 0.0)
    step, momentum = tl.load(step_size + sample), load_momentum(steps_since_restart + sample)
    threshold = (step * tl.load(lam + sample)).to(tl.float32)
    update = step.to(tl.float32) * tl.load(correlation + offset, in_bounds, 0.0)
    candidate, squares, products = compute_candidate(update, current, previous, momentum, threshold, NONNEGATIVE)
    tl.store(correlation + offset, candidate, in_bounds)
    tl.store(partials + tl.program_id(0), tl.sum(squares))
    tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.sum(products))


@triton.jit
def measure_residual_change(
    residual: tl.tensor, extrapolated: tl.tensor, importance: tl.tensor, energies: tl.tensor, sample_size: tl.tensor
) -> None:
    _, offset, in_bounds = _locate_block(sample_size)
    change = tl.load(residual + offset, in_bounds, 0.0) - tl.load(extrapolated + offset, in_bounds, 0.0)
    weighted = change
    if importance is not None:
        weighted *= tl.load(importance + offset, in_bounds, 0.0)
    tl.store(energies + tl.program_id(0), tl.sum(weighted * change))


@triton.jit(do_not_specialize=["code_block_count", "signal_block_count"])
def update_step_size(
    code_partials: tl.tensor,
    residual_energies: tl.tensor,
    step_size: tl.tensor,
    min_step_size: tl.tensor,
    steps_since_restart: tl.tensor,
    rejected: tl.tensor,
    code_block_count: tl.tensor,
    signal_block_count: tl.tensor,
) -> None:
    """One program for each sample."""
    sample = tl.program_id(0).to(tl.int64)
    step, min_step = tl.load(step_size + sample), tl.load(min_step_size + sample)
    steps = tl.load(steps_since_restart + sample)
    step_energy = _sum_partials(code_partials + sample * code_block_count, code_block_count)
    max_step = step_energy / _sum_partials(residual_energies + sample * signal_block_count, signal_block_count)
    must_restart = _sum_partials(code_partials + (tl.num_programs(0) + sample) * code_block_count, code_block_count) > 0
    is_rejected = (step > max_step) & (step > min_step)
    next_step = tl.where(max_step < float("inf"), tl.minimum(step * _STEP_GROWTH, max_step * _STEP_SAFETY_FACTOR), step)
    tl.debug_barrier()  # Every thread has read the scalars that one thread overwrites.
    tl.store(step_size + sample, tl.maximum(next_step, min_step))
    tl.store(steps_since_restart + sample, tl.where(is_rejected, steps, tl.where(must_restart, 0.0, steps + 1)))
    tl.store(rejected + sample, is_rejected.to(tl.int32))


@triton.jit
def roll_back(
    rejected: tl.tensor, candidate: tl.tensor, current: tl.tensor, previous: tl.tensor, sample_size: tl.tensor
) -> None:
    sample, offset, in_bounds = _locate_block(sample_size)
    if tl.load(rejected + sample) != 0:
        tl.store(candidate + offset, tl.load(current + offset, in_bounds), in_bounds)
        tl.store(current + offset, tl.load(previous + offset, in_bounds), in_bounds)
