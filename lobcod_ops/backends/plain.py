"""The primitives as PyTorch operators: any dtype on any device, and differentiable."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from lobcod_ops import reference
from lobcod_ops.backends.base import Correlation, Epilogue, Kernels, Shrink, wide_dtype
from lobcod_ops.geometry import Geometry, Shape


class PlainKernels(Kernels):
    name = "reference"

    @staticmethod
    def refusal(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
        return None

    def analysis(self, signal: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        return self._finish(F.conv2d(signal, weight, None, self.geometry.stride, self.geometry.padding), epilogue)

    def synthesis(self, code: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        g = self.geometry
        return self._finish(reference.synthesize(code, weight, g.size, stride=g.stride, padding=g.padding), epilogue)

    def correlation(self) -> Correlation:
        return PlainCorrelation(self.geometry)

    def pointwise(self, epilogue: Epilogue, shape: Shape) -> Tensor:
        factor, first = epilogue.terms[0]
        return self._finish(factor * first, epilogue._replace(gain=1.0, step_size=None, terms=epilogue.terms[1:]))

    def _finish(self, value: Tensor, epilogue: Epilogue) -> Tensor:
        if epilogue.step_size is not None:
            value = value * epilogue.step_size
        if epilogue.gain != 1:
            value = value.mul_(epilogue.gain)
        for factor, term in epilogue.terms:
            value = torch.add(value, term, alpha=factor)
        if epilogue.mask is not None:
            value = value * epilogue.mask
        if epilogue.shrink is not None:
            value = reference.SHRINKS[epilogue.shrink.kind](value, epilogue.shrink.threshold)
        if epilogue.gate is not None:
            shrink, code, threshold_grads, _ = epilogue.gate
            gated = torch.where(code != 0, value, 0)
            value = torch.where(_doubled(shrink, code), 2 * value, gated) if shrink.kind == "soft_split" else gated
            if threshold_grads is not None:
                by_channel = threshold_grad(shrink, code, value).sum((0, 2, 3), dtype=wide_dtype(self.dtype))
                threshold_grads.append(by_channel[None])
        return value.to(self.dtype).contiguous(memory_format=torch.channels_last)


class PlainCorrelation(Correlation):
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.sum: Tensor | None = None

    def add(self, signal: Tensor, code: Tensor, gain: float) -> None:
        g = self.geometry
        part = conv2d_weight(signal, g.weight_shape, code, g.stride, g.padding)
        self.sum = gain * part.to(wide_dtype(part.dtype)) if self.sum is None else self.sum.add_(part, alpha=gain)

    def total(self) -> Tensor:
        assert self.sum is not None
        return self.sum


def threshold_grad(shrink: Shrink, code: Tensor, gated: Tensor) -> Tensor:
    """The gradient of each entry's own threshold, from the gated gradient of `code`."""
    grad = -torch.sign(code) * gated
    return grad.masked_fill_(_doubled(shrink, code), 0) if shrink.kind == "soft_split" else grad


def _doubled(shrink: Shrink, code: Tensor) -> Tensor:
    """Where both halves of "soft_split" are active, as they are near 0 under a negative threshold."""
    return code.abs() < -2 * shrink.threshold
