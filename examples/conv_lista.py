"""deepinv's `ConvLista`, ported with its weights. It needs `pip install --no-deps deepinv`."""

import importlib.machinery
import importlib.metadata
import sys
import types
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from examples.shifts import average_over_shifts
from lobcod_ops.nn import SparseCoding2d


class PortedConvLista(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.layer = SparseCoding2d.from_conv(
            model.conv_A, model.conv_B, model.conv_C,
            iterations=model.num_iter - 1, threshold=model.soft_threshold.thresholds,
        )  # fmt: skip

    def forward(self, y: Tensor) -> Tensor:
        layer = self.layer
        return average_over_shifts(layer.reconstruct, y, layer.kernel_size[0], layer.stride[0]).clamp(0, 1)


def conv_lista(**options: Any) -> Any:
    """`deepinv.models.ConvLista(**options)`, from the class's own file, since `import deepinv` needs torchvision."""
    file = importlib.metadata.distribution("deepinv").locate_file("deepinv/models/poisson2sparse.py")
    base: Any = types.SimpleNamespace(Denoiser=nn.Module)  # The file's one import from deepinv, for another class.
    with mock.patch.dict(sys.modules, {"deepinv.models.base": base}):
        module = types.ModuleType("poisson2sparse")
        importlib.machinery.SourceFileLoader(module.__name__, str(file)).exec_module(module)
    return module.ConvLista(**options)


def main() -> None:
    torch.manual_seed(0)
    model = conv_lista(in_channels=3, out_channels=3)
    y = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        expected, found = model(y), PortedConvLista(model)(y)
    print(f"relative difference of the outputs: {(found - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
