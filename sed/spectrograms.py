"""Operations on log-mel spectrograms, shaped (..., mels, frames) and in dB."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

SILENCE_DB = -100.0
_NEPERS_PER_DB = math.log(10) / 10
_FLOOR_BLOCK = 8  # Frames to average first, so that the floor is the level of steady noise, not of its dips.
_FLOOR_QUANTILE = 0.2


def power(log_mel: Tensor) -> Tensor:
    return (log_mel * _NEPERS_PER_DB).exp_()


def decibels(powers: Tensor) -> Tensor:
    return powers.log().div_(_NEPERS_PER_DB)


def noise_floor(log_mel: Tensor) -> Tensor:
    """Each band's level in its quiet stretches: (..., mels, 1)."""
    block = min(_FLOOR_BLOCK, log_mel.shape[-1])
    levels = log_mel.unfold(-1, block, block).mean(-1)
    return levels.kthvalue(1 + int(_FLOOR_QUANTILE * levels.shape[-1]), keepdim=True).values


def silent_frames(log_mel: Tensor) -> Tensor:
    """Where one spectrogram, (mels, frames), is digital silence."""
    return log_mel.amax(0) < SILENCE_DB + 0.1


def as_clip(log_mel: Tensor, frames: int) -> Tensor:
    """What the network sees of a window: its digital silence, and the time up to `frames`, become its noise floor."""
    log_mel = _fill_silence(log_mel)
    if missing := frames - log_mel.shape[1]:
        return torch.cat([log_mel, noise_floor(log_mel).expand(-1, missing)], dim=1)
    return log_mel


def windows(blocks: Iterable[Tensor], size: int, step: int, slack: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Cover a spectrogram that comes in blocks with windows, each given with its first frame.

    The last window ends with the spectrogram, unless it would add only `slack` frames or fewer. A window is shorter
    than `size` only if the whole spectrogram is.
    """
    kept, total, start, covered = torch.empty(0), 0, 0, 0
    for block in blocks:
        kept = torch.cat([kept[..., -size:], block], dim=-1)
        total += block.shape[1]
        while start + size <= total:
            yield start, kept[:, start - total :][:, :size]
            covered, start = start + size, start + step
    if total - covered > (slack if covered else 0):
        yield max(0, total - size), kept[:, -size:]


def _fill_silence(log_mel: Tensor) -> Tensor:
    """Put the rest's noise floor in place of digital silence, which would otherwise pass for the floor itself."""
    silent = silent_frames(log_mel)
    return log_mel if silent.all() else torch.where(silent, noise_floor(log_mel[:, ~silent]), log_mel)
