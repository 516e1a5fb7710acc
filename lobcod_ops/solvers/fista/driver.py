"""Alternates runs of iterations with convergence checks, and retires each sample once it has converged."""

import torch
from torch import Tensor

from lobcod_ops.solvers.fista.runners import ITERATIONS_PER_GRAPH, create_runner
from lobcod_ops.solvers.problem import Estimate, Problem, is_within_tolerance

_REPAIR_COUNT = 6


def pursue(problem: Problem, start: Tensor | None, tolerance: float, max_iterations: int) -> Estimate:
    """Overwrites `start`."""
    zeros = torch.zeros_like(problem.lam)
    result = Estimate(problem.zero_code() if start is None else start, zeros.clone(), zeros.clone(), zeros.long())
    if start is not None:
        is_useful = problem.objective(start, problem.residual(start)) < problem.energy(problem.x) / 2
        if not is_useful.all():
            start[~is_useful] = 0

    slack, floor = problem.slack(), problem.floor()
    runner, samples = create_runner(problem, result.code.clone()), torch.arange(len(zeros), device="cpu")
    is_active, iterations = zeros == 0, 0
    while True:
        objective, bound = runner.compute_objective(), result.bound[samples]
        is_last = iterations == max_iterations
        if tolerance > 0:
            is_near = (result.objective[samples] - objective).abs() < tolerance * objective
            repair_count = _REPAIR_COUNT if is_last or is_near[is_active].any() else 0
            # While the objective still falls, a bound rarely closes the gap, and is not worth a wait for a GPU.
            if repair_count or iterations == 0 or not problem.x.is_cuda:
                max_correlation = problem.lam[samples] + slack[samples] * objective.sqrt()
                bound = bound.fmax(runner.compute_bound(max_correlation, repair_count))
        ends = is_active & (is_within_tolerance(objective, bound, floor[samples], tolerance) | is_last)
        active = samples[is_active]
        result.objective[active], result.bound[active] = objective[is_active], bound[is_active]
        if ends.any():
            result.iterations[samples[ends]] = iterations
            if int(ends.sum()) == len(zeros):
                return result._replace(code=runner.get_code())
            result.code[samples[ends]] = runner.get_code()[ends]
            is_active &= ~ends
            if not is_active.any():
                return result
        if 2 * is_active.sum() <= len(samples):  # No sooner, since a GPU tunes its kernels for each new batch size.
            runner.keep_samples(is_active.nonzero()[:, 0])
            samples, is_active = samples[is_active], is_active[is_active]
        count = min(_get_check_interval(iterations, problem.x.device), max_iterations - iterations)
        runner.run_iterations(count)
        iterations += count


def _get_check_interval(iterations: int, device: torch.device) -> int:
    interval = max(10, iterations // 5)
    return interval - interval % ITERATIONS_PER_GRAPH if device.type == "cuda" else interval
