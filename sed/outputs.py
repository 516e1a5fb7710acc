"""Writes a command's output files without replacing an input or a person's work.

Beside each output lies a hidden record with its checksum, by which a later command recognizes it as unedited.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sed.errors import InputError
from sed.files import check_writable, exists, get_file_id, is_directory, is_file, is_stream, replacing, write_atomically

log = logging.getLogger(__name__)

RECORD_SUFFIX = ".lobcod-record"
_RECORD_NAME_LENGTH = 48  # In characters of up to 4 bytes; a file name has at most 255.

Metadata = dict[str, Any]


class OutputWriter:
    def __init__(self, inputs: Iterable[Path], overwrite: bool, overwrite_option: str = "--overwrite") -> None:
        self._overwrite, self._overwrite_option = overwrite, overwrite_option
        self._inputs: dict[tuple[int, int], Path] = {}
        for path in inputs:
            with contextlib.suppress(OSError):  # Its reader reports the error.
                self._inputs[get_file_id(path)] = path

    def check_paths(self, paths: Iterable[Path]) -> None:
        """Raise before the work what writing these files would raise after it."""
        targets: dict[str, Path] = {}
        for path in paths:
            self._check_replaceable(path)
            if (other := targets.setdefault(os.path.realpath(path), path)) is not path:
                raise InputError(f"the outputs {other} and {path} are the same file")
        for path in {os.path.dirname(target): path for target, path in targets.items()}.values():
            check_writable(path)

    def write_file(self, path: Path, content: bytes, metadata: Metadata | None = None) -> None:
        """`read_metadata` returns `metadata` for as long as the file has this content."""
        # Checked again, as a person may have edited the file since `check_paths`.
        record = self._check_replaceable(path)
        if not is_stream(path):
            # The record comes first and covers both contents, so it is valid wherever the process is killed.
            record[hashlib.sha256(content).hexdigest()] = metadata or {}
            with replacing(_get_record_path(path)) as file:
                file.write(json.dumps(record).encode())
        write_atomically(path, content)

    @contextlib.contextmanager
    def stage_file(self, path: Path) -> Iterator[Path]:
        """A temporary path for a function that writes by name. Its content is then written to `path`."""
        with tempfile.TemporaryDirectory(prefix="lobcod-") as directory:
            staged_path = Path(directory, path.name)
            yield staged_path
            self.write_file(path, staged_path.read_bytes())

    def _check_replaceable(self, path: Path) -> dict[str, Metadata]:
        """Return the record's entry for the file's present content, if it has one."""
        if is_directory(path):
            raise InputError(f"{path} is a directory; expected the name of a file to write")
        if not exists(path):
            return {}
        if (input_path := self._inputs.get(get_file_id(path))) is not None:
            raise InputError(f"writing {path} would replace the input {input_path}; choose another output path")
        record = _read_matching_record(path)
        if record or self._overwrite or is_stream(path) or _is_placeholder(path):
            return record
        raise InputError(
            f"{path} exists and is not unedited output of lobcod-sed; "
            f"choose another path, or add {self._overwrite_option}"
        )


def write_with_backup(path: Path, content: bytes) -> None:
    """For output that must not stop a training: a file that is not unedited output is renamed first."""
    if is_file(path):
        if path.read_bytes() == content:
            return
        if read_metadata(path) is None:
            candidates = (path.with_stem(f"{path.stem}.backup{index}") for index in itertools.count(1))
            backup_path = path.rename(next(itertools.filterfalse(os.path.lexists, candidates)))
            log.warning("%s may have been edited, and is kept as %s", path, backup_path.name)
    OutputWriter([], overwrite=False).write_file(path, content)


def read_metadata(path: Path) -> Metadata | None:
    """What was stored with an unedited output, or None for any other path."""
    return next(iter(_read_matching_record(path).values()), None)


def _read_matching_record(path: Path) -> dict[str, Metadata]:
    if not is_stream(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            record = json.loads(_get_record_path(path).read_bytes())
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            return {checksum: dict(record[checksum])}
    return {}


def _is_placeholder(path: Path) -> bool:
    """An empty file, as `mktemp` creates. An empty label track is a person's statement that there are no events."""
    return not path.stat().st_size and path.suffix != ".txt" and not exists(_get_record_path(path))


def _get_record_path(path: Path) -> Path:
    target = path.resolve()
    name_hash = zlib.crc32(os.fsencode(target.name))
    return target.with_name(f".{target.name[:_RECORD_NAME_LENGTH]}.{name_hash:08x}{RECORD_SUFFIX}")
