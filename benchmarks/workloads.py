"""The six workloads: each is one call of `ml_lobcod`, shaped like a published network."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops import reference
from lobcod_ops.geometry import Extent, Shape

BETA = 0.5


class Layer(NamedTuple):
    atoms: int
    kernel: Shape
    stride: int
    padding: Extent
    density: float
    """The share of the layer's final code that is non-zero."""


class Workload(NamedTuple):
    signal: Shape
    layers: tuple[Layer, ...]
    iterations: int
    shrink: str
    cpu_target: float = 1
    gpu_target: float = 1


WORKLOADS = {
    "sed": Workload(
        (8, 1, 64, 864),
        (Layer(64, (4, 8), 2, (0, 3), 0.3), Layer(64, (3, 12), 2, (0, 5), 0.15), Layer(64, (3, 12), 2, (0, 5), 0.3)),
        3, "relu", 3, 2,
    ),
    "mnist": Workload(
        (128, 1, 28, 28),
        (Layer(32, (6, 6), 2, 0, 0.3), Layer(64, (6, 6), 2, 0, 0.3), Layer(512, (4, 4), 1, 0, 0.3)),
        6, "relu", 3, 2,
    ),
    "cifar": Workload(
        (128, 3, 32, 32),
        (Layer(32, (4, 4), 2, 1, 0.3), Layer(64, (4, 4), 2, 1, 0.3), Layer(128, (4, 4), 2, 1, 0.3)),
        6, "relu", 2, 2,
    ),
    "cdlnet": Workload((10, 1, 128, 128), (Layer(169, (7, 7), 2, 3, 0.1),), 9, "soft", 5, 3),
    "cscnet": Workload((64, 1, 147, 147), (Layer(175, (11, 11), 8, 0, 0.1),), 11, "soft", 5, 3),
    "wide": Workload((32, 64, 32, 32), (Layer(128, (3, 3), 1, 1, 0.3),), 2, "relu", 2, 1.3),
}  # fmt: skip


class Inputs(NamedTuple):
    """A workload's tensors."""

    workload: Workload
    x: Tensor
    weights: list[Tensor]
    thresholds: list[Tensor]
    step_sizes: list[Tensor]

    @property
    def parameters(self) -> list[Tensor]:
        return [*self.weights, *self.thresholds, *self.step_sizes]

    def codes(self, ml_lobcod: Callable[..., list[Tensor]] = reference.ml_lobcod) -> list[Tensor]:
        workload = self.workload
        return ml_lobcod(
            self.x,
            self.weights,
            self.thresholds,
            self.step_sizes,
            strides=[layer.stride for layer in workload.layers],
            paddings=[layer.padding for layer in workload.layers],
            iterations=workload.iterations,
            beta=BETA,
            shrink=workload.shrink,
        )

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Inputs":
        lists = (
            [convert(tensor) for tensor in tensors] for tensors in (self.weights, self.thresholds, self.step_sizes)
        )
        return Inputs(self.workload, convert(self.x), *lists)


def build(
    workload: Workload,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    ops: ModuleType = reference,
) -> Inputs:
    """Normal input, normal weights of spectral norm 1, step sizes of 1, and thresholds that give each density.

    They are drawn on the CPU, so that every device gets the same values. `ops` does the arithmetic.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = Inputs(workload, torch.randn(workload.signal, generator=generator).to(device), [], [], [])
    signal = inputs.x[:1]
    for layer in workload.layers:
        weight = torch.randn(layer.atoms, signal.shape[1], *layer.kernel, generator=generator).to(device)
        inputs.weights.append(weight / _spectral_norm(weight, layer, signal, ops))
        inputs.thresholds.append(torch.zeros(layer.atoms, device=device))
        inputs.step_sizes.append(torch.ones((), device=device))
        signal = _analyse(signal, weight, layer, ops)

    # An eighth of the batch shows the densities well enough. The layers affect each other, hence two rounds.
    sample = inputs._replace(x=inputs.x[: math.ceil(len(inputs.x) / 8)])
    for _ in range(min(2, len(workload.layers))):
        for index in range(len(workload.layers)):
            _bisect_threshold(sample, index, ops)
    return inputs.map(lambda tensor: tensor.to(dtype))


def density(code: Tensor) -> float:
    return int(code.count_nonzero()) / code.numel()


def _analyse(signal: Tensor, weight: Tensor, layer: Layer, ops: ModuleType) -> Tensor:
    code: Tensor = ops.step(signal, None, weight, 0.0, stride=layer.stride, padding=layer.padding, shrink="none")
    return code


def _spectral_norm(weight: Tensor, layer: Layer, signal: Tensor, ops: ModuleType) -> float:
    """By power iteration, starting from `signal`."""
    for _ in range(100):
        code = _analyse(signal / signal.norm(), weight, layer, ops)
        signal = ops.synthesize(code, weight, signal.shape[2:], stride=layer.stride, padding=layer.padding)
    return float(code.norm())


def _bisect_threshold(inputs: Inputs, index: int, ops: ModuleType) -> None:
    low, high = 1e-5, 10.0  # Deep layers have far smaller codes than the first, so this halves a ratio.
    for _ in range(12):
        middle = math.sqrt(low * high)
        inputs.thresholds[index].fill_(middle)
        too_dense = density(inputs.codes(ops.ml_lobcod)[index]) > inputs.workload.layers[index].density
        low, high = (middle, high) if too_dense else (low, middle)
