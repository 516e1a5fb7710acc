"""The search in PyTorch's operators, for any device and dtype. It never waits for a GPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops.nn.frequencies import MIN_NORM, Frequencies
from lobcod_ops.nn.norm.plan import create_plan

_MAX_CHUNK_ELEMENTS = 1 << 24
_SCAN_SQUARINGS = 9


class Peak(NamedTuple):
    """The result of a search. Each tensor starts with an axis for the stack."""

    norm: Tensor
    gradient: Tensor
    """Of the norm, shaped like the weight."""
    frequency: Tensor
    """(stack, 2): indices into the grid, as floats."""


def find_frequency(weight: Tensor, frequencies: Frequencies) -> Tensor:
    """`Peak.frequency`."""
    plan, phases = create_plan(weight.shape, frequencies), frequencies.split_phases(weight)

    def list_indices(counts: tuple[int, int]) -> Tensor:
        return torch.cartesian_prod(*[torch.arange(count, device=weight.device) for count in counts])

    def select_best(indices: Tensor, count: int) -> Tensor:
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // phases.numel())
        chunks = indices.split(chunk_size * phases.shape[1] // 2 or 1, dim=1)
        norms = [_solve(_transform(phases, chunk, frequencies), _SCAN_SQUARINGS)[0] for chunk in chunks]
        best = torch.cat(norms, 1).topk(count).indices
        return indices.take_along_dim(best[..., None], 1)

    scanned = plan.scan_stride * list_indices(plan.scan_counts)
    candidates = select_best(scanned.expand(plan.stack, -1, -1), plan.candidate_count)
    if plan.scan_stride > 1:
        neighbours = (candidates[:, :, None] + list_indices(plan.neighbours) - 1).flatten(1, 2)
        candidates = select_best(torch.stack([neighbours[..., axis] % plan.grid[axis] for axis in (0, 1)], -1), 1)
    return candidates[:, 0].to(phases.dtype)


def compute_norm(weight: Tensor, frequency: Tensor, frequencies: Frequencies) -> Tensor:
    """`Peak.norm` at a known frequency, with derivatives of every order."""
    phases, indices = frequencies.split_phases(weight), frequency.long()[:, None]
    norm, _, _ = _solve(_transform(phases, indices, frequencies), _count_squarings(phases.dtype))
    return norm[:, 0].clamp_min(MIN_NORM)


def compute_peak(weight: Tensor, frequency: Tensor, frequencies: Frequencies) -> Peak:
    phases, indices = frequencies.split_phases(weight), frequency.long()[:, None]
    norm, product, vector = _solve(_transform(phases, indices, frequencies), _count_squarings(phases.dtype))
    outer = _conjugate(product) * vector.mT / norm.clamp_min(MIN_NORM)[..., None, None]
    gradient = (frequencies.compute_rotations(indices, phases.dtype).mT[..., None] * outer).real
    gradient = frequencies.merge_phases(gradient, weight.shape).contiguous()
    return Peak(norm[:, 0].clamp_min(MIN_NORM), gradient, frequency)


def _conjugate(tensor: Tensor) -> Tensor:
    """`conj` only sets a flag, which operators ignore inside a custom operator that a dispatch mode has called."""
    return torch.complex(tensor.real, -tensor.imag)


def _count_squarings(dtype: torch.dtype) -> int:
    """Half the significand's bits. More would amplify rounding errors in the gradient of a repeated singular value."""
    return math.ceil(-math.log2(torch.finfo(dtype).eps) / 2)


def _transform(phases: Tensor, indices: Tensor, frequencies: Frequencies) -> Tensor:
    """The convolution's matrix at each frequency: (stack, frequencies, rows, order)."""
    rotations = frequencies.compute_rotations(indices, phases.dtype)
    return torch.unflatten(rotations @ phases.flatten(2).to(rotations.dtype), 2, phases.shape[2:])


def _solve(matrices: Tensor, squarings: int) -> tuple[Tensor, Tensor, Tensor]:
    """The largest singular value, `matrices @ vector`, and the right singular `vector`."""

    def compute_trace(power: Tensor) -> Tensor:
        return power.diagonal(0, -2, -1).real.sum(-1)[..., None, None].clamp_min(MIN_NORM**2)

    power = _conjugate(matrices).mT @ matrices
    for _ in range(squarings):
        power = power / compute_trace(power)
        power = power @ power
    column = power.diagonal(0, -2, -1).real.argmax(-1)[..., None, None]
    vector = power.take_along_dim(column, -1)
    vector = vector / torch.linalg.vector_norm(vector, dim=-2, keepdim=True).clamp_min(MIN_NORM)
    product = matrices @ vector
    return torch.linalg.vector_norm(product, dim=(-2, -1)), product, vector
