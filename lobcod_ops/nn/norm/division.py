"""The division of a weight by its norm, as one node of autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.nn.frequencies import Frequencies, NormSpec
from lobcod_ops.nn.norm import reference
from lobcod_ops.nn.norm.reference import Peak


def divide(weight: Tensor, norm: Tensor) -> Tensor:
    """By one norm, or each entry of a stack by its own."""
    return (weight / norm.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)


def compute_weight_grad(grad: Tensor, weight: Tensor, peak: Peak, spec: NormSpec) -> Tensor:
    """The backward of `divide(weight, peak.norm)`, itself differentiable under `create_graph=True`."""
    if torch.is_grad_enabled():
        with torch._C._DisableAutocast():
            norm = reference.compute_norm(weight, peak.frequency, Frequencies(weight.shape, spec))
        return torch.autograd.grad(divide(weight, norm), weight, grad, create_graph=True)[0]
    norm = peak.norm.view(-1, *[1] * (weight.dim() - 1))
    grad = grad / norm
    projection = (grad * weight).sum(tuple(range(-2 - len(spec.stride), 0)), keepdim=True)
    return torch.addcmul(grad, peak.gradient.view(weight.shape), projection / norm, value=-1)


class _DivideAtPeak(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, peak: Peak, spec: NormSpec) -> Tensor:
        ctx.spec = spec
        ctx.save_for_backward(weight, *peak)
        return divide(weight, peak.norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *peak = ctx.saved_tensors
        return compute_weight_grad(grad, weight, Peak(*peak), ctx.spec), None, None


divide_at_peak: Callable[[Tensor, Peak, NormSpec], Tensor] = _DivideAtPeak.apply
