"""The choice of method for a problem."""

import torch
from torch import Tensor

from lobcod_ops.solvers import fista, lobcod
from lobcod_ops.solvers.problem import Estimate, Problem

METHODS = ("auto", "lobcod", "fista")
# What a bound found in float32 may be off by, as a share of itself.
_FLOAT32_DOUBT = 1e-5
# Where FISTA overtakes the kernel on AMD Zen 3: the values in an atom, and the density of a first step.
_LARGE_ATOM, _DENSE = 256, 0.65


def pursue(problem: Problem, start: Tensor | None, method: str, tolerance: float, max_iterations: int) -> Estimate:
    """Overwrites `start`, which is dense and channels-last."""
    if method not in METHODS:
        raise ValueError(f"method is {method!r}; expected one of {', '.join(METHODS)}")
    refusal = lobcod.refusal(problem.x.device)
    if method == "lobcod" and refusal is not None:
        raise RuntimeError(f"the lobcod method cannot run this call: {refusal}")
    if problem.geometry.batch == 0:
        return Estimate(problem.zero_code(), problem.lam, problem.lam, problem.lam.long())
    if method == "fista" or refusal is not None or (method == "auto" and _suits_fista(problem)):
        return fista.pursue(problem, start, tolerance, max_iterations)
    if problem.x.dtype == torch.float32:
        return lobcod.pursue(problem, start, tolerance, max_iterations)
    return _in_two_precisions(problem, start, tolerance, max_iterations)


def for_few_iterations(device: torch.device) -> str:
    """A sweep gains more than a step of FISTA, which spends its first ones on finding a step size."""
    return "fista" if lobcod.refusal(device) else "lobcod"


def _suits_fista(problem: Problem) -> bool:
    """Large atoms with a dense code are the one case in which whole convolutions beat work on single entries."""
    g = problem.geometry
    most_density = g.channels * g.stride[0] * g.stride[1] / g.atoms  # No more non-zeros than pixels.
    if problem.x.dtype != torch.float32 or g.patch < _LARGE_ATOM or most_density < _DENSE:
        return False
    some = problem.select(torch.arange(0, g.batch, max(1, g.batch // 4), device="cpu"))
    first_step = some.shrunk_analysis(some.weighted(some.x), some.lam)
    return int(first_step.count_nonzero()) > _DENSE * first_step.numel()


def _in_two_precisions(problem: Problem, start: Tensor | None, tolerance: float, max_iterations: int) -> Estimate:
    """The float32 kernel goes as far as it can be trusted, and FISTA in float64 does whatever is left."""
    rough_start = None if start is None else start.float()
    rough_tolerance = tolerance and max(tolerance - 2 * _FLOAT32_DOUBT, _FLOAT32_DOUBT)
    rough = lobcod.pursue(problem.to(torch.float32), rough_start, rough_tolerance, max_iterations)
    code, bound = rough.code.double(), rough.bound * (1 - _FLOAT32_DOUBT)
    found = Estimate(code, problem.objective(code, problem.residual(code)), bound, rough.iterations)

    is_open = ~problem.is_solved(found.objective, bound, tolerance) & (rough.iterations < max_iterations)
    if is_open.any():
        rest = is_open.nonzero()[:, 0]
        left = max_iterations - int(rough.iterations[rest].max())
        fine = fista.pursue(problem.select(rest), code[rest], tolerance, left)
        code[rest], found.objective[rest], bound[rest] = fine.code, fine.objective, fine.bound.maximum(bound[rest])
        found.iterations[rest] += fine.iterations
    return found
