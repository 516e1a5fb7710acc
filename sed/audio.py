"""Reads audio from files and arrays, as blocks of one channel, so that its length does not matter."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr  # type: ignore[import-untyped]
from numpy.typing import NDArray

from sed.errors import InputError
from sed.files import is_file
from sed.soundfiles import Samples, block_size, parts

_MOST_CHANNELS = 1024  # As in libsndfile.
_LOUDEST = 16  # Processing may take floats past 1, but only integers that were never scaled come this far.
_INVERTED_CORRELATION = -0.5  # Below it, the mean of two equally loud channels has lost more than 6 dB.


def file_blocks(path: Path, sample_rate: int) -> Iterator[Samples]:
    """The mean of a file's channels, at `sample_rate`."""
    try:
        if not is_file(path):
            raise InputError(f"{path} does not exist")
        for part in parts(path):
            yield from _converted(part.blocks, part.sample_rate, sample_rate)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is no readable audio: {error.error_string}") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error


def array_blocks(array: NDArray[Any], own_rate: float, sample_rate: int) -> Iterator[Samples]:
    """Likewise for an array. Of two axes the shorter is the channels, and integers are scaled as in a WAV file."""
    if array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < min(array.shape) <= _MOST_CHANNELS):
        raise InputError(f"the array has shape {array.shape}; expected samples, or samples and channels")
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise InputError(f"the array has dtype {array.dtype}; expected floats from -1 to 1, int16 or int32")
    channels = array[:, None] if array.ndim == 1 else array.T if array.shape[0] < array.shape[1] else array
    full_scale = 1 if array.dtype.kind == "f" else -np.iinfo(array.dtype).min
    if array.size and _LOUDEST < (peak := max(float(array.max()), -float(array.min())) / full_scale) < np.inf:
        raise InputError(f"the array reaches {peak:g}; expected floats from -1 to 1, so divide it by its full scale")
    size = block_size(own_rate, channels.shape[1])
    blocks = (np.divide(channels[i : i + size], full_scale, dtype=np.float32) for i in range(0, len(channels), size))
    return _converted(blocks, own_rate, sample_rate)


def _converted(blocks: Iterable[Samples], own_rate: float, sample_rate: int) -> Iterator[Samples]:
    # `mean` is slow along a short axis.
    means = (np.einsum("sc->s", block) / block.shape[1] for block in _align_polarity(blocks))
    if own_rate == sample_rate:
        yield from means
        return
    resampler = soxr.ResampleStream(own_rate, sample_rate, num_channels=1)
    yield from map(resampler.resample_chunk, means)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _align_polarity(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Inverts the channels that would cancel the reference, which is the loudest one in the first non-silent block.

    The correlations cover all audio so far, so a polarity rarely changes between blocks.
    """
    reference, energies, products = 0, np.zeros(()), np.zeros(())
    for block in blocks:
        if block.shape[1] > 1:
            with np.errstate(all="ignore"):  # Samples that are not finite are reported with the features.
                is_silent_so_far = not energies.any()
                energies = energies + np.einsum("sc,sc->c", block, block)
                if is_silent_so_far:
                    reference = int(energies.argmax())
                products = products + np.einsum("sc,s->c", block, block[:, reference])
                is_inverted = products < _INVERTED_CORRELATION * np.sqrt(energies * energies[reference])
            if is_inverted.any():
                block = np.where(is_inverted, -block, block)
        yield block
