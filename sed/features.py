"""Audio to log-mel spectrograms."""

import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import librosa
import torch
import torch.nn.functional as F
from torch import Tensor

from sed.audio import file_blocks
from sed.devices import CPU
from sed.errors import InputError
from sed.recipes import Features
from sed.soundfiles import Samples
from sed.spectrograms import SILENCE_DB


class Recording:
    """librosa's log-mel spectrogram of some audio, in dB. It comes once, in blocks of (mels, frames).

    The blocks are computed on `device`, and returned on the CPU.
    """

    def __init__(self, name: str, blocks: Iterable[Samples], settings: Features, device: torch.device = CPU) -> None:
        self.name, self.settings, self.device = name, settings, device
        self._blocks = blocks
        self._samples = 0

    @classmethod
    def of_file(cls, path: Path, settings: Features, device: torch.device = CPU) -> "Recording":
        return cls(str(path), file_blocks(path, settings.sample_rate), settings, device)

    @property
    def seconds(self) -> float:
        """Of what has been read."""
        return self._samples / self.settings.sample_rate

    def __iter__(self) -> Iterator[Tensor]:
        window, hop = self.settings.window, self.settings.hop
        pending, done = torch.zeros(window // 2), 0  # A frame is centred on its time.
        for block in self._blocks:
            self._samples += len(block)
            pending = torch.cat([pending, torch.from_numpy(block)])
            if (frames := (len(pending) - max(window, hop)) // hop + 1) > 0:
                yield self._log_mel(pending, frames)
                pending, done = pending[frames * hop :], done + frames
        if not self._samples:
            raise InputError(f"{self.name} has no samples")
        if frames := math.ceil(self._samples / hop) - done:
            yield self._log_mel(F.pad(pending, (0, window)), frames)

    def _log_mel(self, samples: Tensor, frames: int) -> Tensor:
        """torch does the transform, since it is faster and needs no warm-up."""
        window, hop = self.settings.window, self.settings.hop
        taper, filters = _create_transform(self.settings, self.device)
        spectrum = torch.fft.rfft(samples.to(self.device).unfold(0, window, hop)[:frames] * taper)
        power = spectrum.real.square() + spectrum.imag.square()
        log_mel: Tensor = (10 * (filters @ power.T).clamp_min(10 ** (SILENCE_DB / 10)).log10()).cpu()
        if not log_mel.isfinite().all():
            raise InputError(f"{self.name} has samples that are not finite, or absurdly large")
        return log_mel


@functools.cache
def _create_transform(settings: Features, device: torch.device) -> tuple[Tensor, Tensor]:
    """The window function and the mel filters."""
    filters = librosa.filters.mel(sr=settings.sample_rate, n_fft=settings.window, n_mels=settings.mels)
    return torch.hann_window(settings.window).to(device), torch.from_numpy(filters).to(device)
