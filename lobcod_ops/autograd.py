"""Ties a program's forward and backward into autograd, `torch.compile` and `torch.export`.

A whole call is one node of the graph. Eager calls go through an `autograd.Function`, which costs less than an
operator's dispatch; traced calls go through the operators `lobcod::unfold` and `lobcod::unfold_backward`.
Only eager calls are replayed from CUDA graphs, since `torch.compile` has graphs and memory pools of its own.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.execution import check_saved_tensors, run_backward, run_forward
from lobcod_ops.forward import forward
from lobcod_ops.loop import SAVED_NAMES, BoundLoop
from lobcod_ops.loop_selection import select_loop
from lobcod_ops.modes import is_dispatch_mode_active, is_transform_active
from lobcod_ops.program import Call, Program, program_for, signatures

_CALL_SCHEMA = (
    "float beta, str function, str names, int[] strides, int[] paddings, SymInt[] size, int iterations, "
    "str shrink, str backend, bool training"
)


def unfold(program: Program, beta: float, inputs: list[Tensor]) -> Sequence[Tensor]:
    """Run an eager call. Its outputs come first in the result."""
    if program.on_gpu and (loop := select_loop(program, inputs)):
        return run_loop(loop, inputs)
    return _apply(program, beta, *inputs) if program.call.training else run_forward(program, beta, inputs, True)


def run_loop(loop: BoundLoop, inputs: list[Tensor]) -> Sequence[Tensor]:
    return [_apply_loop(loop, *inputs) if loop.program.call.training else loop.run_forward(inputs)[0]]


def _differentiable_backward(
    program: Program, beta: float, needs: Sequence[bool], tensors: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For `create_graph=True` and batched gradients: the forward again in PyTorch's operators, and autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Aliases keep the gradients apart where one tensor is passed as two arguments.
        inputs = [tensor.view_as(tensor) for tensor in tensors[: len(needs)]]
        outputs = forward(program, [PlainKernels] * len(program.layers), operator.call, (beta, *inputs))
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=False) if grad is not None and out.requires_grad]
    if not pairs:
        return [None] * len(needs)
    wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed]
    roots, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if needed else None for needed in needs]


def _is_batched(grad: Tensor | None) -> bool:
    return grad is not None and not torch._C._has_storage(grad)


def _needs_differentiable_backward(grads: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() or is_transform_active() or any(map(_is_batched, grads))


def _run_backward_operator(
    program: Program, beta: float, needs: Sequence[bool], tensors: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The kernels' backward, as an operator that a tracer can record."""
    results = iter(_unfold_backward_op(list(tensors), list(grads), list(needs), beta, *program.call))
    return [next(results) if needed else None for needed in needs]


class _Unfold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, beta: float, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = run_forward(program, beta, inputs, True)
        if program.added_axes:  # Autograd would not let the caller change a view in place.
            results = [result.detach() for result in results]
        ctx.program, ctx.beta = program, beta
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *itertools.compress(results, program.is_read_again))
        return tuple(results[: len(program.outputs)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.program, ctx.beta, ctx.needs_input_grad[2:], ctx.saved_tensors, grads
        if _needs_differentiable_backward(grads):
            return None, None, *_differentiable_backward(*call)
        if is_dispatch_mode_active():
            return None, None, *_run_backward_operator(*call)
        return None, None, *run_backward(*call, True)


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: BoundLoop, *inputs: Tensor) -> Tensor:
        code, saved = loop.run_forward(inputs)
        ctx.loop, ctx.signatures = loop, signatures((*inputs, *saved))
        ctx.save_for_backward(*inputs, *saved)
        return code

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        program, needs, tensors = ctx.loop.program, ctx.needs_input_grad[1:], ctx.saved_tensors
        if _needs_differentiable_backward([grad]) or is_dispatch_mode_active():  # The loop has no operator.
            return None, *_differentiable_backward(program, 0.0, needs, tensors, [grad])
        check_saved_tensors(program, SAVED_NAMES, ctx.signatures, tensors)
        return None, *ctx.loop.run_backward(needs, tensors, grad)


# `Function.apply` takes 4 µs to prepare for `torch.func`, whose calls never come here.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Unfold).apply
_apply_loop: Callable[..., Tensor] = super(torch.autograd.Function, _Loop).apply


def _call(fields: Sequence[Any]) -> Call:
    return Call._make(tuple(field) if isinstance(field, list) else field for field in fields)


def build_traced_program(inputs: Sequence[Tensor], fields: Sequence[Any]) -> Program:
    """The program for an operator's arguments. Not cached, since symbolic sizes cannot be hashed."""
    return Program(_call(fields), signatures(inputs))


@torch.library.custom_op("lobcod::unfold", mutates_args=(), schema=f"(Tensor[] inputs, {_CALL_SCHEMA}) -> Tensor[]")
def _unfold_op(inputs: list[Tensor], beta: float, *fields: Any) -> list[Tensor]:
    return run_forward(program_for(_call(fields), inputs), beta, inputs, False)


@_unfold_op.register_fake
def _(inputs: list[Tensor], beta: float, *fields: Any) -> list[Tensor]:
    program = build_traced_program(inputs, fields)
    results = [
        torch.empty(program.shapes[name], dtype=program.dtype, device=program.device, memory_format=torch.channels_last)
        for name in program.outputs + program.saved
    ]
    squeezed = len(program.outputs) if program.added_axes else 0
    return [result.squeeze(program.added_axes) for result in results[:squeezed]] + results[squeezed:]


@torch.library.custom_op(
    "lobcod::unfold_backward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, Tensor?[] grads, bool[] needs, {_CALL_SCHEMA}) -> Tensor[]",
)
def _unfold_backward_op(
    tensors: list[Tensor], grads: list[Tensor | None], needs: list[bool], beta: float, *fields: Any
) -> list[Tensor]:
    inputs = tensors[: len(needs)]
    found = run_backward(program_for(_call(fields), inputs), beta, needs, tensors, grads, False)
    # An operator's results must have the strides that tracing saw, and share no memory with its arguments.
    return [
        torch.zeros_like(tensor) if grad is None else torch.empty_like(tensor).copy_(grad)
        for tensor, grad, needed in zip(inputs, found, needs, strict=True)
        if needed
    ]


@_unfold_backward_op.register_fake
def _(tensors: list[Tensor], grads: list[Tensor | None], needs: list[bool], *settings: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor, needed in zip(tensors, needs, strict=False) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.beta, *ctx.fields = inputs
    ctx.needs = [tensor.requires_grad for tensor in tensors]
    ctx.program = build_traced_program(tensors, ctx.fields)
    ctx.mark_non_differentiable(*output[len(ctx.program.outputs) :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *itertools.compress(output, ctx.program.is_read_again))


def _operator_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    grads = grads[: len(ctx.program.outputs)]
    # An exported inference call saved nothing.
    use_pytorch = _needs_differentiable_backward(grads) or not ctx.program.call.training
    backward = _differentiable_backward if use_pytorch else _run_backward_operator
    input_grads = backward(ctx.program, ctx.beta, ctx.needs, ctx.saved_tensors, grads)
    # torch takes an empty list of ints for a list of tensors, and wants a list of gradients for it.
    return input_grads, None, *([] if field == [] else None for field in ctx.fields)


_unfold_op.register_autograd(_operator_backward, setup_context=_save)
