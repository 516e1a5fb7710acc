"""Turns a teacher's predictions into a label for each frame.

Tags alone teach a detector to fire on the most telling part of a sound, and to go on firing through its pauses. So a
suspicion of the teacher's can be enough for a label, but only at frames where the class can be heard.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sed.decoding import highest_nearby, stretched
from sed.models import Prediction
from sed.recipes import Recipe
from sed.spectrograms import decibels, noise_floor, power

UNKNOWN = 0.5
"""Between absent and present, so that the larger of two labels is right for a mixture."""

_SURELY_ABSENT, _SURELY_PRESENT = 0.2, 0.7  # The teacher's probabilities.
# Beliefs, which are shares of the class's highest probability in the clip.
_SUSPECTED, _BELIEVED = 0.25, 0.4
_BRIEF_NEEDS, _SUSTAINED_NEEDS = (_SUSPECTED, 0.6), (0.03, 0.15)  # Alone, and while another class is heard.
_SUSTAINED_SECONDS, _SUSTAINED_SHARE = 2.5, 0.8
_FAINTEST_DB = 3.0  # Above the noise floor. A lower level says nothing of a sound's times.
_FILLING_SHARE = 0.9  # Of a clip's frames.
_BRIDGED_SECONDS = 0.15  # A shorter dip is no pause.


def label_frames(log_mels: Tensor, teacher: Prediction, tags: Tensor, recipe: Recipe) -> Tensor:
    """0, `UNKNOWN` or 1 for (clips, classes, frames). The first clips have `tags`, and the rest get the teacher's."""
    guessed = teacher.tags[len(tags) :]
    tags = torch.cat([tags, torch.where(guessed > _SURELY_PRESENT, 1.0, UNKNOWN * (guessed > _SURELY_ABSENT))])
    probability = stretched(teacher.frames, log_mels.shape[2])
    belief = probability / probability.amax(2, keepdim=True).clamp_min(1e-12)
    labels = suspected = (belief > _SUSPECTED).float()
    if share := recipe.training.audible_share:
        frame_seconds = recipe.features.frame_seconds
        level, usual = _levels(log_mels, belief)
        audible = _bridged(level > share * usual, round(_BRIDGED_SECONDS / frame_seconds / 2))
        present = _convincing(belief * audible * (tags[..., None] > 0), frame_seconds)
        # A sound that fills its clip may be its own noise floor. Then quiet frames are no pauses, and none is absent.
        is_floor = usual < _FAINTEST_DB
        fills = is_floor | (suspected.mean(2, keepdim=True) > _FILLING_SHARE)
        is_sure = (probability > _SURELY_PRESENT) & (audible | is_floor)
        labels = torch.where(fills, torch.where(is_sure, 1.0, UNKNOWN), present)
    return torch.where(tags[..., None] == 1, labels, tags[..., None])


def _convincing(belief: Tensor, frame_seconds: float) -> Tensor:
    """Where a belief is enough for a label.

    Under another sound, every frame is audible. Unless it needs more belief there, a brief sound's label spreads as the
    teacher learns from it. A sustained sound has the opposite fault: it breaks up wherever the other one is louder.
    """
    suspected = (belief > _SUSPECTED).long()
    is_overlapped = suspected.sum(1, keepdim=True) > suspected
    span = min(math.ceil(_SUSTAINED_SECONDS / frame_seconds), belief.shape[2])
    is_sustained = F.avg_pool1d((belief > _BELIEVED).float(), span, stride=1).amax(2, keepdim=True) > _SUSTAINED_SHARE
    alone, overlapped = (torch.where(is_sustained, *pair) for pair in zip(_SUSTAINED_NEEDS, _BRIEF_NEEDS, strict=True))
    return belief > torch.where(is_overlapped, overlapped, alone)


def _levels(log_mels: Tensor, belief: Tensor) -> tuple[Tensor, Tensor]:
    """In dB above the noise floor, over the bands that each class raises: at each frame, and while it is believed."""
    excess = log_mels - noise_floor(log_mels)
    when = F.normalize(belief.square(), p=1, dim=2)
    bands = F.normalize((when @ excess.mT).clamp_min(0.1), p=1, dim=2)
    level = decibels(bands @ power(excess))
    return level, (when * level).sum(2, keepdim=True)


def _bridged(flags: Tensor, reach: int) -> Tensor:
    """With gaps of up to twice `reach` filled."""
    return highest_nearby(1 - highest_nearby(flags.float(), reach), reach) == 0
