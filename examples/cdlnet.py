"""Train a denoiser in the style of CDLNet (Janjušević, Khalilian-Gourtani and Wang, 2022), in PyTorch and ported.

Each step has weights of its own, and thresholds that grow with each image's level of noise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.twins import Batch, print_losses, train_twins
from lobcod_ops.nn import SparseCoding2d


class CDLNet(nn.Module):
    """In plain PyTorch, for images whose sides are multiples of the stride."""

    def __init__(self, steps: int = 10, atoms: int = 169, kernel_size: int = 7, stride: int = 2) -> None:
        super().__init__()
        geometry = kernel_size, stride, kernel_size // 2
        self.analyses = nn.ModuleList(nn.Conv2d(1, atoms, *geometry, bias=False) for _ in range(steps))
        # The first step has no code to synthesise, so the first of these is the decoder.
        self.syntheses = nn.ModuleList(
            nn.ConvTranspose2d(atoms, 1, *geometry, output_padding=stride - 1, bias=False) for _ in range(steps)
        )
        start = SparseCoding2d(1, atoms, *geometry).weight.detach()  # Random atoms of spectral norm 1.
        for conv in [*self.analyses, *self.syntheses]:
            conv.weight = nn.Parameter(start.clone())
        self.thresholds = nn.Parameter(torch.full((steps, atoms, 1, 1), 0.01))
        self.slopes = nn.Parameter(torch.full((steps, atoms, 1, 1), 0.1))

    def shrink(self, v: Tensor, step: int, noise_level: Tensor) -> Tensor:
        return v.sign() * F.relu(v.abs() - (self.thresholds[step] + noise_level * self.slopes[step]))

    def forward(self, noisy: Tensor, noise_level: Tensor) -> Tensor:
        mean = noisy.mean((2, 3), keepdim=True)
        x = noisy - mean
        code = self.shrink(self.analyses[0](x), 0, noise_level)
        for step in range(1, len(self.analyses)):
            code = self.shrink(code + self.analyses[step](x - self.syntheses[step](code)), step, noise_level)
        estimate: Tensor = self.syntheses[0](code)
        return estimate + mean


class PortedCDLNet(nn.Module):
    def __init__(self, net: CDLNet) -> None:
        super().__init__()
        self.layer = SparseCoding2d.from_conv(
            net.analyses, net.syntheses, net.syntheses[0],
            threshold=list(net.thresholds), threshold_slope=list(net.slopes),
        )  # fmt: skip

    def forward(self, noisy: Tensor, noise_level: Tensor) -> Tensor:
        mean = noisy.mean((2, 3), keepdim=True)
        return self.layer.reconstruct(noisy - mean, noise_level=noise_level) + mean


def noisy_images(batch: int, size: int) -> Batch:
    """Smooth shades with sharp edges, each image with its own level of noise."""
    shades = F.interpolate(torch.rand(batch, 2, size // 16 + 1, size // 16 + 1), size, mode="bicubic")
    clean = 0.5 * shades[:, :1] + 0.4 * (shades[:, 1:] > 0.5)
    noise_level = torch.empty(batch, 1, 1, 1).uniform_(15 / 255, 50 / 255)
    return (clean + noise_level * torch.randn_like(clean), noise_level), clean


def main() -> None:
    torch.manual_seed(0)
    plain = CDLNet(atoms=64)
    print_losses(train_twins(plain, PortedCDLNet(plain), (noisy_images(8, 48) for _ in range(101)), 1e-3))


if __name__ == "__main__":
    main()
