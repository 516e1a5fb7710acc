"""Denoise images with the published weights of CSCNet (Simon and Elad, NeurIPS 2019), in PyTorch and ported.

`weights` is an .npz with `analysis`, `synthesis` and `decoder`, each (175, 1, 11, 11), and `threshold`, (175,).
`images` is an .npz of grey uint8 images, such as Set12.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.shifts import average_over_shifts
from lobcod_ops.nn import SparseCoding2d

ATOMS, KERNEL_SIZE, STRIDE, STEPS = 175, 11, 8, 12
NOISE = 25 / 255


class CSCNet(nn.Module):
    """In plain PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.analysis = nn.Conv2d(1, ATOMS, KERNEL_SIZE, STRIDE, bias=False)
        self.synthesis = nn.ConvTranspose2d(ATOMS, 1, KERNEL_SIZE, STRIDE, bias=False)
        self.decoder = nn.ConvTranspose2d(ATOMS, 1, KERNEL_SIZE, STRIDE, bias=False)
        self.threshold = nn.Parameter(torch.full((ATOMS, 1, 1), 0.01))

    def shrink(self, v: Tensor) -> Tensor:
        return F.relu(v - self.threshold) - F.relu(-v - self.threshold)

    def forward(self, x: Tensor) -> Tensor:
        code = self.shrink(self.analysis(x))
        for _ in range(STEPS - 1):
            code = self.shrink(code + self.analysis(x - self.synthesis(code)))
        estimate: Tensor = self.decoder(code)
        return estimate


def port(net: CSCNet) -> SparseCoding2d:
    """Its `reconstruct` is the network's forward."""
    return SparseCoding2d.from_conv(
        net.analysis, net.synthesis, net.decoder, iterations=STEPS - 1, threshold=net.threshold, shrink="soft_split"
    )


def load(path: Path) -> CSCNet:
    net = CSCNet()
    with np.load(path) as file:
        state = {f"{name}.weight": torch.from_numpy(file[name]) for name in ("analysis", "synthesis", "decoder")}
        net.load_state_dict(state | {"threshold": torch.from_numpy(file["threshold"]).view(-1, 1, 1)})
    return net


def denoise(network: Callable[[Tensor], Tensor], noisy: Tensor) -> Tensor:
    return average_over_shifts(network, noisy, KERNEL_SIZE, STRIDE)


@torch.no_grad()
def psnr(network: Callable[[Tensor], Tensor], image: Tensor, seed: int) -> float:
    """In dB, after denoising a (height, width) uint8 image to which seeded noise was added."""
    clean = image[None, None] / 255
    noisy = clean + NOISE * torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed))
    return -10 * float(F.mse_loss(denoise(network, noisy), clean).log10())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.cscnet", description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("images", type=Path)
    options = parser.parse_args()
    plain = load(options.weights)
    networks = plain, port(plain).reconstruct

    print(f"{'PSNR, dB':10}{'PyTorch':>10}{'ported':>10}")
    scores = []
    with np.load(options.images) as images:
        for seed, name in enumerate(sorted(images)):
            scores.append([psnr(network, torch.from_numpy(images[name]), seed) for network in networks])
            print(f"{name:10}" + "".join(f"{score:10.4f}" for score in scores[-1]), flush=True)
    print(f"{'mean':10}" + "".join(f"{score:10.4f}" for score in np.mean(scores, axis=0)))


if __name__ == "__main__":
    main()
