"""From a code of (clips, atoms, bands, frames) to one vector a frame, (clips, frames, width)."""

import torch
from torch import Tensor, nn

from sed.recipes import Head

_POOLED_WIDTH = 128


def code_to_frames(atoms: int, bands: int, settings: Head) -> tuple[nn.Sequential, int]:
    """The layers, and the width of their vectors."""
    layers = nn.Sequential()
    if settings.filters or settings.bands == "pool":
        layers.append(nn.BatchNorm2d(atoms))
    for filters in settings.filters:
        convolution = nn.Conv2d(atoms, filters, 3, stride=(2, 1), padding=1, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)])
        atoms, bands = filters, (bands + 1) // 2
    last = PoolBands(atoms, bands) if settings.bands == "pool" else FlattenBands(atoms, bands)
    return layers.append(last), last.width


class FlattenBands(nn.Module):
    def __init__(self, atoms: int, bands: int) -> None:
        super().__init__()
        self.width = atoms * bands

    def forward(self, code: Tensor) -> Tensor:
        return _by_frame(code)


class PoolBands(nn.Module):
    """Adds two views of a frame: its shape across the bands, and its texture, a mean that pitch hardly changes."""

    def __init__(self, atoms: int, bands: int) -> None:
        super().__init__()
        self.width = _POOLED_WIDTH
        self.texture = nn.Linear(atoms, self.width, bias=False)
        self.band_bias = nn.Parameter(0.3 * torch.randn(bands, 1, self.width))
        self.texture_norm = nn.BatchNorm1d(self.width)
        self.shape = nn.Linear(atoms * bands, self.width, bias=False)
        self.shape_norm = nn.BatchNorm1d(self.width)

    def forward(self, code: Tensor) -> Tensor:
        texture = (self.texture(code.movedim(1, -1)) + self.band_bias).relu_().mean(1)
        shape = self.shape(_by_frame(code))
        frames: Tensor = self.texture_norm(texture.flatten(0, 1)) + self.shape_norm(shape.flatten(0, 1)).relu()
        return frames.view_as(texture)


def _by_frame(code: Tensor) -> Tensor:
    """(clips, atoms, bands, frames) to (clips, frames, bands × atoms)."""
    return code.permute(0, 3, 2, 1).flatten(2)
