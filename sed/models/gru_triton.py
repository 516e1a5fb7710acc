"""One bidirectional GRU layer in float32, on the kernels of `gru_kernels`."""

from typing import Any

import torch
import triton
from torch import Tensor, nn

from sed.models import gru_kernels


def run_layer(frames: Tensor, weight_ih: Tensor, bias_ih: Tensor, weight_hh: Tensor, bias_hh: Tensor) -> Tensor:
    """(clips, frames, width) to (clips, frames, 2 × units). Each parameter is a stack of the two directions'."""
    inputs = nn.functional.linear(frames, weight_ih.flatten(0, 1), bias_ih.flatten())
    states: Tensor = _Recurrence.apply(inputs.contiguous(), weight_hh, bias_hh)
    return states


def _launch(kernel: Any, units: int, *tensors: Tensor | None) -> None:
    assert tensors[0] is not None
    clip_count, frame_count, _ = tensors[0].shape
    block = triton.next_power_of_2(units)
    with torch.cuda.device_of(tensors[0]):
        kernel[clip_count, 2](*tensors, frame_count, units, block, num_warps=8, enable_fp_fusion=True)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size, units = inputs.shape[:2], weight.shape[2]
        states = inputs.new_empty(*size, 2 * units)
        saved = inputs.new_empty(*size, 2, gru_kernels.SAVED_COUNT.value, units) if any(ctx.needs_input_grad) else None
        _launch(gru_kernels.run_forward, units, inputs, weight, bias, states, saved)
        ctx.save_for_backward(weight, saved)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, saved = ctx.saved_tensors
        units = weight.shape[2]
        input_grads, recurrent_grads = (grad.new_empty(*grad.shape[:2], 6 * units) for _ in range(2))
        _launch(gru_kernels.run_backward, units, grad.contiguous(), weight, saved, input_grads, recurrent_grads)
        # One product for each clip, since a single one over all rows would occupy few multiprocessors.
        by_clip = recurrent_grads.unflatten(2, (2, -1)).permute(0, 2, 3, 1) @ saved[..., -1, :].transpose(1, 2)
        return input_grads, by_clip.sum(0), recurrent_grads.sum((0, 1)).view(2, -1)
