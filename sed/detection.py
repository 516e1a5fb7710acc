"""Applies a trained run to a spectrogram of any length, in constant memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sed.decoding import Curves, Decoder, edge_thresholds, stretched
from sed.events import Event
from sed.models import predict
from sed.runs import Run
from sed.spectrograms import as_clip, silent_frames, windows

Watcher = Callable[[Tensor, Tensor], object]  # Is shown each stretch's log-mels and probabilities, (rows, frames).

_WINDOWS_A_BATCH = 8


class TrainedDetector:
    """Reads windows as long as a training clip. They overlap by half and are cross-faded, so none cuts an event."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.plan, self.device = run.read_plan(), device
        self.ensemble = [detector.to(device) for detector in run.read_ensemble(self.plan)]
        self.decoding = {label: self.plan.decoding_of(label) for label in self.plan.classes}

    def detect(self, log_mel: Iterable[Tensor], watch: Watcher | None = None) -> list[Event]:
        """The events in a spectrogram that comes in blocks of (mels, frames)."""
        features = self.plan.recipe.features
        decoders = [Decoder(label, features.frame_seconds, settings) for label, settings in self.decoding.items()]
        for stretch, curves in self._cross_faded(windows(log_mel, features.frames, features.frames // 2)):
            for decoder, of_class in zip(decoders, curves.numpy(), strict=True):
                decoder.push(Curves(*of_class))
            if watch is not None:
                watch(stretch, curves[:, 0])
        return sorted(event for decoder in decoders for event in decoder.finish())

    def _cross_faded(self, placed: Iterator[tuple[int, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        """One stretch after another: its log-mels, and its `Curves` as (classes, 3, frames)."""
        fade = torch.bartlett_window(self.plan.recipe.features.frames + 2, periodic=False)[1:-1]
        # Sums over the windows so far, for the frames of the last one.
        last_start, last, total, weight = 0, torch.empty(0), torch.zeros(1, 1, 0), torch.zeros(0)
        while batch := list(itertools.islice(placed, _WINDOWS_A_BATCH)):
            for (start, window), curves in zip(batch, self._curves([window for _, window in batch]), strict=True):
                if done := start - last_start:
                    yield last[:, :done], total[..., :done] / weight[:done]
                length = window.shape[1]
                room = (0, length - len(weight[done:]))
                total = F.pad(total[..., done:], room) + fade[:length] * curves[..., :length]
                weight = F.pad(weight[done:], room) + fade[:length]
                last_start, last = start, window
        yield last, total / weight

    def _curves(self, batch: list[Tensor]) -> Tensor:
        """`Curves` for each window, as (windows, classes, 3, frames)."""
        features, settings = self.plan.recipe.features, list(self.decoding.values())
        length, tag_threshold = features.frames, torch.tensor([[each.tag_threshold] for each in settings])
        frames, tags = predict(self.ensemble, [torch.stack([as_clip(window, length) for window in batch])])
        probability = stretched(frames, length)
        edge = edge_thresholds(probability, settings, features.frame_seconds)
        silent = torch.stack([F.pad(silent_frames(window), (0, length - window.shape[1])) for window in batch])
        probability = probability.masked_fill(silent[:, None], 0)
        return torch.stack([probability, probability * (tags[..., None] >= tag_threshold), edge], dim=2)
