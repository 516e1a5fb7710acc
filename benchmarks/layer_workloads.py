"""Published single-layer networks as a default `SparseCoding` layer, and as the loops that it is compared with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import lobcod_ops
from benchmarks.contenders import CHANNELS_LAST, compile_for, to_channels_last
from lobcod_ops import reference
from lobcod_ops.geometry import Shape, Stack
from lobcod_ops.nn import SparseCoding1d, SparseCoding2d
from lobcod_ops.nn.coding_layer import CodingLayer


class LayerWorkload(NamedTuple):
    signal: Shape
    atoms: int
    kernel: int
    stride: int
    padding: int
    steps: int
    options: dict[str, Any]
    cpu_batch: int
    """Keeps a training step of the plain loop under two seconds on two cores."""
    cpu_target: float
    gpu_target: float


_PER_STEP, _FISTA = {"shared": False, "tied": False}, {"momentum": True}
LAYER_WORKLOADS = {
    "cdlnet-30": LayerWorkload((10, 1, 128, 128), 169, 7, 2, 3, 30, _PER_STEP, 2, 8, 6),
    "cunet": LayerWorkload((64, 1, 64, 64), 64, 9, 1, 4, 5, _PER_STEP, 16, 5, 4),
    "sdnet": LayerWorkload((128, 64, 32, 32), 64, 3, 1, 1, 3, _FISTA, 32, 2.5, 1.7),
    "spikes": LayerWorkload((64, 1, 4000), 4, 18, 1, 0, 180, _FISTA, 8, 5, 8),
    "audio": LayerWorkload((16, 1, 32000), 128, 64, 8, 28, 16, _FISTA, 4, 7, 5),
}


@torch.no_grad()
def build_layer(workload: LayerWorkload, device: torch.device, dtype: torch.dtype) -> tuple[CodingLayer, Tensor]:
    """The layer and its normal input. The threshold is half the standard deviation of the first analysis."""
    torch.manual_seed(0)
    batch, channels, *size = workload.signal
    x = torch.randn(workload.cpu_batch if device.type == "cpu" else batch, channels, *size)
    layer = (SparseCoding1d if len(size) == 1 else SparseCoding2d)(
        channels, workload.atoms, workload.kernel, workload.stride, workload.padding,
        iterations=workload.steps - 1, **workload.options,
    )  # fmt: skip
    atoms = _list_steps(layer.atoms(), x.dim(), workload.steps)[0]
    analysis = reference.step(x[:2], None, atoms, 0.0, stride=layer.stride, padding=workload.padding, shrink="none")
    layer.threshold.fill_(analysis.std() / 2)
    return layer.to(device, dtype), x.to(device, dtype)


class EncodeLayer(nn.Module):
    """`encode` and `synthesize` on copies of a layer's normalised weights, with no normalisation of its own."""

    def __init__(self, layer: CodingLayer, convert: Callable[[Tensor], Tensor] = torch.clone) -> None:
        super().__init__()

        def copy_weight(weight: Tensor) -> nn.Parameter:
            return nn.Parameter(convert(weight.detach().flatten(0, -2 - layer.axes)).view(weight.shape))

        self.weight = copy_weight(layer.atoms())
        self.synthesis = None if layer.synthesis is None else copy_weight(layer.synthesis_atoms())
        self.threshold = nn.Parameter(layer.threshold.detach().clone())
        self.step_size = nn.Parameter(layer.step_size().detach())
        self.iterations, self.momentum, self.backend = layer.iterations, layer.momentum, layer.backend
        self.geometry: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding}

    def reconstruct(self, x: Tensor) -> Tensor:
        weight = self.weight if self.weight.dim() == x.dim() else Stack(self.weight)
        synthesis = None if self.synthesis is None else Stack(self.synthesis)
        options: dict[str, Any] = self.geometry | {"backend": self.backend}
        code = lobcod_ops.encode(
            x, weight, self.threshold, self.step_size,
            iterations=self.iterations, synthesis=synthesis, momentum=self.momentum, **options,
        )  # fmt: skip
        decoder = self.weight if self.synthesis is None else self.synthesis[-1]
        return lobcod_ops.synthesize(code, decoder, x.shape[2:], **options)


class PlainLoop(EncodeLayer):
    """The same in PyTorch's operators, run as the baseline `name`.

    `torch.compile` sees `block_steps` steps at a time, so its time is bounded however long the loop is.
    """

    momenta: Tensor

    def __init__(self, layer: CodingLayer, name: str, block_steps: int) -> None:
        super().__init__(layer, to_channels_last if name.endswith(CHANNELS_LAST) else torch.clone)
        self.block_steps, self.run_block = block_steps, compile_for(name, self._run_block)
        # A tensor, since the compiler would specialise each block on its numbers.
        self.register_buffer("momenta", self.weight.new_tensor(reference.fista_momenta(layer.iterations + 1)))

    def reconstruct(self, x: Tensor) -> Tensor:
        steps = self.iterations + 1
        weights = _list_steps(self.weight, x.dim(), steps)
        syntheses = weights if self.synthesis is None else _list_steps(self.synthesis, x.dim(), steps)
        state: tuple[Tensor, ...] = ()
        for first in range(0, steps, self.block_steps):
            block = slice(first, first + self.block_steps)
            state = self.run_block(x, state, weights[block], syntheses[block], self.momenta[block], block.stop >= steps)
        return state[0]

    def _run_block(
        self,
        x: Tensor,
        state: tuple[Tensor, ...],
        weights: Sequence[Tensor],
        syntheses: Sequence[Tensor],
        momenta: Tensor,
        is_last: bool,
    ) -> tuple[Tensor, ...]:
        """The code, and with momentum its extrapolation. The last block returns the reconstruction."""
        code, start = (state[0], state[-1]) if state else (None, None)
        for index, (weight, synthesis) in enumerate(zip(weights, syntheses, strict=True)):
            previous = code
            code = reference.step(
                x, start, weight, self.threshold, self.step_size, synthesis=synthesis, **self.geometry
            )
            if is_last and index == len(weights) - 1:
                return (reference.synthesize(code, synthesis, x.shape[2:], **self.geometry),)
            start = code
            if self.momentum and previous is not None:
                start = torch.addcmul(code, momenta[index], code - previous)
        assert code is not None and start is not None
        return (code, start) if self.momentum else (code,)


def _list_steps(weight: Tensor, weight_axes: int, steps: int) -> Sequence[Tensor]:
    return weight.unbind() if weight.dim() > weight_axes else [weight] * steps
