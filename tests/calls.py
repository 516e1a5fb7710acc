"""One small call of each function, as a function of its tensors alone, for the tests of PyTorch's machinery."""

import pytest
import torch

import lobcod_ops
from lobcod_ops import reference

DEVICES = [pytest.param("cpu", id="host"), pytest.param("cuda", id="gpu", marks=pytest.mark.gpu)]


def step(ops, x, code, weight, threshold, step_size):
    return [ops.step(x, code, weight, threshold, step_size, stride=2, padding=(1, 0))]


def full_step(ops, x, code, weight, threshold, step_size, synthesis, mask, base):
    options = {"shrink": "soft_split", "synthesis": synthesis, "mask": mask, "base": base}
    return [ops.step(x, code, weight, threshold, step_size, padding=1, **options)]


def step_without_x(ops, code, weight):
    return [ops.step(None, code, weight, 0.1, 0.5, stride=2, size=2 * code.shape[2] + 2, shrink="relu")]


def synthesize(ops, code, weight):
    return [ops.synthesize(code, weight, stride=(1, 2))]


def encode(ops, x, weight, threshold, step_size):
    return [ops.encode(x, weight, threshold, step_size, iterations=2, stride=2, padding=1)]


def fista(ops, x, code, first, second, threshold, step_size):
    """A warm start, momentum, and parameters that change from step to step."""
    lists = [first, second, second, first], [threshold, 0.05, threshold, threshold], (step_size, 0.2, 0.2, step_size)
    return [ops.encode(x, *lists, iterations=3, padding=1, synthesis=second, code=code, momentum=True)]


def ml_lobcod(ops, x, *parameters):
    layers = parameters[:2], parameters[2:4], parameters[4:]
    return ops.ml_lobcod(x, *layers, strides=[2, 1], paddings=[1, (0, 1)], iterations=2, beta=0.4)


def shapes(call, batch, n):
    """The shapes of a call's tensors, with `n` needles along the last axis."""
    return {
        step: [(batch, 2, 5, 2 * n + 1), (batch, 3, 3, n), (3, 2, 3, 2), (3,), ()],
        full_step: [
            (batch, 1, 3, n), (batch, 3, 3, n), (3, 1, 3, 3), (batch, 3, 1, 1), (),
            (3, 1, 3, 3), (batch, 1, 3, n), (3, 1, n),
        ],
        step_without_x: [(batch, 3, n), (3, 2, 3)],
        synthesize: [(batch, 3, 2, n), (3, 2, 2, 3)],
        encode: [(batch, 2, 2 * n), (5, 2, 4), (5,), ()],
        fista: [(batch, 1, 3, n), (batch, 2, 3, n), (2, 1, 3, 3), (2, 1, 3, 3), (batch, 2, 1, 1), ()],
        ml_lobcod: [(batch, 1, 5, 2 * n), (3, 1, 3, 4), (4, 3, 2, 3), (3,), (4,), (), ()],
    }[call]  # fmt: skip


CALLS = [step, full_step, step_without_x, synthesize, encode, fista, ml_lobcod]
each_call = pytest.mark.parametrize("call", CALLS)


def tensors_for(call, dtype=torch.float32, device="cpu", batch=2, n=4):
    """Seeded leaves. The 1-D ones are thresholds, small and of both signs, and the 0-D ones step sizes."""
    generator = torch.Generator().manual_seed(0)
    normal = [torch.randn(shape, generator=generator) for shape in shapes(call, batch, n)]
    values = [0.5 * tensor if tensor.dim() > 1 else 0.1 * tensor for tensor in normal]
    values = [value.abs() + 0.3 if value.dim() == 0 else value for value in values]
    return [value.to(device, dtype).requires_grad_() for value in values]


def ours(call):
    return lambda *tensors: tuple(call(lobcod_ops, *tensors))


def plain(call):
    return lambda *tensors: tuple(call(reference, *tensors))


def loss(outputs):
    return sum(output.float().sin().sum() for output in outputs)


def values_and_grads(function, tensors):
    outputs = function(*tensors)
    return [*outputs, *torch.autograd.grad(loss(outputs), tensors)]


def assert_matches_reference(function, call, tensors):
    expected = values_and_grads(plain(call), tensors)
    torch.testing.assert_close(values_and_grads(function, tensors), expected, rtol=1e-4, atol=1e-4)
