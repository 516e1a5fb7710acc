"""Which frequencies the search for a spectral norm visits. Every implementation follows this plan.

The norm is the square root of the largest eigenvalue of a Gram matrix that depends on the frequency. The search scans a
grid of frequencies, and then solves the best candidates and their neighbours on a finer grid to full precision.
"""

import math
from typing import NamedTuple

from lobcod_ops.geometry import Pair, Shape
from lobcod_ops.nn.frequencies import COARSE_OVERSAMPLING, Frequencies

_MAX_EXHAUSTIVE_COST = 1 << 24
"""Roughly in multiply-adds, for one weight. Below it the scan covers the fine grid, which bounds the norm's error."""
_CANDIDATE_COUNT = 3
# After 20 Lanczos iterations, an eigenvalue 1.5% above all others has gained a factor of 50 over them.
_MAX_SCAN_ITERATIONS, _MAX_REFINE_ITERATIONS = 20, 40


class SearchPlan(NamedTuple):
    """A stack of weights and its search. A 1-D weight has width 1."""

    stack: int
    atoms: int
    channels: int
    kernel: Pair
    stride: Pair
    taps: Pair
    grid: Pair
    order: int
    """Of the Gram matrices: the smaller of the counts of atoms and of phases."""
    scan_stride: int
    scan_counts: Pair
    candidate_count: int
    neighbours: Pair
    """The frequencies around a candidate, itself included."""
    scan_iterations: int
    refine_iterations: int


def create_plan(shape: Shape, frequencies: Frequencies) -> SearchPlan:
    axes = len(frequencies.stride)
    if axes not in (1, 2) or len(shape) < axes + 2 or 0 in shape:  # The kernels trust the plan.
        raise ValueError(
            f"weight has shape {tuple(shape)}; expected atoms, channels and {axes} kernel axes, none empty"
        )
    *stack, atoms, channels = shape[:-axes]
    kernel, stride, taps, grid = (
        (values[0], values[1] if axes == 2 else 1)
        for values in (shape[-axes:], frequencies.stride, frequencies.taps, frequencies.grid)
    )
    order = min(atoms, channels * math.prod(stride))
    # In float32 the iteration may not have converged after `order` steps.
    scan_iterations = min(order + order // 2, _MAX_SCAN_ITERATIONS)
    lag_count = (2 * taps[0] - 1) * (2 * taps[1] - 1)
    is_exhaustive = math.prod(grid) * order**2 * (lag_count + 4 * scan_iterations) <= _MAX_EXHAUSTIVE_COST
    scan_stride = 1 if is_exhaustive or grid == (1, 1) else frequencies.oversampling // COARSE_OVERSAMPLING
    # A real weight has the same singular values at ω and −ω.
    scan_counts = (grid[0] // scan_stride // 2 + 1, math.ceil(grid[1] / scan_stride))
    return SearchPlan(
        math.prod(stack), atoms, channels, kernel, stride, taps, grid, order, scan_stride, scan_counts,
        1 if scan_stride == 1 else min(_CANDIDATE_COUNT, math.prod(scan_counts)),
        (min(scan_stride, grid[0]), min(scan_stride, grid[1])),
        scan_iterations, min(3 * order - 2, _MAX_REFINE_ITERATIONS),
    )  # fmt: skip
