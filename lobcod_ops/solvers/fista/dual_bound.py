"""A lower bound on the optimum. It never waits for a GPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops.solvers.problem import Problem, peaks


class Violation(NamedTuple):
    """Of a dual point's excess: the amounts by which its correlations with the atoms exceed `lam`."""

    max_excess: Tensor
    repair: tuple[Tensor, Tensor] | None
    """The excess's synthesis and its squared norm, if they were requested."""


def _measure_violation(problem: Problem, dual: Tensor, needs_repair: bool) -> Violation:
    excess = problem.shrunk_analysis(dual, problem.lam)
    repair = (problem.synthesize(excess), problem.compute_squared_norm(excess)) if needs_repair else None
    return Violation(peaks(excess, problem.lam.device), repair)


def compute_dual_bound(
    problem: Problem,
    residual: Tensor,
    max_correlation: Tensor,
    repair_count: int,
    measure: Callable[[Tensor, bool], Violation] | None = None,
) -> Tensor:
    """The dual objective at a feasible point near the weighted residual.

    Scaling alone would make a whole sample pay for its worst entry. So each repair first moves away from all the
    violated constraints at once, by a projection onto their weighted sum.
    """
    measure, candidates = measure or functools.partial(_measure_violation, problem), []
    for remaining in range(repair_count, -1, -1):
        dual = problem.weighted(residual)
        max_excess, repair = measure(dual, remaining > 0)
        candidates += [problem.inner(dual, problem.x), problem.inner(dual, residual), max_excess]
        if repair is not None:
            direction, excess_energy = repair
            distance = (excess_energy / problem.energy(direction)).nan_to_num(0, 0)
            residual = residual - problem.spread(distance) * direction
    linear, quadratic, max_excess = torch.stack(candidates).unflatten(0, (-1, 3)).unbind(1)
    correlation = problem.lam + max_excess
    feasible_scale = torch.where(correlation > max_correlation, problem.lam / correlation, 1)
    scale = (linear / quadratic).clamp(min=0).minimum(feasible_scale)
    bounds: Tensor = scale * (linear - scale * quadratic / 2)
    return bounds.nan_to_num(0, 0, 0).amax(0).clamp(min=0)
