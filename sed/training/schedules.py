"""Values that follow the progress of training, which goes from 0 to 1."""

import math

from sed.recipes import Training

_WARM_UP = 0.03


def beta(progress: float, settings: Training) -> float:
    return _ramp(progress, settings.beta_ramp)


def consistency(progress: float, settings: Training) -> float:
    return math.exp(-5 * (1 - _ramp(progress, settings.consistency_ramp)) ** 2)


def teaches(progress: float, settings: Training) -> bool:
    """Whether a teacher has begun. Labels do not fade in, so until then unlabelled clips are of no use."""
    return settings.consistency_on != "labels" or progress >= settings.consistency_ramp


def learning_rate(progress: float, settings: Training) -> float:
    if settings.rate_schedule == "constant":
        return settings.learning_rate
    warm_up = 0.1 + 0.9 * _ramp(progress, _WARM_UP)
    return settings.learning_rate * warm_up * (1 + math.cos(math.pi * progress)) / 2


def _ramp(progress: float, length: float) -> float:
    return 1.0 if progress >= length else progress / length
