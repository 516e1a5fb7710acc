"""FISTA's iteration in PyTorch operators. It never waits for a GPU.

Each sample's step size follows the curvature along its own moves. For a sparse code that is far below the squared
spectral norm, and a step that proves too long is rejected, so no estimate of the norm can make it diverge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops.solvers.problem import Problem

STEP_GROWTH = 1.1
STEP_SAFETY_FACTOR = 0.7


class State(NamedTuple):
    """A residual is linear in its code, so with both kept an iteration needs one analysis and one synthesis."""

    code: Tensor
    previous_code: Tensor
    residual: Tensor
    previous_residual: Tensor
    step_size: Tensor
    min_step_size: Tensor
    """Safe for any move. Without this floor, rounding noise near the optimum would pass for curvature."""
    steps_since_restart: Tensor


def create_state(problem: Problem, code: Tensor) -> State:
    """The state takes ownership of `code`."""
    g, residual = problem.geometry, problem.residual(code)
    max_atom_energy = problem.weight.square().sum((1, 2, 3)).max().clamp(min=1e-20).to(problem.lam.device)
    step_size = 1 / (max_atom_energy * problem.peak_importance().clamp(min=1e-10))
    min_step_size = step_size / (g.atoms * g.kernel[0] * g.kernel[1])
    return State(code, code.clone(), residual, residual.clone(), step_size, min_step_size, torch.zeros_like(step_size))


def run_iterations(problem: Problem, state: State, count: int) -> State:
    """May overwrite `state`."""
    for _ in range(count):
        state = _run_iteration(problem, state)
    return state


def _run_iteration(problem: Problem, state: State) -> State:
    step_size, steps = state.step_size, state.steps_since_restart
    momentum = problem.spread((steps - 1).clamp(min=0) / (steps + 2))
    extrapolated_code = torch.lerp(state.code, state.previous_code, -momentum)
    extrapolated_residual = torch.lerp(state.residual, state.previous_residual, -momentum)
    signal = problem.spread(step_size) * problem.weighted(extrapolated_residual)
    code = problem.shrunk_analysis(signal, step_size * problem.lam, extrapolated_code)
    residual = problem.residual(code)

    negative_step = extrapolated_code.sub_(code)
    max_step_size = problem.compute_squared_norm(negative_step) / problem.energy(residual - extrapolated_residual)
    is_rejected = (step_size > max_step_size) & (step_size > state.min_step_size)
    must_restart = problem.inner(negative_step, code - state.code) > 0
    _roll_back(is_rejected, code, state.code, state.previous_code)
    _roll_back(is_rejected, residual, state.residual, state.previous_residual)
    steps = torch.where(is_rejected, steps, torch.where(must_restart, 0, steps + 1))
    next_step_size = torch.minimum(STEP_GROWTH * step_size, STEP_SAFETY_FACTOR * max_step_size)
    step_size = torch.where(max_step_size.isfinite(), next_step_size, step_size).clamp(min=state.min_step_size)
    return State(code, state.code, residual, state.residual, step_size, state.min_step_size, steps)


def _roll_back(is_rejected: Tensor, candidate: Tensor, current: Tensor, previous: Tensor) -> None:
    """For the rejected samples, make (`candidate`, `current`) equal (`current`, `previous`)."""
    for target, source in ((candidate, current), (current, previous)):
        if is_rejected.is_cuda:  # Indexing would wait for the GPU.
            torch.where(is_rejected.view(-1, 1, 1, 1), source, target, out=target)
        elif is_rejected.any():
            target[is_rejected] = source[is_rejected]
