"""Moves of the atoms for a fixed code."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops import backends
from lobcod_ops.layout import channels_last
from lobcod_ops.solvers.problem import Problem

# An unused atom becomes the strongest of this many patches of the residual.
_CANDIDATES = 64


def to_unit_norm(weight: Tensor, otherwise: Tensor) -> Tensor:
    """Each atom at norm 1. One that is zero is taken from `otherwise`."""
    weight = weight / weight.abs().amax((1, 2, 3), keepdim=True)  # So that the squares stay in range.
    norms = torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)
    return torch.where(norms.isfinite(), weight / norms, otherwise)


def usage(code: Tensor) -> Tensor:
    """Each atom's sum of squared coefficients, shaped to broadcast to the weight."""
    needles = code.movedim(1, -1).reshape(-1, code.shape[1])
    # In pieces, so that the squares stay in the cache.
    pieces = needles.split(max(1, 2**17 // code.shape[1])) if code.is_cpu else (needles,)
    return torch.stack([piece.square().sum(0) for piece in pieces]).sum(0).view(-1, 1, 1, 1)


def descent(problem: Problem, code: Tensor, residual: Tensor, curvature: Tensor) -> Tensor:
    """A direction for the weight that lowers the objective, and leads to atoms of norm 1.

    A sparse code's entries seldom meet, so the objective curves along an atom by about its `usage`. That gives each
    atom a step of its own.
    """
    g, weight = problem.geometry, problem.weight
    layer = g, code.dtype, code.device
    with torch.cuda.device_of(code):
        correlation = backends.choose("auto", *layer).kernels(*layer).correlation()
        correlation.add(channels_last(problem.weighted(residual)), channels_last(code), 1.0)
        return to_unit_norm(curvature * weight + correlation.total(), weight) - weight


def best_share(problem: Problem, code: Tensor, residual: Tensor, direction: Tensor) -> float:
    """How much of a direction, from 0 to 1, lowers the objective most."""
    change = problem._replace(weight=direction).synthesize(code)
    share = problem.inner(problem.weighted(residual), change).sum() / problem.energy(change).sum()
    return float(share.nan_to_num().clamp(0, 1))


def revive(problem: Problem, residual: Tensor, weight: Tensor, unused: Tensor, generator: torch.Generator) -> Tensor:
    """Replace unused atoms, which no gradient would ever reach, by patches that the others explain badly."""
    g, count = problem.geometry, int(unused.sum())
    if count == 0:
        return weight
    padded = F.pad(problem.weighted(residual), [g.padding[1]] * 2 + [g.padding[0]] * 2)
    patches = padded.unfold(2, g.kernel[0], g.stride[0]).unfold(3, g.kernel[1], g.stride[1]).movedim(1, 3)
    places = [torch.randint(n, (count, _CANDIDATES), generator=generator, device="cpu") for n in patches.shape[:3]]
    drawn = patches[tuple(places)]
    strongest = drawn[range(count), drawn.square().sum((2, 3, 4)).argmax(1)]
    return weight.index_put((unused,), to_unit_norm(strongest, weight[unused]))
