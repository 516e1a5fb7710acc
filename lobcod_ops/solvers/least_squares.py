"""Proves convergence where `lam` is 0.

A dual point is then feasible only if it is exactly orthogonal to every atom, so the methods stop on a small gradient.
That proves nothing for nearly dependent atoms. Strong convexity does: an objective with curvature at least μ in every
direction is within ‖gradient‖² / 2μ of its optimum.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops.geometry import Geometry
from lobcod_ops.solvers import fista
from lobcod_ops.solvers.problem import Estimate, Problem

_EIGENVALUE_ROUNDING = 1e-13  # Relative to the largest eigenvalue.
_ELEMENTS_PER_CHUNK = 2**20


def certify_estimate(problem: Problem, estimate: Estimate, tolerance: float, max_iterations: int) -> Estimate:
    """Replaces the bounds of the samples with `lam` 0 by proven ones, and iterates while that can close their gaps."""
    code, objective, bound, iterations = (field.clone() for field in estimate)
    precise = problem.to(torch.float64, "cpu" if problem.x.is_mps else None)  # MPS has no float64.
    # Scaling an atom leaves the optimum unchanged, and equal norms tighten the bound.
    norms = torch.linalg.vector_norm(precise.weight, dim=(1, 2, 3), keepdim=True)
    unit_weight = (precise.weight / norms).nan_to_num(0)
    curvature = _compute_min_curvature(problem.geometry, unit_weight[norms.flatten() > 0].cpu())
    min_importance = 1 if problem.importance is None else problem.importance.amin((1, 2, 3)).cpu().double()
    curvatures = curvature * min_importance * torch.ones_like(problem.lam)

    samples, count = (problem.lam == 0).nonzero()[:, 0], 10
    bound[samples] = 0
    while True:
        proven = _compute_bound(precise.select(samples), unit_weight, code[samples], curvatures[samples])
        bound[samples] = bound[samples].fmax(proven)
        can_improve = ~problem.is_solved(objective, bound, tolerance) & (curvatures > 0) & (iterations < max_iterations)
        samples = samples[can_improve[samples]]
        if not len(samples):
            return Estimate(code, objective, bound, iterations)
        count = min(2 * count, max_iterations - int(iterations[samples].max()))
        refined = fista.pursue(problem.select(samples), code[samples], 0.0, count)
        iterations[samples] += refined.iterations
        curvatures[samples[refined.objective >= objective[samples]]] = 0  # Rounding has stopped the descent.
        code[samples], objective[samples] = refined.code, refined.objective


def _compute_bound(problem: Problem, unit_weight: Tensor, code: Tensor, curvatures: Tensor) -> Tensor:
    code, g = code.to(problem.x.device).double(), problem.geometry
    residual = problem.residual(code)
    correlation = F.conv2d(problem.weighted(residual), unit_weight, None, g.stride, g.padding)
    if problem.nonnegative:  # The subgradient of least norm.
        correlation = torch.where(code > 0, correlation, correlation.relu())
    gradient_energy = problem.compute_squared_norm(correlation)
    return (problem.energy(residual) - torch.where(gradient_energy == 0, 0, gradient_energy / curvatures)) / 2


def _compute_min_curvature(g: Geometry, weight: Tensor) -> float:
    """A lower bound on the smallest squared singular value of the synthesis, or 0 if none is known.

    Without padding, the synthesis is a circular one on a larger grid, restricted to some codes. The singular values of
    that are those of one small matrix for each frequency.
    """
    steps = [min(stride, kernel) for stride, kernel in zip(g.stride, g.kernel, strict=True)]
    atom_count, phase_count = len(weight), g.channels * math.prod(steps)
    if any(g.padding) or not 0 < atom_count <= phase_count:
        return 0.0
    padded = F.pad(weight, (0, -g.kernel[1] % steps[1], 0, -g.kernel[0] % steps[0]))
    phases = padded.unfold(2, steps[0], steps[0]).unfold(3, steps[1], steps[1]).permute(2, 3, 0, 1, 4, 5)
    tap_counts = phases.shape[:2]
    grid = [1 if taps == 1 else size + taps - 1 for size, taps in zip(g.code_size, tap_counts, strict=True)]
    frequencies = torch.cartesian_prod(*(torch.fft.fftfreq(n, dtype=torch.float64, device="cpu") for n in grid))
    taps = torch.cartesian_prod(*(torch.arange(n, dtype=torch.float64, device="cpu") for n in tap_counts))
    matrices, curvature = phases.reshape(len(taps), -1).to(torch.complex128), math.inf
    for chunk in frequencies.split(max(1, _ELEMENTS_PER_CHUNK // max(matrices.shape))):
        spectra = (torch.exp(-2j * math.pi * (chunk @ taps.T)) @ matrices).view(-1, atom_count, phase_count)
        eigenvalues = torch.linalg.eigvalsh(spectra @ spectra.mH)
        curvature = min(curvature, float(eigenvalues.min() - _EIGENVALUE_ROUNDING * eigenvalues.max()))
    return max(curvature, 0.0)
