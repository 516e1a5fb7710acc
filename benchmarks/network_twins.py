"""Each network as a researcher writes it in plain PyTorch: the oracle of the tests, and a rival in the benchmark.

A twin reads a network's parameters, and shares no other code with it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops.nn import networks


class _Layer:
    def __init__(self, learned: Any, shrink: str) -> None:
        self.weight, self.step_size, self.shrink_kind = learned.atoms(), learned.step_size(), shrink
        self.axes = self.weight.dim() - 2
        self.threshold = learned.threshold.reshape(-1, *[1] * self.axes)
        self.stride, self.padding = learned.stride, learned.padding

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        return (F.conv1d, F.conv2d)[self.axes - 1](x, weight, None, self.stride, self.padding)

    def conv_t(self, code: Tensor, weight: Tensor, like: Tensor) -> Tensor:
        axes = zip(like.shape[-self.axes :], weight.shape[2:], self.stride, self.padding, strict=True)
        left_over = [(size + 2 * padding - kernel) % stride for size, kernel, stride, padding in axes]
        transposed = (F.conv_transpose1d, F.conv_transpose2d)[self.axes - 1]
        return transposed(code, weight, None, self.stride, self.padding, left_over)

    def shrink(self, v: Tensor) -> Tensor:
        t = self.threshold
        return (
            F.relu(v - t) if self.shrink_kind == "relu" else {"soft": v.sign() * F.relu(v.abs() - t)}[self.shrink_kind]
        )

    def start(self, x: Tensor) -> Tensor:
        return self.shrink(self.step_size * self.conv(x, self.weight))

    def step(self, x: Tensor, code: Tensor) -> Tensor:
        return self.shrink(code - self.step_size * self.conv(self.conv_t(code, self.weight, x) - x, self.weight))


def _start(net: Any, x: Tensor, steps: int = 0) -> tuple[list[_Layer], list[Tensor]]:
    """The layers, and their signals and codes: layer j explains `codes[j]` by `codes[j + 1]`."""
    layers, codes = [_Layer(learned, net.shrink) for learned in net.layers], [x]
    for layer in layers:
        code = layer.start(codes[-1])
        for _ in range(steps):
            code = layer.step(codes[-1], code)
        codes.append(code)
    return layers, codes


def _descend(layers: list[_Layer], codes: list[Tensor], beta: float | None = None) -> None:
    for j in reversed(range(1, len(layers))):
        explained = layers[j].conv_t(codes[j + 1], layers[j].weight, codes[j])
        codes[j] = explained if beta is None else torch.lerp(codes[j], explained, beta)


def _ascend(layers: list[_Layer], codes: list[Tensor]) -> None:
    for j, layer in enumerate(layers):
        codes[j + 1] = layer.step(codes[j], codes[j + 1])


def layered_bp(net: Any, x: Tensor) -> list[Tensor]:
    return _start(net, x, net.iterations)[1][1:]


def ml_lobcod(net: Any, x: Tensor) -> list[Tensor]:
    layers, codes = _start(net, x)
    _descend(layers, codes, net.beta)
    for _ in range(net.iterations):
        _ascend(layers, codes)
    return codes[1:]


def ml_ista(net: Any, x: Tensor) -> list[Tensor]:
    layers, codes = _start(net, x)
    for _ in range(net.iterations):
        _descend(layers, codes)
        _ascend(layers, codes)
    return codes[1:]


def ml_fista(net: Any, x: Tensor) -> list[Tensor]:
    layers, codes = _start(net, x)
    t, deepest = [1.0], [codes[-1], codes[-1]]
    for _ in range(net.iterations):
        t.append(0.5 + (0.25 + t[-1] ** 2) ** 0.5)
        codes[-1] = deepest[-1] + (t[-2] - 1) / t[-1] * (deepest[-1] - deepest[-2])
        _descend(layers, codes)
        _ascend(layers, codes)
        deepest.append(codes[-1])
    return codes[1:]


def ml_lista(net: Any, x: Tensor) -> list[Tensor]:
    layers, codes = _start(net, x)
    inhibitions = [learned.inhibition_atoms() for learned in net.layers]
    for _ in range(net.iterations):
        _descend(layers, codes)
        for j, (layer, w) in enumerate(zip(layers, inhibitions, strict=True)):
            update = layer.conv(codes[j], layer.weight) - layer.conv(layer.conv_t(codes[j + 1], w, codes[j]), w)
            codes[j + 1] = layer.shrink(codes[j + 1] + layer.step_size * update)
    return codes[1:]


TWINS: dict[type[networks.MultiLayerNet], Callable[[Any, Tensor], list[Tensor]]] = {
    networks.MLISTANet: ml_ista,
    networks.MLFISTANet: ml_fista,
    networks.MLLISTANet: ml_lista,
    networks.LayeredBPNet: layered_bp,
    networks.MLLoBCoDNet: ml_lobcod,
}
