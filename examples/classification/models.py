"""The six classifiers: each is an encoder of three layers, in the sizes of Sulam et al., and a head."""

import functools
from collections.abc import Callable

from torch import Tensor, nn

import lobcod_ops
from examples.classification.data import CLASSES
from lobcod_ops.nn.networks import LayeredBPNet, MLFISTANet, MLISTANet, MLLISTANet, MLLoBCoDNet, MultiLayerNet

ITERATIONS = 6
PIXEL_SCALE = 64
ENCODERS: dict[str, Callable[..., MultiLayerNet]] = {
    "CNN": functools.partial(LayeredBPNet, iterations=0),  # With no iterations, every network is this CNN.
    "ML-ISTA": functools.partial(MLISTANet, iterations=ITERATIONS),
    "ML-FISTA": functools.partial(MLFISTANet, iterations=ITERATIONS),
    "ML-LISTA": functools.partial(MLLISTANet, iterations=ITERATIONS),
    "layered-BP": functools.partial(LayeredBPNet, iterations=ITERATIONS),
    "ML-LoBCoD-NET": functools.partial(MLLoBCoDNet, iterations=ITERATIONS),
}


class Classifier(nn.Module):
    """From pixels of (batch, height, width, channels), 0 to 255, to the classes' logits."""

    def __init__(self, encoder: MultiLayerNet, head: nn.Module, mean: float) -> None:
        super().__init__()
        self.encoder, self.head, self.mean = encoder, head, mean

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.movedim(-1, 1) - self.mean) / PIXEL_SCALE  # Channels-last, as the kernels like it.
        logits: Tensor = self.head(self.encoder(x))
        return logits


# Atoms of spectral norm 1 give small codes, which batch norm scales up. Once trained, each batch norm is an affine
# map beside a convolution or a linear layer, so the heads compute what the paper's can.


def mnist(model: str, threshold: float = 0.0) -> Classifier:
    encoder = ENCODERS[model](1, [32, 64, 512], kernel_sizes=[6, 6, 4], strides=[2, 2, 1], threshold=threshold)
    head = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(512, eps=1e-8), nn.Linear(512, CLASSES))
    return Classifier(encoder, head, mean=0)


def cifar10(model: str, threshold: float = 0.0) -> Classifier:
    encoder = ENCODERS[model](3, [32, 64, 128], kernel_sizes=4, strides=2, paddings=1, threshold=threshold)
    head = nn.Sequential(
        _convolution(128, 256, pool=False),
        _convolution(256, 512, pool=True),
        _convolution(512, 512, pool=True),
        nn.Flatten(),
        nn.Linear(512, CLASSES),
    )
    return Classifier(encoder, head, mean=120)


class _FastConv2d(nn.Conv2d):
    """A step with no code and no shrink is a convolution, and a quicker one than PyTorch's on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return lobcod_ops.step(x, None, self.weight, 0.0, padding=1, shrink="none")


def _convolution(channels: int, out_channels: int, pool: bool) -> nn.Module:
    return nn.Sequential(
        _FastConv2d(channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.ReLU(),
    )
