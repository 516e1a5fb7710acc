"""ML-LoBCoD-NET (Wang, Xia, Yang and Zhang, IEEE Access 8, 2020)."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.functional import ml_lobcod
from lobcod_ops.geometry import Extent
from lobcod_ops.nn.networks.base import MultiLayerNet
from lobcod_ops.nn.networks.host_scalar import HostScalar
from lobcod_ops.nn.networks.layer import Layer


class MLLoBCoDNet(MultiLayerNet):
    """Blends each code with the synthesis of the next once, then sweeps over the layers. See `lobcod_ops.ml_lobcod`.

    It takes the arguments of `MultiLayerNet`, and:

    Args:
        beta: The share of the deeper layer in the blend. An attribute to raise from 0 to 1 during training.
    """

    def __init__(
        self,
        in_channels: int,
        atoms: Sequence[int],
        kernel_sizes: int | Sequence[Extent],
        strides: int | Sequence[Extent] = 1,
        paddings: int | Sequence[Extent] = 0,
        *,
        beta: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, atoms, kernel_sizes, strides, paddings, **options)
        self._beta = HostScalar(0.0, next(self.parameters()).device)
        self.beta = beta

    @property
    def beta(self) -> float:
        return self._beta.get_value()

    @beta.setter
    def beta(self, value: float) -> None:
        if not isinstance(value, float | Real):
            raise TypeError(f"beta is a {type(value).__name__}; expected a number")
        self._beta.set_value(value)

    def _encode(self, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
        return ml_lobcod(
            x,
            [layer.atoms for layer in layers],
            [layer.threshold for layer in layers],
            [layer.step_size for layer in layers],
            strides=[layer.stride for layer in layers],
            paddings=[layer.padding for layer in layers],
            iterations=self.iterations,
            beta=self.beta,
            shrink=self.shrink,
            backend=self.backend,
        )

    def get_extra_state(self) -> Tensor:
        """β is a number on the host, so that no call waits for a GPU, and a tensor in the state, for safetensors."""
        return torch.tensor(self.beta, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.beta = float(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "beta" in state:  # A pickle of release 0.1.0.
            self._beta = HostScalar(self.__dict__.pop("beta"), next(self.parameters()).device)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, beta={self.beta:g}"
