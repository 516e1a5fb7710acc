"""The ways in which a user can write a workload, each with its twin in plain PyTorch.

Each takes the inputs and our back end, or None for the twin. It returns a function that gives the codes, and the
parameters. "step" and "encode" run only the first layer.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

import lobcod_ops
from benchmarks.workloads import BETA, Inputs
from lobcod_ops import reference
from lobcod_ops.nn import Dictionary, MLLoBCoDNet

Written = tuple[Callable[[], list[Tensor]], list[Tensor]]


def _function(name: str, backend: str | None, **options: Any) -> Callable[..., Any]:
    if backend is None:
        return functools.partial(getattr(reference, name), **options)
    return functools.partial(getattr(lobcod_ops, name), backend=backend, **options)


def _first_layer(name: str, inputs: Inputs, backend: str | None) -> tuple[Callable[..., Tensor], list[Tensor]]:
    layer = inputs.workload.layers[0]
    function = _function(name, backend, stride=layer.stride, padding=layer.padding, shrink=inputs.workload.shrink)
    return function, [inputs.weights[0], inputs.thresholds[0], inputs.step_sizes[0]]


def _step(inputs: Inputs, backend: str | None) -> Written:
    step, parameters = _first_layer("step", inputs, backend)

    def loop() -> list[Tensor]:
        code = step(inputs.x, None, *parameters)
        for _ in range(inputs.workload.iterations):
            code = step(inputs.x, code, *parameters)
        return [code]

    return loop, parameters


def _encode(inputs: Inputs, backend: str | None) -> Written:
    encode, parameters = _first_layer("encode", inputs, backend)
    return lambda: [encode(inputs.x, *parameters, iterations=inputs.workload.iterations)], parameters


def _ml_lobcod(inputs: Inputs, backend: str | None) -> Written:
    ml_lobcod = _function("ml_lobcod", backend)
    return lambda: inputs.codes(ml_lobcod), inputs.parameters


def _module(inputs: Inputs, backend: str | None) -> Written:
    """The twin normalises its atoms as the module does."""
    workload = inputs.workload
    atoms, kernels, strides, paddings, _ = zip(*workload.layers, strict=True)
    torch.manual_seed(0)  # For the start of the power iteration.
    net = MLLoBCoDNet(
        workload.signal[1], atoms, kernels, strides, paddings, iterations=workload.iterations, beta=BETA,
        shrink=workload.shrink, axes=len(kernels[0]), backend=backend or "reference", device=inputs.x.device,
    )  # fmt: skip
    for layer, weight, threshold in zip(net.layers, inputs.weights, inputs.thresholds, strict=True):
        layer.weight, layer.threshold = torch.nn.Parameter(weight), torch.nn.Parameter(threshold)
        cast(Dictionary, layer).refit_norm()
    return lambda: [net(inputs.x)], list(net.parameters())


INTERFACES = {"step": _step, "encode": _encode, "ml_lobcod": _ml_lobcod, "module": _module}
