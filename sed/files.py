"""Inspects paths, and writes files so that a crash or a full disk leaves the old content, never half of the new."""

import contextlib
import os
import re
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".lobcod-partial"  # The suffix of a file that is being written. Only a killed process leaves one behind.
_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


def exists(path: Path) -> bool:
    return _read_mode(path) != 0


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_read_mode(path))


def is_directory(path: Path) -> bool:
    return stat.S_ISDIR(_read_mode(path))


def get_file_id(path: str | Path) -> tuple[int, int]:
    """Equal for all paths and links of one file."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _read_mode(path: Path) -> int:
    """`st_mode`, or 0 if there is no such path. Raises a permission error, which `Path.exists` reports as False."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError, ValueError):  # A name with a null byte raises ValueError.
        return 0


def write_atomically(path: Path, content: bytes) -> None:
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    with replacing(path) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended without an error."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_writable(path: Path) -> None:
    """Raise now what writing the file would raise for want of a folder or of permission."""
    if not is_stream(path):
        folder = path.resolve().parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from error


def is_stream(path: Path) -> bool:
    """A stream must not be replaced or cut short, even where the shell has pointed it at a file."""
    return bool(_STREAM.fullmatch(os.path.abspath(path))) or (exists(path) and not is_file(path))
