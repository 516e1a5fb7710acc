"""Keeps compiled kernels and tuning results from one process to the next, in torch's cache directory."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import torch


def get_directory() -> Path:
    return Path(torch.hub.get_dir()).parent / "lobcod"


def read_entry(section: str, key: object) -> bytes | None:
    """The value stored under `repr(key)`, or None if there is none or it is corrupt."""
    try:
        entry = _get_path(section, key).read_bytes()
    except OSError:
        return None
    checksum, value = entry[:32], entry[32:]
    return value if hashlib.sha256(value).digest() == checksum else None


def write_entry(section: str, key: object, value: bytes) -> None:
    """Atomic, for concurrent processes. On a read-only disk the value is computed again by the next process."""
    path = _get_path(section, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            temporary_path.write_bytes(hashlib.sha256(value).digest() + value)
            os.replace(temporary_path, path)


def _get_path(section: str, key: object) -> Path:
    return get_directory() / section / hashlib.sha256(repr(key).encode()).hexdigest()
