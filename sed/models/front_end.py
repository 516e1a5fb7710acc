"""From log-mels in dB to the encoder's input."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sed.recipes import Features
from sed.spectrograms import noise_floor

_SMALLEST_DEVIATION_DB = 1.0  # A band that the training audio leaves empty must not be blown up.


class FrontEnd(nn.Module):
    """Standardises each band by the statistics of the training clips."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: Features) -> None:
        super().__init__()
        self.above_floor = settings.above_floor
        self.channels = 2 if settings.above_floor else 1
        self.register_buffer("mean", torch.zeros(settings.mels, 1))
        self.register_buffer("deviation", torch.ones(settings.mels, 1))

    def fit(self, batches: Iterable[Tensor]) -> None:
        # Running sums: a small tensor kept for each batch would stop malloc from reusing the batch's memory.
        sums, clips = torch.zeros(2, *self.mean.shape, dtype=torch.float64), 0
        for batch in batches:
            sums += torch.stack([batch.float().pow(power).mean(2, keepdim=True).sum(0) for power in (1, 2)])
            clips += len(batch)
        first, second = sums / clips
        self.mean.copy_(first)
        self.deviation.copy_((second - first**2).clamp_min(_SMALLEST_DEVIATION_DB**2).sqrt())

    def forward(self, log_mels: Tensor) -> Tensor:
        """(clips, mels, frames) to (clips, channels, mels, frames), channels-last as the kernels like it."""
        origins = [self.mean, noise_floor(log_mels)] if self.above_floor else [self.mean]
        return torch.stack([(log_mels - origin) / self.deviation for origin in origins], dim=-1).movedim(-1, 1)
