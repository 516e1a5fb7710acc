"""A strided convolution as one small matrix for each spatial frequency.

A convolution maps a wave to a wave of the same frequency, so it decomposes into these matrices, and its norm on an
infinite signal is the largest of theirs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops.geometry import Shape

COARSE_OVERSAMPLING, FINE_OVERSAMPLING = 8, 24
"""A peak between two frequencies of these grids is at most 2% and 0.22% higher, for each axis."""
MIN_NORM = 1e-12


class NormSpec(NamedTuple):
    """What defines the norm, apart from the weight."""

    stride: Shape
    oversampling: int = FINE_OVERSAMPLING
    """The grid's frequencies for each lag between two overlapping needles."""


class Frequencies:
    """The grid of frequencies for a weight of this shape."""

    def __init__(self, shape: Sequence[int], spec: NormSpec) -> None:
        kernel_size, stride = shape[-len(spec.stride) :], spec.stride
        self.oversampling = spec.oversampling
        self.stride = tuple([min(k, s) for k, s in zip(kernel_size, stride, strict=True)])  # Other phases are zero.
        self.taps = tuple([math.ceil(k / s) for k, s in zip(kernel_size, stride, strict=True)])
        self.grid = tuple([max(1, spec.oversampling * (taps - 1)) for taps in self.taps])

    def split_phases(self, weight: Tensor) -> Tensor:
        """The weight at stride 1, with each phase of the stride as a channel, in at least float32.

        Returns (stack, taps, rows, order), where the order is the smaller of the counts of atoms and of phases.
        """
        axes = len(self.taps)
        weight = (weight if weight.dtype.itemsize >= 4 else weight.float()).reshape(-1, *weight.shape[-2 - axes :])
        extents = list(zip(weight.shape[3:], self.taps, self.stride, strict=True))
        weight = F.pad(weight, [n for size, taps, stride in reversed(extents) for n in (0, taps * stride - size)])
        weight = weight.reshape(*weight.shape[:3], *[n for _, taps, stride in extents for n in (taps, stride)])
        weight = weight.permute(0, *range(3, weight.dim(), 2), 1, *range(2, weight.dim(), 2))
        phases = weight.flatten(1, axes).flatten(3)
        return phases.mT if phases.shape[2] < phases.shape[3] else phases

    def merge_phases(self, phases: Tensor, shape: Shape) -> Tensor:
        """The inverse of `split_phases`."""
        axes = len(self.taps)
        atoms, channels = shape[-2 - axes : -axes]
        weight = phases if phases.shape[2] == atoms else phases.mT
        weight = weight.reshape(-1, *self.taps, atoms, channels, *self.stride)
        weight = weight.permute(
            0, axes + 1, axes + 2, *[n for axis in range(axes) for n in (axis + 1, axes + 3 + axis)]
        )
        weight = weight.reshape(*shape[:-axes], *[t * s for t, s in zip(self.taps, self.stride, strict=True)])
        return F.pad(weight, [n for axis in range(-1, -1 - axes, -1) for n in (0, shape[axis] - weight.shape[axis])])

    def compute_rotations(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """`exp(i · frequency · tap)`. The last axis of `indices`, of length 2, becomes one of all taps."""
        turns = torch.zeros_like(indices[..., :1], dtype=dtype)
        for axis, size in enumerate(self.grid):
            steps = indices[..., axis, None] * torch.arange(self.taps[axis], device=indices.device) % size
            turns = (turns[..., None] + steps[..., None, :].to(dtype) / size).flatten(-2)
        return torch.complex(torch.cos(2 * math.pi * turns), torch.sin(2 * math.pi * turns))
