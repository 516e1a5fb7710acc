"""FISTA's iteration in float32, with one pass over the code between the analysis and the synthesis."""

import functools

import torch
import triton
from torch import Tensor

from lobcod_ops.backends.base import Epilogue
from lobcod_ops.layout import channels_last
from lobcod_ops.solvers.fista import kernels, thin_layer
from lobcod_ops.solvers.fista.dual_bound import compute_dual_bound
from lobcod_ops.solvers.fista.iteration import State
from lobcod_ops.solvers.fista.kernels import launch
from lobcod_ops.solvers.problem import Problem


def run_fused_iterations(problem: Problem, state: State, count: int) -> State:
    """`iteration.run_iterations`, for a problem that has `kernels`. Overwrites `state`."""
    state = State._make([*map(channels_last, state[:4]), *state[4:]])
    importance = None if problem.importance is None else channels_last(problem.importance)
    is_thin = thin_layer.is_supported(problem)
    take_step = thin_layer.ThinLayer(problem).take_step if is_thin else functools.partial(_take_step, problem)
    batch, steps = problem.geometry.batch, state.steps_since_restart
    (code_grid, code_size), (signal_grid, size) = _get_grid(state.code), _get_grid(state.residual)

    energies, rejected = state.code.new_empty(signal_grid), state.code.new_empty(batch, dtype=torch.int32)
    extrapolated = torch.empty_like(state.residual)
    weighted = extrapolated if importance is None else torch.empty_like(extrapolated)
    for _ in range(count):
        residuals = state.residual, state.previous_residual
        launch(kernels.extrapolate_residual, signal_grid, *residuals, importance, steps, extrapolated, weighted, size)
        code, residual, partials = take_step(weighted, state)
        launch(kernels.measure_residual_change, signal_grid, residual, extrapolated, importance, energies, size)
        block_counts = partials.shape[2], signal_grid // batch
        launch(kernels.update_step_size, batch, partials, energies, *state[4:], rejected, *block_counts)
        launch(kernels.roll_back, code_grid, rejected, code, state.code, state.previous_code, code_size)
        launch(kernels.roll_back, signal_grid, rejected, residual, *residuals, size)
        state = State(code, state.code, residual, state.residual, *state[4:])
    return state


def compute_fused_dual_bound(problem: Problem, residual: Tensor, max_correlation: Tensor, repair_count: int) -> Tensor:
    if not thin_layer.is_supported(problem):
        return compute_dual_bound(problem, residual, max_correlation, repair_count)
    measure = thin_layer.ThinLayer(problem).measure_violation
    return compute_dual_bound(problem, residual, max_correlation, repair_count, measure)


def _take_step(problem: Problem, signal: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
    """The candidate code, its residual, and the partial sums of `kernels.update_code`, as (2, batch, blocks)."""
    assert problem.kernels is not None
    code = problem.kernels.analysis(signal, problem.weight, Epilogue())
    grid, size = _get_grid(code)
    partials = code.new_empty(2, len(code), grid // len(code))
    operands = state.code, state.previous_code, problem.lam, state.step_size, state.steps_since_restart
    launch(kernels.update_code, grid, code, *operands, partials, size, problem.nonnegative)
    return code, problem.residual(code), partials


def _get_grid(tensor: Tensor) -> tuple[int, int]:
    """The program count of an element-wise kernel, and the size of a sample."""
    sample_size = tensor.numel() // len(tensor)
    return len(tensor) * triton.cdiv(sample_size, kernels.BLOCK.value), sample_size
