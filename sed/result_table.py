"""The event table of `detect`, which is saved as it grows and can be resumed."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sed.errors import InputError
from sed.events import Event
from sed.files import is_file, is_stream
from sed.outputs import OutputWriter, read_metadata
from sed.tables import format_event_rows, format_events

# A save rewrites the whole table. The interval grows with its duration, so saving takes a fixed fraction of the time.
_WORK_TO_SAVE_RATIO = 50

FileVersion = list[int]


class _Entry(NamedTuple):
    version: FileVersion
    event_count: int
    rows: bytes


def _read_file_version(path: Path) -> FileVersion:
    """Size and modification time, which change when a recording does."""
    with contextlib.suppress(OSError):  # Decoding reports the error.
        status = path.stat()
        return [status.st_size, status.st_mtime_ns]
    return []


class ResultTable:
    def __init__(self, path: Path, writer: OutputWriter, run_checksum: str, files: Mapping[str, Path]) -> None:
        """Rows follow the order of `files`, whenever they are added."""
        self._path, self._writer, self._run_checksum = path, writer, run_checksum
        self._entries: dict[str, _Entry | None] = dict.fromkeys(files)
        self._versions = {name: _read_file_version(audio_path) for name, audio_path in files.items()}
        self._has_unsaved_rows, self._next_save_time = False, 0.0

    def load_rows(self) -> None:
        """Take over the rows that an earlier command saved, except those of `files` that have changed since."""
        if not is_file(self._path) or not (metadata := read_metadata(self._path)):
            return
        if metadata["run"] != self._run_checksum:
            raise InputError(f"{self._path} was written with another run or decoding; omit --resume to start again")
        content, offset = self._path.read_bytes(), len(format_events({}))
        for name, (version, event_count, byte_count) in metadata["files"].items():
            if self._versions.get(name, version) == version:
                self._entries[name] = _Entry(version, event_count, content[offset : offset + byte_count])
            else:
                self._has_unsaved_rows = True
            offset += byte_count

    def has_rows(self, name: str) -> bool:
        return self._entries[name] is not None

    def add_rows(self, name: str, events: Sequence[Event]) -> None:
        self._entries[name] = _Entry(self._versions[name], len(events), format_event_rows(name, events))
        self._has_unsaved_rows = True
        if time.monotonic() >= self._next_save_time and not is_stream(self._path):
            self.save_rows()

    def get_event_counts(self) -> list[int]:
        """Of each file that has rows."""
        return [entry.event_count for entry in self._entries.values() if entry]

    def save_rows(self) -> None:
        if not self._has_unsaved_rows:
            return
        start_time = time.monotonic()
        entries = {name: entry for name, entry in self._entries.items() if entry}
        content = format_events({}) + b"".join(entry.rows for entry in entries.values())
        files = {name: (entry.version, entry.event_count, len(entry.rows)) for name, entry in entries.items()}
        self._writer.write_file(self._path, content, {"run": self._run_checksum, "files": files})
        self._has_unsaved_rows = False
        self._next_save_time = start_time + _WORK_TO_SAVE_RATIO * (time.monotonic() - start_time)
