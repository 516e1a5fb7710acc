"""From frame probabilities to events."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from sed.events import Event
from sed.recipes import Decoding

_RESTING_QUANTILE = 0.2
_SLOPE_SECONDS = 0.25  # About how long a probability takes to rise at an onset.


class Curves(NamedTuple):
    """What decoding needs at each frame."""

    probability: NDArray[np.float32]
    tagged: NDArray[np.float32]  # The probability, or 0 where the clip's tag is below `tag_threshold`.
    edge: NDArray[np.float32]  # See `edge_thresholds`.


def stretched(frames: Tensor, length: int) -> Tensor:
    """A network's (clips, frames, classes) as (clips, classes, length), at the frame rate of the features."""
    return F.interpolate(frames.mT, length, mode="linear")


def edge_thresholds(probabilities: Tensor, settings: Sequence[Decoding], frame_seconds: float) -> Tensor:
    """Where events begin and end, at each of (clips, classes, frames).

    A detector is sure of the most telling part of a sound. Over the rest, its probability is low, but still far above
    where it rests. So the edge is low, except beside a peak, whose slopes would make its event too long. A sudden fall
    from a peak therefore ends an event, even if the probability stays above the low edge.
    """
    values = [(each.edge_level, each.threshold, each.peak_share) for each in settings]
    edge_level, threshold, peak_share = probabilities.new_tensor(values).T[..., None]
    logits = probabilities.logit(eps=1e-7)
    resting, peak = logits.quantile(_RESTING_QUANTILE, dim=-1, keepdim=True), logits.amax(-1, keepdim=True)
    lowest = torch.where(edge_level < 1, torch.lerp(resting, peak, edge_level).sigmoid().minimum(threshold), threshold)
    return lowest.maximum(peak_share * highest_nearby(probabilities, round(_SLOPE_SECONDS / frame_seconds)))


def highest_nearby(values: Tensor, reach: int) -> Tensor:
    """Of (clips, classes, frames), within `reach` frames to each side."""
    return F.max_pool1d(values, 2 * reach + 1, stride=1, padding=reach)


class Decoder:
    """Finds one class's events in curves that come in blocks.

    An event is a run of frames above the edge, median filtered, in which `tagged` somewhere passes the threshold.
    """

    def __init__(self, label: str, frame_seconds: float, settings: Decoding) -> None:
        self._label, self._frame_seconds, self._threshold = label, frame_seconds, settings.threshold
        self._reach = round(settings.median_seconds / frame_seconds / 2)  # Of the filter, to each side.
        self._pending = np.empty((2, 0), bool)  # Above the edge, and above the threshold: what the filter still needs.
        self._done = 0
        self._runs: list[tuple[int, int, bool]] = []  # Start, end, and whether it passes. Only the last may not.

    def push(self, curves: Curves) -> None:
        flags = np.stack([curves.probability > curves.edge, curves.tagged > self._threshold])
        if not self._done and not self._pending.size:
            self._pending = flags[:, :1].repeat(self._reach, axis=1)
        self._filter(flags)

    def finish(self) -> list[Event]:
        self._filter(self._pending[:, -1:].repeat(self._reach, axis=1))
        seconds = self._frame_seconds
        return [Event(start * seconds, end * seconds, self._label) for start, end, passes in self._runs if passes]

    def _filter(self, flags: NDArray[np.bool_]) -> None:
        self._pending = np.concatenate([self._pending, flags], axis=1)
        above, passing = self._pending
        width, counts = 2 * self._reach + 1, np.concatenate([[0], above.cumsum()])
        active = counts[width:] - counts[:-width] > self._reach
        for start, end in np.flatnonzero(np.diff(active, prepend=False, append=False)).reshape(-1, 2).tolist():
            self._add_run(self._done + start, self._done + end, bool(passing[self._reach :][start:end].any()))
        self._pending, self._done = self._pending[:, len(active) :], self._done + len(active)

    def _add_run(self, start: int, end: int, passes: bool) -> None:
        if self._runs:
            last_start, last_end, last_passes = self._runs[-1]
            if last_end == start:  # It goes on from the block before.
                start, passes = last_start, passes or last_passes
            if last_start == start or not last_passes:
                self._runs.pop()
        self._runs.append((start, end, passes))
