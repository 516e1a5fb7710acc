"""What the multi-layer networks share: their constructor, their parameters and their outputs."""

import abc
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from lobcod_ops.geometry import Extent, per_layer
from lobcod_ops.nn.dictionary import MAX_STEP_SIZE, Dictionary
from lobcod_ops.nn.memory_format import in_format_of
from lobcod_ops.nn.networks.layer import Layer, create_layers


class MultiLayerNet(nn.Module, abc.ABC):
    """Layers of unfolded sparse coding, in place of a stack of convolutions with ReLUs.

    Args:
        in_channels: The channels of the signal.
        atoms: The number of atoms of each layer.
        kernel_sizes: One int for all layers, or for each layer an int or a tuple, as in `Conv2d`.
        strides: Likewise.
        paddings: Likewise.
        iterations: The number of steps of each layer after its first. With none, the network is a plain CNN.
        shrink: "relu", "soft", "soft_split" or "none".
        threshold: What the learned thresholds start from.
        normalize: Divide each layer's atoms by their spectral norm, which keeps its steps convergent.
        learn_step_size: Learn each layer's step size, below the network's bound. Otherwise it is 1.
        axes: 2 for (batch, channels, height, width), 1 for (batch, channels, length).
        backend: "auto", "reference", "cpu", "triton" or "cuda".
    """

    _dictionary: type[Dictionary] = Dictionary

    def __init__(
        self,
        in_channels: int,
        atoms: Sequence[int],
        kernel_sizes: int | Sequence[Extent],
        strides: int | Sequence[Extent] = 1,
        paddings: int | Sequence[Extent] = 0,
        *,
        iterations: int = 3,
        shrink: str = "relu",
        threshold: float = 0.0,
        normalize: bool = True,
        learn_step_size: bool = True,
        axes: int = 2,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(atoms, Sequence) or not atoms:
            raise ValueError(f"atoms is {atoms!r}; expected a list with the number of atoms of each layer")
        extents: dict[str, Any] = {"kernel_sizes": kernel_sizes, "strides": strides, "paddings": paddings}
        columns = [per_layer(values, len(atoms), name) for name, values in extents.items()]
        self.layers = nn.ModuleList(
            self._dictionary(
                *geometry,
                max_step_size=self._max_step_size(len(atoms)),
                axes=axes,
                threshold=threshold,
                normalize=normalize,
                learn_step_size=learn_step_size,
                device=device,
                dtype=dtype,
            )
            for geometry in zip([in_channels, *atoms[:-1]], atoms, *columns, strict=True)
        )
        self.iterations = iterations
        self.shrink = shrink
        self.backend = backend

    @staticmethod
    def _max_step_size(depth: int) -> float:
        return MAX_STEP_SIZE

    def forward(self, x: Tensor) -> Tensor:
        """The last layer's code."""
        return in_format_of(x, self._encode(x, self._layers())[-1])

    def codes(self, x: Tensor) -> list[Tensor]:
        """Every layer's code."""
        return [in_format_of(x, code) for code in self._encode(x, self._layers())]

    @abc.abstractmethod
    def _encode(self, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
        """Every layer's code, channels-last."""

    def _layers(self) -> list[Layer]:
        if self.iterations < 0:  # Checked at each call, since it is an attribute that may change.
            raise ValueError(f"iterations is {self.iterations}; expected at least 0")
        return create_layers([cast(Dictionary, layer) for layer in self.layers], self.shrink, self.backend)

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}, shrink={self.shrink!r}, backend={self.backend!r}"
