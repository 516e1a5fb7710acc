"""A trained run, for use from Python. `sed.load` makes one."""

__lazy_modules__ = ["sed.plots.detection"]  # matplotlib is slow to import, and only `plot` needs it.

import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from sed.audio import array_blocks
from sed.detection import TrainedDetector, Watcher
from sed.devices import choose_device
from sed.errors import InputError
from sed.events import Event
from sed.features import Recording
from sed.outputs import OutputWriter
from sed.plots.detection import Overview, plot_detection
from sed.runs import Run

Audio = str | os.PathLike[str] | ArrayLike | torch.Tensor


class SoundDetector:
    """Its methods take a path, or an array with its `sample_rate`: samples, or samples and channels in either order.

    Attributes:
        classes: The labels, in the order of the rows of `probabilities`.
        frame_seconds: The time from one column of `probabilities` to the next.
    """

    def __init__(self, run: str | os.PathLike[str], device: str = "auto") -> None:
        self._trained = TrainedDetector(Run(Path(run)), choose_device(str(device)))
        self._features = self._trained.plan.recipe.features
        self.classes = self._trained.plan.classes
        self.frame_seconds = self._features.frame_seconds

    def detect(self, audio: Audio, sample_rate: float | None = None) -> list[Event]:
        """The events in order of onset, with times in seconds."""
        return self._events(self._recording(audio, sample_rate))

    def probabilities(self, audio: Audio, sample_rate: float | None = None) -> NDArray[np.float32]:
        """Shaped (classes, frames)."""
        stretches = []
        self._events(self._recording(audio, sample_rate), lambda _, stretch: stretches.append(stretch.clone()))
        return torch.cat(stretches, dim=1).numpy()

    def plot(
        self,
        audio: Audio,
        sample_rate: float | None = None,
        *,
        out: str | os.PathLike[str],
        title: str = "",
        truth: Sequence[Event] | None = None,
        overwrite: bool = False,
    ) -> list[Event]:
        """Detect, and write a PNG of the spectrogram, the probabilities and the events, beside any true ones.

        Without `overwrite`, a file at `out` is replaced only if it is unedited output. `audio` is never replaced.
        """
        if Path(out).suffix.lower() != ".png":
            raise InputError(f"out is {out}; expected the name of a picture, such as events.png")
        inputs = [Path(audio)] if isinstance(audio, str | os.PathLike) else []
        writer = OutputWriter(inputs, overwrite, overwrite_option="overwrite=True")
        writer.check_paths([Path(out)])
        recording, overview = self._recording(audio, sample_rate), Overview()
        events = self._events(recording, overview)
        with writer.stage_file(Path(out)) as staged_path:
            plot_detection(staged_path, title, self._trained.plan, overview, recording.seconds, events, truth)
        return events

    def _events(self, recording: Recording, watch: Watcher | None = None) -> list[Event]:
        events = self._trained.detect(recording, watch)
        return [event._replace(offset=min(event.offset, recording.seconds)) for event in events]

    def _recording(self, audio: Audio, sample_rate: float | None) -> Recording:
        if isinstance(audio, str | os.PathLike):
            if sample_rate is not None:
                raise InputError("sample_rate is only for an array; a file has its own")
            return Recording.of_file(Path(audio), self._features, self._trained.device)
        if not isinstance(sample_rate, float | Real) or not 1 <= sample_rate < math.inf:
            raise InputError(f"sample_rate is {sample_rate!r}; an array needs its rate in Hz, such as 44100")
        blocks = array_blocks(_as_array(audio), float(sample_rate), self._features.sample_rate)
        return Recording("the array", blocks, self._features, self._trained.device)


def _as_array(audio: ArrayLike | torch.Tensor) -> NDArray[Any]:
    if isinstance(audio, torch.Tensor):
        return (audio.float() if audio.dtype == torch.bfloat16 else audio).numpy(force=True)
    try:
        return np.asarray(audio)
    except ValueError as error:  # Such as the pair of samples and rate that readers of audio return.
        raise InputError("audio is neither a path nor an array of samples") from error
