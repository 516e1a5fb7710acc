"""Functions return codes channels-last. Modules return the format of their input, so a caller's `.view` works."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lobcod_ops import layout
from lobcod_ops.dispatch import is_eager


def in_format_of(x: Tensor, code: Tensor) -> Tensor:
    """Lay out a channels-last `code` as a convolution would for `x`. An `x` of both formats counts as contiguous."""
    if x.dim() == 4 and x.shape[1] > 1 and x.stride(1) == 1 and not x.is_contiguous():
        return code
    if not (is_eager(code) and layout.suits_shuffle(code)) or code.is_contiguous():
        return code.contiguous()
    has_batch_axis = code.stride(0) != 1
    return _contiguous(code) if has_batch_axis else _contiguous(code[None])[0]


class _Contiguous(torch.autograd.Function):
    """The quick transposition, under autograd."""

    @staticmethod
    def forward(ctx: Any, code: Tensor) -> Tensor:
        return layout.contiguous(code).detach()  # Autograd would not let the caller change a view in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_contiguous: Callable[[Tensor], Tensor] = _Contiguous.apply
