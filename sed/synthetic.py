"""Synthetic soundscapes, whose events are known exactly, in the layout of DCASE 2018 Task 4."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.random import Generator
from numpy.typing import NDArray

from sed.dataset import UNLABELLED, WEAK, audio_folder, table_path
from sed.events import Event
from sed.tables import TAG_COLUMNS, write_events, write_table

Signal = NDArray[np.float64]

SAMPLE_RATE = 16_000
CLIP_SECONDS = 5
TEST_AUDIO, TEST_EVENTS = Path("audio/test"), Path("metadata/test/test.csv")
_BACKGROUND_LEVEL = 0.005
_FADE_SECONDS = 0.01


def _tone(hertz: Signal, harmonics: int) -> Signal:
    phase = 2 * np.pi * np.cumsum(hertz) / SAMPLE_RATE
    order = np.arange(1, harmonics + 1)[:, None]
    return np.asarray((np.sin(order * phase) / order).sum(axis=0))


def _noise(samples: int, gain_at: Callable[[Signal], Signal], rng: Generator) -> Signal:
    hertz = np.linspace(0, SAMPLE_RATE / 2, samples // 2 + 1)
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(samples)) * gain_at(hertz), samples)


def _beep(time: Signal, rng: Generator) -> Signal:
    return _tone(np.full_like(time, rng.uniform(1500, 3000)), harmonics=1)


def _siren(time: Signal, rng: Generator) -> Signal:
    return _tone(rng.uniform(700, 1200) * (1 + 0.25 * np.sin(2 * np.pi * rng.uniform(3, 6) * time)), harmonics=3)


def _motor(time: Signal, rng: Generator) -> Signal:
    return _tone(np.full_like(time, rng.uniform(90, 180)), harmonics=12)


def _hiss(time: Signal, rng: Generator) -> Signal:
    centre = rng.uniform(4000, 6500)
    return _noise(len(time), lambda hertz: np.exp(-(((hertz - centre) / 1000) ** 2)), rng)


def _rattle(time: Signal, rng: Generator) -> Signal:
    return rng.standard_normal(len(time)) * np.exp(-8 * (time * rng.uniform(8, 12) % 1))


SOUNDS = {"beep": _beep, "hiss": _hiss, "motor": _motor, "rattle": _rattle, "siren": _siren}


def soundscape(rng: Generator) -> tuple[Signal, list[Event]]:
    """One to three different sounds, which may overlap, 3 to 18 dB above a rumble."""
    audio = _noise(CLIP_SECONDS * SAMPLE_RATE, lambda hertz: 1 / np.sqrt(hertz + 50), rng)
    audio /= audio.std()
    events = []
    for label in rng.choice(list(SOUNDS), rng.integers(1, 4), replace=False).tolist():
        time = np.arange(int(rng.uniform(0.4, 2.0) * SAMPLE_RATE)) / SAMPLE_RATE
        sound = SOUNDS[label](time, rng) * np.minimum(1, np.minimum(time, time[::-1]) / _FADE_SECONDS)
        start = int(rng.integers(len(audio) - len(sound)))
        audio[start : start + len(sound)] += sound / sound.std() * 10 ** (rng.uniform(3, 18) / 20)
        events.append(Event(start / SAMPLE_RATE, (start + len(sound)) / SAMPLE_RATE, label))
    return _BACKGROUND_LEVEL * audio, sorted(events)


def write_dataset(data: Path, weak: int, unlabelled: int, test: int, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)

    def write_clips(folder: Path, count: int) -> dict[str, list[Event]]:
        folder.mkdir(parents=True, exist_ok=True)
        events = {}
        for name in (f"{folder.name}_{index:03d}.wav" for index in range(count)):
            audio, events[name] = soundscape(rng)
            soundfile.write(folder / name, audio, SAMPLE_RATE)
        return events

    tagged = write_clips(audio_folder(data, WEAK), weak)
    tags = [(name, ",".join(event.label for event in events)) for name, events in tagged.items()]
    write_table(table_path(data, WEAK), [TAG_COLUMNS, *tags])
    untagged = write_clips(audio_folder(data, UNLABELLED), unlabelled)
    write_table(table_path(data, UNLABELLED), [["filename"], *([name] for name in untagged)])
    write_events(data / TEST_EVENTS, write_clips(data / TEST_AUDIO, test))
