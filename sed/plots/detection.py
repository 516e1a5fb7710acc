"""Draws a recording with what was detected in it."""

from collections.abc import Sequence
from pathlib import Path

import librosa
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MultipleLocator
from numpy.typing import NDArray
from torch import Tensor

from sed.events import Event
from sed.plots.canvas import BLUE, ORANGE, canvas, legible
from sed.recipes import Features
from sed.runs import Plan

_RANGE_DB = 70
_MOST_COLUMNS = 2000
_MOST_LANES = 40
_TICK_SECONDS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 86_400)


class Overview:
    """Watches a detection, and keeps as much as a picture can show: each column has the maxima of `stride` frames."""

    def __init__(self) -> None:
        self.stride = 1
        self._columns = self._loose = torch.empty(
            0
        )  # Log-mels over probabilities; the loose frames fill no column yet.

    def __call__(self, log_mel: Tensor, probabilities: Tensor) -> None:
        self._loose = torch.cat([self._loose, torch.cat([log_mel, probabilities])], dim=-1)
        if whole := self._loose.shape[1] // self.stride * self.stride:
            self._columns = torch.cat([self._columns, F.max_pool1d(self._loose[:, :whole], self.stride)], dim=-1)
            self._loose = self._loose[:, whole:]
        while self._columns.shape[-1] > _MOST_COLUMNS:
            if self._columns.shape[1] % 2:
                self._loose = torch.cat([self._columns[:, -1:].expand(-1, self.stride), self._loose], dim=1)
            self._columns, self.stride = F.max_pool1d(self._columns, 2), 2 * self.stride

    def columns(self) -> NDArray[np.float32]:
        last = [self._loose.amax(1, keepdim=True)] if self._loose.numel() else []
        return torch.cat([self._columns, *last], dim=-1).numpy()


def plot_detection(
    path: Path,
    title: str,
    plan: Plan,
    overview: Overview,
    seconds: float,
    events: Sequence[Event],
    truth: Sequence[Event] | None = None,
) -> None:
    """Write a PNG: the spectrogram, and below it a lane for each class with its probability and its events."""
    features = plan.recipe.features
    log_mel, probabilities = np.split(overview.columns(), [features.mels])
    times = np.arange(log_mel.shape[1] + 1) * overview.stride * features.frame_seconds
    lanes = np.sort(np.argsort(-probabilities.max(1), kind="stable")[:_MOST_LANES])
    classes = [plan.classes[lane] for lane in lanes]

    lanes_height = 0.5 + 0.38 * len(classes)
    with canvas(path, 11, 3.6 + lanes_height) as figure:
        above, below = figure.subplots(2, sharex=True, height_ratios=[2.8, lanes_height])
        above.set_title(*legible(title, columns=80))
        _draw_spectrogram(above, log_mel, times[-1], features)
        for lane, probability in enumerate(probabilities[lanes]):
            below.stairs(lane + 0.45 - 0.9 * probability, times, baseline=lane + 0.45, fill=True, color="0.82", lw=0)
            below.axhline(lane + 0.5, color="0.9", linewidth=0.6)
        legend = [Patch(color="0.82", label="probability"), Patch(color=ORANGE, label="detected")]
        _draw_events(below, events, classes, ORANGE, top=0.03)
        if truth is not None:
            _draw_events(below, truth, classes, BLUE, top=-0.28)
            legend.append(Patch(color=BLUE, label="true"))
        _label_lanes(below, classes, len(plan.classes))
        _label_time(below, seconds)
        figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)


def _draw_spectrogram(axes: Axes, log_mel: NDArray[np.float32], seconds: float, features: Features) -> None:
    extent, lowest = (0, seconds, -0.5, features.mels - 0.5), max(log_mel.min(), log_mel.max() - _RANGE_DB)
    axes.imshow(log_mel, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=float(lowest))
    centres = librosa.mel_frequencies(features.mels + 2, fmax=features.sample_rate / 2)[1:-1]
    bands = np.linspace(0, features.mels - 1, 5).round().astype(int)
    axes.set_yticks(bands, [f"{centres[band] / 1000:.2g}" for band in bands])
    axes.set_ylabel("frequency (kHz)")


def _draw_events(axes: Axes, events: Sequence[Event], classes: Sequence[str], colour: str, top: float) -> None:
    for lane, label in enumerate(classes):
        spans = [(event.onset, event.offset - event.onset) for event in events if event.label == label]
        axes.broken_barh(spans, (lane + top, 0.25), color=colour, linewidth=0.5)  # The outline shows the briefest.


def _label_lanes(axes: Axes, classes: Sequence[str], all_classes: int) -> None:
    texts, fonts = zip(*(legible(label, columns=30) for label in classes), strict=True)
    axes.set_yticks(range(len(classes)), texts)
    for tick, font in zip(axes.get_yticklabels(), fonts, strict=True):
        tick.set(**font)
    axes.set_ylim(len(classes) - 0.5, -0.5)
    if len(classes) < all_classes:
        axes.set_ylabel(f"the likeliest {len(classes)} of {all_classes} classes")


def _label_time(axes: Axes, seconds: float) -> None:
    axes.set(xlim=(0, seconds), xlabel="time (s)" if seconds <= 120 else "time (h:mm:ss)")
    if seconds > 120:
        step = min(_TICK_SECONDS, key=lambda step: abs(seconds / step - 7))
        axes.xaxis.set_major_locator(MultipleLocator(step))
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda t, _: f"{t // 3600:.0f}:{t // 60 % 60:02.0f}:{t % 60:02.0f}")
        )
