"""Draws the atoms of an ML-LoBCoD-NET as the patches of spectrogram that they stand for."""

import math
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops import synthesize
from lobcod_ops.nn import Dictionary, MLLoBCoDNet
from sed.plots.canvas import canvas

_INCHES = 11


@torch.no_grad()
def effective_atoms(network: MLLoBCoDNet) -> list[Tensor]:
    """For each layer, its atoms synthesised through the layers before it: (atoms, channels, mels, frames)."""
    layers = [cast(Dictionary, layer) for layer in network.layers]
    effective = []
    for depth, layer in enumerate(layers):
        atoms = layer.atoms()
        for earlier in reversed(layers[:depth]):
            atoms = synthesize(atoms, earlier.atoms(), stride=earlier.stride)
        effective.append(atoms)
    return effective


def plot_atoms(path: Path, network: MLLoBCoDNet, frame_seconds: float) -> None:
    # A sound raises the level and the level above the floor alike, so the channels act as their sum.
    layers = [atoms.sum(1) for atoms in effective_atoms(network)]
    sheets = [_sheet(atoms) for atoms in layers]
    heights = [_INCHES * sheet.shape[0] / sheet.shape[1] for sheet in sheets]
    with canvas(path, _INCHES, sum(heights) + 0.4 * len(layers) + 0.3) as figure:
        panels = figure.subplots(len(layers), height_ratios=heights, squeeze=False)[:, 0]
        for number, (axes, atoms, sheet) in enumerate(zip(panels, layers, sheets, strict=True), start=1):
            count, mels, frames = atoms.shape
            axes.imshow(sheet.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
            title = f"layer {number}: {count} atoms of {mels} mel bands × {1000 * frames * frame_seconds:.0f} ms"
            axes.set_title(title, loc="left", fontsize="medium")
            axes.set(xticks=[], yticks=[], facecolor="0.3")
        figure.supxlabel(
            "Time runs right and pitch up. Red is louder, blue softer, each on its own scale.", size="small"
        )


def _sheet(atoms: Tensor) -> Tensor:
    """The atoms in rows, with gaps of NaN, in about four times the width of its height."""
    count, mels, frames = atoms.shape
    across = min(count, 8 * math.ceil(math.sqrt(4 * count * mels / frames) / 8))
    scaled = atoms.flip(1) / atoms.abs().amax((1, 2), keepdim=True).clamp_min(1e-12)
    tiles = F.pad(scaled, (1, 0, 1, 0, 0, -count % across), value=math.nan)
    rows = tiles.unflatten(0, (-1, across)).transpose(1, 2).flatten(2).flatten(0, 1)
    return F.pad(rows, (0, 1, 0, 1), value=math.nan)
