"""On a GPU, all of a module's normalised weights and bounded step sizes as one launch and one node of autograd."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lobcod_ops.dispatch import is_eager
from lobcod_ops.nn.frequencies import NormSpec
from lobcod_ops.nn.norm.division import compute_weight_grad
from lobcod_ops.nn.norm.search import get_launcher

if TYPE_CHECKING:
    from lobcod_ops.nn.norm.triton.launcher import Launcher

_DEVICE_TYPE = "cuda"


def try_constrain(operands: Sequence[Tensor], settings: Sequence[NormSpec | float]) -> Sequence[Tensor] | None:
    """`weight / norm` for each setting that is a `NormSpec`, and `bound * sigmoid(logit)` for each that is a bound.

    Returns None where the Triton kernel does not apply.
    """
    device = operands[0].device
    if device.type != _DEVICE_TYPE or not _are_eager(operands) or any(other.device != device for other in operands[1:]):
        return None
    specs = [(operand.shape, operand.dtype, setting) for operand, setting in zip(operands, settings, strict=True)]
    launcher = get_launcher(tuple(specs), device)
    if launcher is None:
        return None
    if torch.is_grad_enabled():
        return _apply(launcher, settings, *operands)
    return launcher.run_forward(operands, reuse_counters=True)[0]


def _are_eager(tensors: Sequence[Tensor]) -> bool:
    return is_eager(tensors[0]) and {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))


class _Constrain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, launcher: "Launcher", settings: Sequence[NormSpec | float], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        results, saved = launcher.run_forward(operands, reuse_counters=True)
        ctx.launcher, ctx.settings = launcher, settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, *operands)
        if not all(needs_grad := ctx.needs_input_grad[2:]):
            ctx.mark_non_differentiable(*[results[i] for i, is_needed in enumerate(needs_grad) if not is_needed])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *operands = ctx.saved_tensors
        # The kernel reads a gradient for every operand. The result for a missing one is discarded.
        filled = [operand if grad is None else grad for operand, grad in zip(operands, grads, strict=True)]
        if not torch.is_grad_enabled() and _are_eager(filled) and all(map(torch._C._has_storage, filled)):
            results = ctx.launcher.run_backward(operands, filled, saved)
            return None, None, *[None if grad is None else results[i] for i, grad in enumerate(grads)]

        def compute_grad(index: int, grad: Tensor) -> Tensor:
            operand, setting = operands[index], ctx.settings[index]
            if isinstance(setting, NormSpec):
                return compute_weight_grad(grad, operand, ctx.launcher.get_peak(saved, index), setting)
            sigmoid = operand.sigmoid()
            return torch.mul(grad, setting * sigmoid * (1 - sigmoid))

        return None, None, *[None if grad is None else compute_grad(i, grad) for i, grad in enumerate(grads)]


# `Function.apply` takes 4 µs to prepare for `torch.func`, whose calls never come here.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Constrain).apply
