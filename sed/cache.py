"""Keeps the features of training audio on disk, and reads them a batch at a time.

An entry is one recording's clips, as float16, and then a checksum. Its name is a hash of all that it was made from, so
it never changes and any number of trainings can share it. It is not memory-mapped, as such pages count as resident.
"""

import atexit
import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import platformdirs
import torch
from torch import Tensor

from sed.devices import CPU
from sed.errors import InputError
from sed.features import Recording
from sed.files import PARTIAL, check_writable, replacing
from sed.recipes import Features
from sed.spectrograms import as_clip, windows

log = logging.getLogger(__name__)

_VERSION = 2  # Raise it when the same audio and settings give other features.
_SUFFIX = ".lobcod-features"
_CHECKSUM_BYTES = 4
_UNUSED_DAYS = 30
_SLACK = 0.01  # A recording that is this much longer than a clip is still one clip.


class FeatureCache:
    def __init__(self, settings: Features, folder: Path | None = None, device: torch.device = CPU) -> None:
        """Missing features are computed on `device`."""
        self.settings, self.device = settings, device
        self.folder = folder or Path(os.environ.get("LOBCOD_CACHE") or _users_folder())
        self._clip_bytes = 2 * settings.mels * settings.frames  # float16 is right to 0.03 dB.

    def clips_of(self, audio: Path) -> list[tuple[Path, int]]:
        """The entry and the index in it of each of a recording's clips. They are made if need be."""
        entry = self._entry(audio)
        try:
            if _is_whole(entry):
                with contextlib.suppress(OSError):  # Another user's entry serves as well.
                    entry.touch()
            else:
                self._write(entry, Recording.of_file(audio, self.settings, self.device))
        except OSError as error:
            advice = f"{error.strerror}; set LOBCOD_CACHE to a folder where features can be stored"
            raise OSError(error.errno, advice, str(self.folder)) from error
        return [(entry, index) for index in range((entry.stat().st_size - _CHECKSUM_BYTES) // self._clip_bytes)]

    def read(self, entry: Path, index: int) -> Tensor:
        clip = torch.empty(self.settings.mels, self.settings.frames, dtype=torch.float16)
        with contextlib.suppress(FileNotFoundError), entry.open("rb") as file:
            file.seek(index * self._clip_bytes)
            if file.readinto(clip.numpy().data) == self._clip_bytes:
                return clip
        raise InputError(f"the feature cache in {self.folder} was cleared during training; go on with --resume")

    def remove_unused(self) -> None:
        """Remove what no training has asked for in a long time, such as the features of audio that has changed."""
        for suffix, days in ((_SUFFIX, _UNUSED_DAYS), (PARTIAL, 1)):
            for path in self.folder.glob(f"??/*{suffix}"):
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_mtime > days * 86_400:
                        path.unlink()

    def _entry(self, audio: Path) -> Path:
        try:
            status = audio.stat()
        except FileNotFoundError as error:
            raise InputError(f"{audio} does not exist") from error
        except OSError as error:
            raise InputError(f"{audio} cannot be read: {error.strerror}") from error
        # The time of the last change of status also tells of a copy that kept its size and its time of modification.
        origin = (os.path.realpath(audio), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        settings = vars(self.settings) | {"above_floor": None}  # The detector adds that channel itself.
        name = hashlib.sha256(ascii((_VERSION, origin, settings)).encode()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name[2:]}{_SUFFIX}"

    def _write(self, entry: Path, recording: Recording) -> None:
        """Without waiting for the disk: what a power cut spoils fails its checksum."""
        frames, checksum = self.settings.frames, 0
        with replacing(entry) as file:
            for _, window in windows(recording, frames, frames, slack=int(_SLACK * frames)):
                content = as_clip(window, frames).half().numpy().tobytes()
                checksum = zlib.crc32(content, checksum)
                file.write(content)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))


class CachedClips:
    """Spectrograms that stay on disk until they are asked for."""

    def __init__(self, cache: FeatureCache, clips: Iterable[tuple[Path, int]]) -> None:
        self._cache, self._clips = cache, list(clips)

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, indices: Tensor) -> Tensor:
        clips = [self._cache.read(*self._clips[index]) for index in indices.tolist()]
        return torch.stack(clips) if clips else torch.empty(0, self._cache.settings.mels, self._cache.settings.frames)


def _users_folder() -> Path:
    folder = platformdirs.user_cache_path("lobcod")
    try:
        check_writable(folder / "any")
    except OSError as error:  # As in a container without a home.
        log.warning("%s: %s; features are not kept unless LOBCOD_CACHE names a folder", folder, error.strerror)
        folder = Path(tempfile.mkdtemp(prefix="lobcod-features-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _is_whole(entry: Path) -> bool:
    """Content followed by its own CRC-32 always has the same CRC-32."""
    checksum = 0
    with contextlib.suppress(OSError), entry.open("rb") as file:
        while content := file.read(2**20):
            checksum = zlib.crc32(content, checksum)
    return checksum == 0x2144DF1C and entry.stat().st_size > _CHECKSUM_BYTES
