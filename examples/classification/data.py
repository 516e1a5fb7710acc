"""Labelled images: reading, splitting and augmenting them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.npyio import NpzFile
from PIL import Image
from torch import Tensor

CLASSES = 10


class Images(NamedTuple):
    pixels: Tensor
    """(count, height, width, channels), uint8."""
    labels: Tensor

    def take(self, indices: Tensor) -> "Images":
        return Images(self.pixels[indices], self.labels[indices])


def load(path: Path, split: str, shape: tuple[int, int, int]) -> Images:
    """The "train" or "test" images, from an .npz file or from a folder of SPLIT/CLASS/IMAGE.png."""
    pixels, labels = _read_folder(path, split) if path.is_dir() else _read_arrays(path, split)
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.shape[1:] != shape or pixels.dtype != np.uint8 or len(pixels) == 0:
        raise ValueError(f"the {split} images are {pixels.dtype} of {pixels.shape}; expected uint8, each of {shape}")
    if labels.size != len(pixels) or not np.isin(labels, range(CLASSES)).all():
        raise ValueError(f"the {split} labels do not fit; expected one for each image, from 0 to {CLASSES - 1}")
    return Images(torch.from_numpy(pixels), torch.from_numpy(labels.astype(np.int64).ravel()))


def _read_arrays(path: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    with path.open("rb") as file, NpzFile(file) as arrays:
        if missing := {f"x_{split}", f"y_{split}"} - set(arrays):
            raise ValueError(f"the file lacks {' and '.join(sorted(missing))}")
        return arrays[f"x_{split}"], arrays[f"y_{split}"]


def _read_folder(path: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    files = sorted(path.glob(f"{split}/[!.]*/[!.]*.png"))
    names = sorted({folder.name for folder in path.glob("train/[!.]*/")} | {file.parent.name for file in files})
    if not files or len(names) != CLASSES:
        raise ValueError(f"found {len(files)} files of {split}/CLASS/IMAGE.png and {len(names)} of {CLASSES} classes")
    labels = np.array([names.index(file.parent.name) for file in files])
    return np.stack([np.asarray(Image.open(file)) for file in files]), labels


def hold_out(images: Images) -> tuple[Images, Images]:
    """Five sixths of the images to train on and one to validate on, the same whatever the run's seed."""
    order = torch.randperm(len(images.labels), generator=torch.Generator().manual_seed(0))
    count = max(1, len(order) // 6)
    return images.take(order[count:]), images.take(order[:count])


def shuffled_batches(images: Images, size: int, generator: torch.Generator) -> Iterator[Images]:
    """Epoch after epoch, without end. Each leaves out the images that fill no batch."""
    count = len(images.labels)
    while True:
        order = torch.randperm(count, generator=generator)
        yield from map(images.take, order[: count - count % size].view(-1, size))


def augment(pixels: Tensor, shift: int, mirror: bool, generator: torch.Generator) -> Tensor:
    """Move each image by up to `shift` pixels along each axis, filling with black, and mirror half of them."""
    count, height, width, _ = pixels.shape
    top, left = torch.randint(2 * shift + 1, (2, count, 1, 1), generator=generator)
    rows, columns = top + torch.arange(height)[:, None], left + torch.arange(width)
    if mirror:
        columns = torch.where(torch.rand(count, 1, 1, generator=generator) < 0.5, columns.flip(2), columns)
    return F.pad(pixels, (0, 0, shift, shift, shift, shift))[torch.arange(count)[:, None, None], rows, columns]
