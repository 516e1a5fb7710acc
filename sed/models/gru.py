"""A bidirectional GRU that is quick on a CPU.

There, `nn.GRU` spends its time on dispatch: autograd records a dozen small operations for each frame and direction.
Here both directions advance together, in five operations a frame forward and three backward.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from lobcod_ops.triton_support import can_run_triton, passes_first_use_check

_MAX_TRITON_UNITS = 64  # The recurrent weight of one direction must fit a program's registers.


class BidirectionalGRU(nn.Module):
    """`nn.GRU` from a zero state, on (clips, frames, width). A GPU runs `gru_triton`, or else `nn.GRU` itself."""

    def __init__(self, width: int, units: int, layers: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, units, layers, batch_first=True, bidirectional=True)

    def forward(self, frames: Tensor) -> Tensor:
        if frames.is_cpu:
            frames = frames.transpose(0, 1)
            for layer in range(self.gru.num_layers):
                frames = self._run_layer(layer, frames)
            return frames.transpose(0, 1)
        is_float32 = frames.dtype == torch.float32 and not torch.is_autocast_enabled()
        units, device = self.gru.hidden_size, frames.device
        if is_float32 and units <= _MAX_TRITON_UNITS and can_run_triton(device) and is_triton_correct(units, device):
            return self.run_with_triton(frames)
        states: Tensor = self.gru(frames)[0]
        return states

    def run_with_triton(self, frames: Tensor) -> Tensor:
        from sed.models import gru_triton

        for layer in range(self.gru.num_layers):
            frames = gru_triton.run_layer(frames, *self._stack_parameters(layer))
        return frames

    def _stack_parameters(self, layer: int) -> list[Tensor]:
        return [
            torch.stack([getattr(self.gru, f"{name}_l{layer}{suffix}") for suffix in ("", "_reverse")])
            for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
        ]

    def _run_layer(self, layer: int, frames: Tensor) -> Tensor:
        weight, bias, *recurrent = self._stack_parameters(layer)
        inputs = [nn.functional.linear(x, weight[i], bias[i]) for i, x in enumerate([frames, frames.flip(0)])]
        states = _Recurrence.apply(torch.stack(inputs, dim=1), *recurrent)
        ahead, back = states.unbind(1)
        return torch.cat([ahead, back.flip(0)], dim=-1)


def is_triton_correct(units: int, device: torch.device) -> bool:
    return passes_first_use_check("the Triton GRU", (units, device), functools.partial(_run_trial, units, device))


def _run_trial(units: int, device: torch.device, uses_triton: bool) -> list[Tensor]:
    """The states and gradients of a small seeded GRU, from the Triton kernels or from the CPU."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        target = device if uses_triton else "cpu"
        gru, frames = (
            BidirectionalGRU(4, units, 1).to(target, torch.float32),
            torch.randn(2, 9, 4).to(target, torch.float32),
        )
        states = (gru.run_with_triton if uses_triton else gru)(frames.requires_grad_())
        grads = torch.autograd.grad(states.square().sum(), [frames, *gru.parameters()])
    return [tensor.detach().cpu() for tensor in (states, *grads)]


class _Recurrence(torch.autograd.Function):
    """From the input's share of the gates, (frames, 2, clips, 3 × units), to the states, (frames, 2, clips, units)."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        units = weight.shape[2]
        gates = inputs + bias[:, None]
        reset, keep, recalled = gates.chunk(3, dim=-1)
        recalled.copy_(bias[:, None, 2 * units :])
        candidate = inputs[..., 2 * units :].clone()
        states = inputs.new_zeros(len(inputs) + 1, *candidate.shape[1:])
        transposed = weight.mT.contiguous()

        state = states[0]
        for all_t, sigmoids_t, reset_t, keep_t, recalled_t, candidate_t, next_state in zip(
            gates, gates[..., : 2 * units], reset, keep, recalled, candidate, states[1:], strict=True
        ):
            all_t.baddbmm_(state, transposed)
            sigmoids_t.sigmoid_()
            candidate_t.addcmul_(reset_t, recalled_t).tanh_()
            state = torch.lerp(candidate_t, state, keep_t, out=next_state)
        ctx.save_for_backward(weight, gates, candidate, states)
        return states[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, gates, candidate, states = ctx.saved_tensors
        reset, keep, recalled = gates.chunk(3, dim=-1)
        previous = states[:-1]

        # How a state changes with each of its gates needs no recurrence, so it is found for all frames at once.
        by_candidate = (1 - keep) * (1 - candidate.square())
        by_recalled = by_candidate * reset
        by_reset = by_recalled * recalled * (1 - reset)
        by_keep = (previous - candidate) * keep * (1 - keep)
        slopes = torch.stack([by_reset, by_keep, by_recalled], dim=-2)
        d_gates = slopes.flatten(-2)  # A view: the loop turns the slopes into gradients.

        d_states = torch.cat([torch.zeros_like(grad[:1]), grad])
        steps = zip(slopes, d_gates, keep, d_states[1:], d_states[1:, :, :, None], d_states[:-1], strict=True)
        for slopes_t, d_gates_t, keep_t, d_state, d_state_for_gates, d_previous in reversed(list(steps)):
            slopes_t.mul_(d_state_for_gates)
            d_previous.addcmul_(d_state, keep_t).baddbmm_(d_gates_t, weight)

        d_weight = torch.stack([d_gates[:, i].flatten(0, 1).T @ previous[:, i].flatten(0, 1) for i in range(2)])
        d_bias = d_gates.sum((0, 2))
        slopes[..., 2, :] = by_candidate * d_states[1:]  # The input reaches the candidate past the reset gate.
        return d_gates, d_weight, d_bias
