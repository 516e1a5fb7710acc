"""Allocates the memory of a launch, and launches it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lobcod_ops.backends.triton.launch import ALIGNMENT, Variant, card_of, launch
from lobcod_ops.layout import in_memory
from lobcod_ops.nn.norm.plan import SearchPlan
from lobcod_ops.nn.norm.reference import Peak
from lobcod_ops.nn.norm.triton.kernels.tasks import COUNTER_COUNT, COUNTER_STRIDE, run_tasks
from lobcod_ops.nn.norm.triton.schedule import (
    BACKWARD_STAGES,
    FORWARD_STAGES,
    Allocator,
    LogitLayout,
    Schedule,
    WeightLayout,
)

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_OFFSET = 2**31 - 1


class Launcher:
    """For weights with these plans, and for logits of these sizes and bounds, in any order."""

    def __init__(
        self, specs: Sequence[SearchPlan | tuple[int, float]], dtypes: tuple[torch.dtype, ...], device: torch.device
    ) -> None:
        saved, workspace = Allocator(), Allocator()
        self.layouts = [
            WeightLayout(spec, saved, workspace) if isinstance(spec, SearchPlan) else LogitLayout(*spec)
            for spec in specs
        ]
        self.device, self._saved_size, self._workspace_size = device, saved.size, workspace.size
        plans = [spec for spec in specs if isinstance(spec, SearchPlan)]
        self.is_supported = (
            all(dtype in _DTYPES for dtype in dtypes)
            and card_of(device).capability >= 80
            and len(specs) <= COUNTER_COUNT.value - 2
            and max([workspace.size, *[4 * max(plan.grid) * max(plan.taps) for plan in plans]]) <= _MAX_OFFSET
        )
        warps = 8 if any(plan.order > 64 for plan in plans) else 4
        self.forward = Variant(run_tasks, (Schedule(self.layouts, FORWARD_STAGES),), dtypes, warps, 2)
        self.backward = Variant(run_tasks, (Schedule(self.layouts, BACKWARD_STAGES),), dtypes, 4, 1)

    def run_forward(self, operands: Sequence[Tensor], reuse_counters: bool) -> tuple[tuple[Tensor, ...], Tensor]:
        """The normalised weights and the step sizes, and what `run_backward` and `get_peak` need."""
        saved = torch.empty(self._saved_size, dtype=torch.float32, device=self.device)
        return self._launch(self.forward, operands, (), saved, self._workspace_size, reuse_counters), saved

    def run_backward(
        self, operands: Sequence[Tensor], grads: Sequence[Tensor], saved: Tensor, reuse_counters: bool = True
    ) -> tuple[Tensor, ...]:
        workspace_size = self.backward.constants[0].partial_sum_count
        return self._launch(self.backward, operands, grads, saved, workspace_size, reuse_counters)

    def get_peak(self, saved: Tensor, operand: int) -> Peak:
        """Views of `saved`. The gradient is flat."""
        layout = self.layouts[operand]
        assert isinstance(layout, WeightLayout)
        return Peak(
            saved.narrow(0, layout.norm, layout.stack),
            saved.narrow(0, layout.gradient, layout.stack * layout.size),
            saved.narrow(0, layout.frequency, 2 * layout.stack).view(-1, 2),
        )

    def _launch(
        self, variant: Variant, operands: Sequence[Tensor], grads: Sequence[Tensor], saved: Tensor,
        workspace_size: int, reuse_counters: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        device = self.device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._launch(variant, operands, grads, saved, workspace_size, reuse_counters)
        operands, grads = tuple(map(_make_dense, operands)), tuple(map(_make_dense, grads))
        # A step size for all steps is 0-D, although its logit has an axis.
        results = tuple([t.new_empty(()) if t.shape == (1,) and not grads else torch.empty_like(t) for t in operands])
        # A graph may be replayed on any stream, so it has counters of its own.
        if reuse_counters and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            counters = _get_stream_counters(device, torch._C._cuda_getCurrentRawStream(device.index))
        else:
            counters = _create_counters(device)
        arguments = operands, grads, results, saved, saved.new_empty(workspace_size), counters
        launch(variant, device, (variant.constants[0].program_count, 1, 1), *arguments)
        return results


def _make_dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned."""
    tensor = in_memory(tensor)
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _create_counters(device: torch.device) -> Tensor:
    return torch.zeros(COUNTER_COUNT.value * COUNTER_STRIDE.value, dtype=torch.float32, device=device)


@functools.cache
def _get_stream_counters(device: torch.device, stream: int) -> Tensor:
    return _create_counters(device)
