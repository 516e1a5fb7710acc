"""Decodes an audio file to its end, or says why it cannot.

libsndfile stops without a word at the length that a header states. That is too early in files that were joined or never
closed, and in an MP3 without such a header, whose length it guesses from the first frame.
"""

import contextlib
import io
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from sed.errors import InputError

Samples = NDArray[np.float32]

_BLOCK_SECONDS = 20
_BLOCK_VALUES = 2**21
_SPARE_BYTES = 4096  # So much may follow the audio as padding.
_MOST_LOST_SECONDS = 0.1
_METADATA = re.compile(rb"[\0\xff]*(?:\Z|ID3|TAG|(?!RIFF|FORM)[\w ]{4})")  # Only padding, a tag, or a chunk's name.
_MP3_START = re.compile(rb"ID3[\x02-\x04]\0|\xff[\xe2-\xfd]..\0{9,32}(?:Xing|Info)", re.DOTALL)
_MP3_FRAMES = re.compile(rb"(\xff[\xe2-\xfd])(?:.*?\1){3}", re.DOTALL)  # More than an encoder adds as padding.
_APE_FIELDS = struct.Struct("<8s4xI4xI8x")  # A header or footer: "APETAGEX", the size without the header, and flags.
_APE_HEADER = re.compile(rb"APETAGEX.{4}(.{4}).{7}[\xa0\xe0]", re.DOTALL)
_APE_HAS_HEADER = 1 << 31
_ID3V1_BYTES = 128


class Part(NamedTuple):
    sample_rate: int
    blocks: Iterator[Samples]  # Of (samples, channels), to be used up before the next part.


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read where it can, and in an MP3 every seek puts a click into the audio."""

    def seekable(self) -> bool:
        return False


def block_size(rate: float, channels: int) -> int:
    return min(round(_BLOCK_SECONDS * rate), _BLOCK_VALUES // channels)


def parts(path: Path) -> Iterator[Part]:
    """Only an MP3 has several."""
    with path.open("rb", buffering=0) as raw:
        file: soundfile.SoundFile | None = _open(path, raw)
        audio_end = _find_audio_end(raw)
        while file is not None:
            with file:
                yield Part(file.samplerate, _blocks(path, file))
                kind, rate, length = file.format, file.samplerate, file.frames
            if not raw.tell():  # It was opened by its name.
                return
            (end, rest), file = _read_remainder(raw, audio_end), None
            if kind == "MP3" and (start := _find_mp3_start(rest)):
                if start.re is _MP3_FRAMES:  # The guess ended within a frame. Silence for its rest keeps the time.
                    yield Part(rate, iter([np.zeros((-length % (1152 if rate >= 32_000 else 576), 1), np.float32)]))
                raw.seek(end + start.start())
                with contextlib.suppress(soundfile.LibsndfileError):  # A tag may come last.
                    file = _SequentialFile(os.dup(raw.fileno()))
            # Ogg's and FLAC's decoders read ahead, so the start of their rest tells nothing.
            elif len(rest) > _SPARE_BYTES and (kind in ("OGG", "FLAC") or not _METADATA.match(rest)):
                raise InputError(
                    f"{path} goes on after the {length / rate:.1f} s that its header states, as a joined or "
                    "unfinished recording does; repair it with an audio editor"
                )


def _find_mp3_start(content: bytes) -> re.Match[bytes] | None:
    return _MP3_START.search(content) or _MP3_FRAMES.match(content)


def _find_audio_end(raw: io.FileIO) -> int:
    """The offset of the APE tag that ends the file or precedes its ID3v1 tag, or else the file's size."""
    file_size = os.fstat(raw.fileno()).st_size
    for tag_end in file_size, file_size - _ID3V1_BYTES:
        if tag_end >= _APE_FIELDS.size:
            footer = os.pread(raw.fileno(), _APE_FIELDS.size, tag_end - _APE_FIELDS.size)
            magic, tag_size, flags = _APE_FIELDS.unpack(footer)
            if magic == b"APETAGEX" and tag_size <= tag_end:
                return int(tag_end - tag_size - (_APE_FIELDS.size if flags & _APE_HAS_HEADER else 0))
    return file_size


def _read_remainder(raw: io.FileIO, audio_end: int) -> tuple[int, bytes]:
    """The offset and the first bytes of what follows the decoded audio, apart from APE tags."""
    offset = raw.tell()
    while True:
        remainder = os.pread(raw.fileno(), min(max(audio_end - offset, 0), _SPARE_BYTES + 1), offset)
        # The decoder may leave a frame of padding before the tag.
        header = _APE_HEADER.search(remainder)
        if header is None or _find_mp3_start(remainder[: header.start()]):
            return offset, remainder
        offset += header.start() + _APE_FIELDS.size + int.from_bytes(header[1], "little")


def _open(path: Path, raw: io.FileIO) -> soundfile.SoundFile:
    """By a descriptor that shares its position with `raw`, which so tells how far the decoder has come."""
    try:
        return _SequentialFile(os.dup(raw.fileno()))
    except soundfile.LibsndfileError:
        if path.suffix.lower() == ".mp3":  # One that begins with padding is known only by its name.
            raw.seek(0)
            with contextlib.suppress(soundfile.LibsndfileError):
                return _SequentialFile(os.fsencode(path))
        raise


def _blocks(path: Path, file: soundfile.SoundFile) -> Iterator[Samples]:
    """Never asks for more than the stated length, which libsndfile would decode and throw away."""
    size, left = block_size(file.samplerate, file.channels), file.frames
    while left and len(block := file.read(min(size, left), dtype="float32", always_2d=True)):
        left -= len(block)
        yield block
    # Ogg's decoder skips damaged pages, which would make all later events too early.
    if file.format == "OGG" and _MOST_LOST_SECONDS * file.samplerate < left < 2**62:  # More stands for "unknown".
        raise InputError(f"{path} is damaged: {left / file.samplerate:.1f} s of it cannot be decoded")
