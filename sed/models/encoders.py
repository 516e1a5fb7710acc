"""Encoders turn (clips, channels, mels, frames) into (clips, frames', width)."""

import torch
from torch import Tensor, nn

from lobcod_ops.nn import MLLoBCoDNet
from sed.errors import InputError
from sed.models.bands import code_to_frames
from sed.recipes import Recipe


class Encoder(nn.Module):
    width: int
    frames: int


class NetworkEncoder(Encoder):
    """A network, and one vector for each frame of its output, which is (clips, *code_size)."""

    def __init__(self, network: nn.Module, code_size: tuple[int, ...], recipe: Recipe) -> None:
        super().__init__()
        atoms, bands, self.frames = code_size
        if self.frames < 2:
            raise InputError("the recipe's network leaves one frame of a clip; raise features.frames")
        self.network = network
        self.bands, self.width = code_to_frames(atoms, bands, recipe.head)

    def forward(self, features: Tensor) -> Tensor:
        frames: Tensor = self.bands(self.network(features))
        return frames


class SparseEncoder(NetworkEncoder):
    """ML-LoBCoD-NET."""

    def __init__(self, channels: int, recipe: Recipe) -> None:
        settings = recipe.encoder
        try:
            network = MLLoBCoDNet(
                channels,
                settings.atoms,
                settings.kernels,
                settings.strides,
                settings.paddings,
                iterations=settings.iterations,
                normalize=settings.normalize,
                learn_step_size=settings.learn_step_size,
            )
            with torch.no_grad():
                no_code = network(torch.empty(0, channels, recipe.features.mels, recipe.features.frames))
        except ValueError as error:
            raise InputError(f"the recipe's encoder cannot be built: {error}") from error
        super().__init__(network, no_code.shape[1:], recipe)


class CnnEncoder(NetworkEncoder):
    """Blocks of a 3×3 convolution, batch norm, an activation, pooling and dropout."""

    def __init__(self, channels: int, recipe: Recipe, gated: bool = False) -> None:
        settings, bands, frames = recipe.cnn, recipe.features.mels, recipe.features.frames
        if not 0 < len(settings.filters) == len(settings.poolings):
            raise InputError("the recipe's cnn cannot be built: it needs filters, and one of its poolings for each")
        network = nn.Sequential()
        for filters, pooling in zip(settings.filters, settings.poolings, strict=True):
            block = nn.Sequential(
                nn.Conv2d(channels, filters, 3, padding=1, bias=False),
                nn.BatchNorm2d(filters),
                ContextGate(filters) if gated else nn.ReLU(inplace=True),
                nn.AvgPool2d(pooling) if settings.pool == "mean" else nn.MaxPool2d(pooling),
                nn.Dropout(settings.dropout),
            )
            network.append(block)
            channels, bands, frames = filters, bands // pooling[0], frames // pooling[1]
        if not bands * frames:
            raise InputError(f"the recipe's cnn cannot be built: its poolings leave {bands} bands and {frames} frames")
        super().__init__(network, (channels, bands, frames), recipe)


class ContextGate(nn.Module):
    """σ(Wx + b)·x, over the channels at each position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        gated: Tensor = self.gate(x).sigmoid_() * x
        return gated


class FusedEncoder(Encoder):
    """ML-LoBCoD-NET and the CNN, concatenated frame by frame."""

    def __init__(self, channels: int, recipe: Recipe) -> None:
        super().__init__()
        self.sparse, self.cnn = SparseEncoder(channels, recipe), CnnEncoder(channels, recipe)
        if self.sparse.frames != self.cnn.frames:
            raise InputError(
                f"the recipe's encoder gives {self.sparse.frames} frames and its cnn {self.cnn.frames}; "
                "to concatenate them, make the strides and the poolings agree in time"
            )
        self.width, self.frames = self.sparse.width + self.cnn.width, self.cnn.frames

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.sparse(features), self.cnn(features)], dim=2)
