"""Decomposes the operators into the reference under `torch.func`, forward-mode differentiation and a FLOP counter.

An exported or traced program calls the operators directly, so `dispatch` cannot choose the reference for it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.autograd import build_traced_program
from lobcod_ops.dispatch import Options, run_reference
from lobcod_ops.modes import is_counting_flops, is_transform_active
from lobcod_ops.program import Program

_library = torch.library.Library("lobcod", "IMPL")


def register_decompositions() -> None:
    for name, decomposition in ("unfold", _decompose_forward), ("unfold_backward", _decompose_backward):
        _library.impl(name, decomposition, "FuncTorchDynamicLayerFrontMode")
        # The autograd kernel that `custom_op` generates drops forward-mode tangents.
        for key in "AutogradCPU", "AutogradCUDA":
            kernel = torch.library.get_kernel(f"lobcod::{name}", key)
            _library.impl(name, functools.partial(_select_kernel, kernel, decomposition), key, with_keyset=True)


def _select_kernel(kernel: Any, decomposition: Callable[..., list[Tensor]], keyset: Any, *arguments: Any) -> Any:
    if is_transform_active() or is_counting_flops():
        return decomposition(*arguments)
    return kernel.call_boxed(keyset, *arguments)


def _decompose_forward(inputs: list[Tensor], beta: float, *fields: Any) -> list[Tensor]:
    program = build_traced_program(inputs, fields)
    outputs = _compute_outputs(program, inputs, beta)
    # Only `unfold_backward` reads the saved values, and its decomposition recomputes them.
    return outputs + [outputs[0].new_zeros(()).expand(program.shapes[name]) for name in program.saved]


def _decompose_backward(
    tensors: list[Tensor], grads: list[Tensor | None], needs: list[bool], beta: float, *fields: Any
) -> list[Tensor]:
    inputs = tensors[: len(needs)]
    program = build_traced_program(inputs, fields)

    def compute_outputs(*variables: Tensor) -> list[Tensor]:
        remaining = iter(variables)
        arguments = [next(remaining) if needed else tensor for tensor, needed in zip(inputs, needs, strict=True)]
        return list(itertools.compress(_compute_outputs(program, arguments, beta), (g is not None for g in grads)))

    compute_vjp = torch.func.vjp(compute_outputs, *itertools.compress(inputs, needs))[1]
    return list(compute_vjp([grad for grad in grads if grad is not None]))


def _compute_outputs(program: Program, inputs: Sequence[Tensor], beta: Any) -> list[Tensor]:
    call = program.call
    strides, paddings = (list(itertools.batched(extents, program.axes)) for extents in (call.strides, call.paddings))
    options = Options(call.function, strides, paddings, call.size or None, call.iterations, call.shrink, call.backend)
    tensors = dict(zip(program.inputs, inputs, strict=True))
    beta = tensors.get("beta", beta)
    return run_reference(tensors, options, beta)
