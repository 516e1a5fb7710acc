"""Random changes to spectrograms of (clips, mels, frames) in dB, which their labels follow."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sed.recipes import Augmentation
from sed.spectrograms import SILENCE_DB, decibels, noise_floor, power

_EQUALIZER_KNOTS = 5
_NOISE_DB = 3.0  # How far steady noise rises above its floor.
_NARROWEST_SHARE = 0.65  # Of the bands, that a low-pass leaves. Telephone audio fills three quarters of the default's.
_EMPTY_BAND_DB = 30.0  # How far above digital silence the bands past a low-pass may lie.


class Labelled(NamedTuple):
    """Spectrograms, and what is known of them. Mixing takes the larger of two labels."""

    log_mels: Tensor
    tags: Tensor  # (clips, classes)
    frames: Tensor  # (clips, classes, frames). Either kind of label may have no classes.


def augment(clips: Labelled, settings: Augmentation) -> Labelled:
    """Each clip in a variation of its own, and for a share of them, a variation of its neighbour on top."""
    if not len(clips.log_mels):
        return clips
    log_mels, tags, frames = _varied(clips, settings)
    if settings.mix_share and len(log_mels) > 1:
        added = _varied(Labelled(*(part.roll(1, dims=0) for part in clips)), settings)
        chosen = _for_each(log_mels) < settings.mix_share
        log_mels = decibels(power(log_mels).addcmul_(power(added.log_mels), chosen))
        tags, frames = tags.maximum(chosen[..., 0] * added.tags), frames.maximum(chosen * added.frames)
    return Labelled(_with_bands_missing(log_mels, settings), tags, frames)


def _varied(clips: Labelled, settings: Augmentation) -> Labelled:
    log_mels, tags, frames = clips
    length = log_mels.shape[2]
    start = _for_each(log_mels) * length * settings.roll
    pace = _within(settings.stretch, log_mels).exp()
    times = (start + pace * torch.arange(length, device=log_mels.device)).long() % length
    log_mels, frames = (rows.take_along_dim(times, dim=2) for rows in (log_mels, frames))
    if tags.numel() and frames.numel():  # A slower pace leaves part of the clip out, and perhaps a whole sound.
        tags = tags * (frames.any(2) == clips.frames.any(2))
    return Labelled(_recoloured(log_mels, settings), tags, frames)


def _recoloured(log_mels: Tensor, settings: Augmentation) -> Tensor:
    clips, mels, _ = log_mels.shape
    if settings.mel_shift:
        bands = torch.arange(mels, device=log_mels.device)
        sources = (bands[:, None] + _within(settings.mel_shift, log_mels)).clamp(0, mels - 1)
        log_mels = (1 - (sources - bands).abs()).relu() @ log_mels  # Each band lies between two of the old.
    if settings.contrast:
        foreground = (log_mels - noise_floor(log_mels) - _NOISE_DB).relu_()
        log_mels = log_mels.addcmul(foreground, _within(settings.contrast, log_mels).expm1())
    knots = settings.equalizer_db * torch.randn(clips, 1, _EQUALIZER_KNOTS, device=log_mels.device)
    equalizer = F.interpolate(knots, mels, mode="linear", align_corners=True).mT
    return log_mels + (equalizer + _within(settings.gain_db, log_mels))


def _with_bands_missing(log_mels: Tensor, settings: Augmentation) -> Tensor:
    mels = log_mels.shape[1]
    bands = torch.arange(mels, device=log_mels.device)[:, None]
    if settings.mel_mask:
        lowest, width = mels * _for_each(log_mels), settings.mel_mask * _for_each(log_mels)
        log_mels = torch.where((bands >= lowest) & (bands < lowest + width), noise_floor(log_mels), log_mels)
    if settings.low_pass_share:
        kept = mels * (1 - (1 - _NARROWEST_SHARE) * _for_each(log_mels))
        is_cut = (_for_each(log_mels) < settings.low_pass_share) & (bands > kept)
        log_mels = torch.where(is_cut, SILENCE_DB + _EMPTY_BAND_DB * _for_each(log_mels), log_mels)
    return log_mels


def _for_each(log_mels: Tensor) -> Tensor:
    """A number from 0 to 1 for each clip, (clips, 1, 1)."""
    return torch.rand(len(log_mels), 1, 1, device=log_mels.device)


def _within(limit: float, log_mels: Tensor) -> Tensor:
    return limit * (2 * _for_each(log_mels) - 1)
