"""Learn the waveforms in a noisy 1-D recording with a FISTA autoencoder, in PyTorch and ported.

The encoder is FISTA on the lasso, the decoder is its dictionary, and only that dictionary is learned.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.twins import Batch, print_losses, train_twins
from lobcod_ops.nn import SparseCoding1d

STEP_SIZE = 0.5  # Leaves the dictionary, whose spectral norm starts at 1, room to grow.
LAM = 0.1


class FistaAutoencoder(nn.Module):
    """In plain PyTorch, for signals whose length is a multiple of the stride."""

    def __init__(self, steps: int = 16, atoms: int = 64, kernel_size: int = 32, stride: int = 4) -> None:
        super().__init__()
        self.steps = steps
        geometry = kernel_size, stride, (kernel_size - stride) // 2
        self.conv = nn.Conv1d(1, atoms, *geometry, bias=False)
        self.conv.weight = SparseCoding1d(1, atoms, *geometry).weight  # Random atoms of spectral norm 1.

    def decode(self, code: Tensor) -> Tensor:
        return F.conv_transpose1d(code, self.conv.weight, None, self.conv.stride, int(self.conv.padding[0]))

    def forward(self, x: Tensor) -> Tensor:
        code = start = F.softshrink(STEP_SIZE * self.conv(x), STEP_SIZE * LAM)
        t = (1 + math.sqrt(5)) / 2  # After the first step, at which it was 1.
        for _ in range(self.steps - 1):
            previous, code = code, F.softshrink(start + STEP_SIZE * self.conv(x - self.decode(start)), STEP_SIZE * LAM)
            previous_t, t = t, (1 + math.sqrt(1 + 4 * t * t)) / 2
            start = code + (previous_t - 1) / t * (code - previous)
        return self.decode(code)


class PortedFistaAutoencoder(nn.Module):
    def __init__(self, net: FistaAutoencoder) -> None:
        super().__init__()
        self.layer = SparseCoding1d.from_conv(
            net.conv, iterations=net.steps - 1, momentum=True,
            step_size=STEP_SIZE, threshold=STEP_SIZE * LAM, learn_threshold=False,
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        return self.layer.reconstruct(x)


def noisy_recordings(batch: int, length: int) -> Batch:
    """Three damped waves, at random times and strengths."""
    time = torch.arange(24.0)
    waves = torch.sin(time * torch.tensor([0.3, 0.7, 1.3]).view(3, 1, 1)) * torch.exp(-time / 8)
    spikes = torch.randn(batch, 3, length) * (torch.rand(batch, 3, length) < 0.01)
    clean = 2 * F.conv_transpose1d(spikes, waves)[..., :length]
    return (clean + 0.1 * torch.randn_like(clean),), clean


def main() -> None:
    torch.manual_seed(0)
    plain = FistaAutoencoder()
    batches = (noisy_recordings(4, 2000) for _ in range(101))
    print_losses(train_twins(plain, PortedFistaAutoencoder(plain), batches, 3e-4))


if __name__ == "__main__":
    main()
