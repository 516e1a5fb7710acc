"""What the methods of pursuit are given, what they return, and when they may stop.

Signals and codes are 4-D and channels-last. A number for each sample is a 1-D float64 tensor on the device of
`Problem.lam`. That is the CPU, except inside FISTA on a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops.backends.base import Epilogue, Kernels, Shrink
from lobcod_ops.functional import step, synthesize
from lobcod_ops.geometry import Geometry
from lobcod_ops.layout import channels_last

# With lam = 0 nothing absorbs rounding. So a residual this far below the signal counts as zero, and a method may
# stop at a correlation this far below the residual. `least_squares` then proves what it can.
_ROUNDING = 1e-5
_SAMPLE_AXES = (1, 2, 3)


class Estimate(NamedTuple):
    code: Tensor
    objective: Tensor
    bound: Tensor
    """The optimum is at least this."""
    iterations: Tensor


class Problem(NamedTuple):
    """For each sample, minimise `½ Σ importance · (x − convT(code, weight))² + lam ‖code‖₁`."""

    geometry: Geometry
    x: Tensor
    weight: Tensor
    importance: Tensor | None
    """The square of the mask, shaped like `x`."""
    lam: Tensor
    nonnegative: bool
    kernels: Kernels | None = None
    """If set, they replace `step` and `synthesize`, and pack the weight once for all calls."""

    def select(self, samples: Tensor) -> "Problem":
        return self._replace(
            geometry=self.geometry._replace(batch=len(samples)),
            x=self.x[samples],
            importance=None if self.importance is None else self.importance[samples],
            lam=self.lam[samples],
        )

    def to(self, dtype: torch.dtype, device: str | None = None) -> "Problem":
        x, weight = self.x.to(device).to(dtype), self.weight.to(device).to(dtype)
        importance = None if self.importance is None else self.importance.to(device).to(dtype)
        return self._replace(x=x, weight=weight, importance=importance)

    def zero_code(self) -> Tensor:
        return self.empty_code().zero_()

    def empty_code(self) -> Tensor:
        x = self.x
        return torch.empty(self.geometry.code_shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)

    def synthesize(self, code: Tensor) -> Tensor:
        if self.kernels is not None:
            return self.kernels.synthesis(channels_last(code), self.weight, Epilogue())
        g = self.geometry
        return synthesize(code, self.weight, g.size, stride=g.stride, padding=g.padding)

    def residual(self, code: Tensor) -> Tensor:
        if self.kernels is not None:
            epilogue = Epilogue(-1.0, terms=((1.0, channels_last(self.x)),))
            return self.kernels.synthesis(channels_last(code), self.weight, epilogue)
        return self.x - self.synthesize(code)

    def shrunk_analysis(self, signal: Tensor, threshold: Tensor, base: Tensor | None = None) -> Tensor:
        """`shrink(base + conv(signal, weight))`, with a threshold for each sample."""
        g, shrink = self.geometry, "relu" if self.nonnegative else "soft"
        threshold = self.spread(threshold)
        if self.kernels is not None:
            terms = () if base is None else ((1.0, channels_last(base)),)
            epilogue = Epilogue(terms=terms, shrink=Shrink(shrink, threshold))
            return self.kernels.analysis(channels_last(signal), self.weight, epilogue)
        return step(signal, None, self.weight, threshold, stride=g.stride, padding=g.padding, shrink=shrink, base=base)

    def weighted(self, signal: Tensor) -> Tensor:
        return signal if self.importance is None else self.importance * signal

    def peak_importance(self) -> Tensor:
        return torch.ones_like(self.lam) if self.importance is None else peaks(self.importance, self.lam.device)

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        return self._to_scalars((a * b).sum(_SAMPLE_AXES))

    def compute_squared_norm(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:  # One pass in place of three. On a CPU, `vector_norm` is slower and less accurate.
            return self._to_scalars(torch.linalg.vector_norm(tensor, 2, _SAMPLE_AXES)).square()
        return self.inner(tensor, tensor)

    def energy(self, signal: Tensor) -> Tensor:
        return self.inner(self.weighted(signal), signal)

    def objective(self, code: Tensor, residual: Tensor) -> Tensor:
        l1_norm = torch.linalg.vector_norm(code, 1, _SAMPLE_AXES) if code.is_cuda else code.abs().sum(_SAMPLE_AXES)
        return self.energy(residual) / 2 + self.lam * self._to_scalars(l1_norm)

    def spread(self, numbers: Tensor) -> Tensor:
        """A number for each sample, made to broadcast to a signal or a code."""
        return numbers.to(self.x.dtype).to(self.x.device).view(-1, 1, 1, 1)

    def slack(self) -> Tensor:
        """A dual point counts as feasible if it correlates with each atom by at most `lam + slack · √objective`."""
        if self.lam.all():
            return torch.zeros_like(self.lam)
        norms = torch.linalg.vector_norm(self.weight.cpu().double(), dim=(1, 2, 3))  # Or faint atoms underflow.
        least_norm = float(norms.where(norms > 0, norms.max()).min())
        return (self.lam == 0) * _ROUNDING * least_norm * (2 * self.peak_importance() / self.x[0].numel()).sqrt()

    def floor(self) -> Tensor:
        """An objective that needs no bound."""
        if self.lam.all():
            return torch.zeros_like(self.lam)
        return (self.lam == 0) * _ROUNDING**2 * self.energy(self.x) / 2

    def is_solved(self, objective: Tensor, bound: Tensor, tolerance: float) -> Tensor:
        return is_within_tolerance(objective, bound, self.floor(), tolerance)

    def _to_scalars(self, values: Tensor) -> Tensor:
        return values.to(self.lam.device).double()


def is_within_tolerance(objective: Tensor, bound: Tensor, floor: Tensor, tolerance: float) -> Tensor:
    return (objective - bound <= tolerance * bound) | (objective <= floor)


def peaks(tensor: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Each sample's largest magnitude, or NaN."""
    if tensor.is_cuda:
        values: Tensor = torch.linalg.vector_norm(tensor, torch.inf, _SAMPLE_AXES)
    else:
        values = torch.maximum(tensor.amax(_SAMPLE_AXES), -tensor.amin(_SAMPLE_AXES))
    return values.to(device).double()
