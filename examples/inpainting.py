"""Fill in an image of which half the pixels are missing, with atoms learned from the other half."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

import lobcod_ops

ATOMS, SIZE = 81, 8
LEARNING_LAM, FILLING_LAM = 0.05, 0.005


def read_grey(path: Path) -> Tensor:
    """(1, 1, height, width), from 0 to 1."""
    with Image.open(path) as image:
        white = 65535 if image.mode.startswith("I") else 1 if image.mode == "F" else 255
        return torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("F")))[None, None] / white


def shading(image: Tensor, known: Tensor) -> Tensor:
    """A weighted mean of the known pixels nearby, which leaves only edges and textures to the atoms."""
    bell = torch.signal.windows.gaussian(17, std=2.5)
    sums, weights = F.conv2d(torch.cat([image * known, known.float()]), torch.outer(bell, bell)[None, None], padding=8)
    return torch.div(sums, weights.clamp(min=1e-12))[None]


def inpaint(image: Tensor, known: Tensor, epochs: int) -> tuple[Tensor, Tensor]:
    """The filled image and the atoms. Only the known pixels are read."""
    smooth = shading(image, known)
    detail, padding = image - smooth, SIZE - 1

    def report(so_far: lobcod_ops.LearnedDictionary) -> None:
        if len(so_far.objectives) % 10 == 0:
            print(f"epoch {len(so_far.objectives)}: objective {so_far.objectives[-1]:.2f}")

    weight = lobcod_ops.learn_dictionary(
        detail, ATOMS, SIZE, LEARNING_LAM, padding=padding, mask=known, epochs=epochs, progress=report
    ).weight
    code = lobcod_ops.solve(detail, weight, FILLING_LAM, padding=padding, mask=known).code
    filled = smooth + lobcod_ops.synthesize(code, weight, padding=padding)
    return torch.where(known, image, filled.clamp(0, 1)), weight


def psnr(estimate: Tensor, truth: Tensor) -> float:
    return float(-10 * F.mse_loss(estimate, truth).log10())


def mosaic(weight: Tensor) -> Tensor:
    """The atoms in a square, each at full contrast."""
    tiles = F.pad(0.5 + weight / (2 * weight.abs().amax((2, 3), keepdim=True)), (0, 1, 0, 1), value=1.0)
    side = round(ATOMS**0.5)
    return tiles.view(side, side, SIZE + 1, SIZE + 1).transpose(1, 2).reshape(side * (SIZE + 1), -1)[:-1, :-1]


def draw(panels: dict[str, Tensor], path: Path) -> None:
    figure = Figure((5 * len(panels), 5.3), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(panel.squeeze().numpy(), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.inpainting", description=__doc__)
    parser.add_argument("image", type=Path, help="any picture that Pillow reads; it is taken as grey")
    parser.add_argument("--out", type=Path, default=Path("inpainting.png"), help="where to draw the result")
    parser.add_argument("--epochs", type=int, default=60)
    arguments = parser.parse_args()
    if arguments.out.suffix.lower() != ".png" or not arguments.out.parent.is_dir():
        parser.error(f"--out is {arguments.out}; expected a .png file in a folder that exists")
    if arguments.out.resolve() == arguments.image.resolve():
        parser.error("--out is the image itself; expected another file")
    try:
        image = read_grey(arguments.image)
    except OSError as error:
        parser.error(f"cannot read {arguments.image}: {error}")

    known = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    filled, weight = inpaint(image * known, known, arguments.epochs)
    score = f"{psnr(filled, image):.2f} dB"
    panels = {"Original": image, "Half the pixels": image * known, f"Inpainted, {score}": filled}
    draw(panels | {"Learned atoms": mosaic(weight)}, arguments.out)
    print(f"PSNR {score}; see {arguments.out}")


if __name__ == "__main__":
    main()
