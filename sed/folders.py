"""Finds audio files, and works through them without stopping at a bad one."""

import logging
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from sed.errors import InputError, NoUsableAudio
from sed.files import exists, get_file_id, is_directory, is_file
from sed.outputs import RECORD_SUFFIX
from sed.tables import listable, normalize_filename

log = logging.getLogger(__name__)

SUFFIXES = (".wav", ".wave", ".w64", ".rf64", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")


def find_audio(paths: Sequence[Path]) -> dict[str, Path]:
    """The files given and those in the folders given, by the name that tables use: the path below the folder."""
    found: dict[str, Path] = {}
    for given in dict.fromkeys(paths):
        for name, path in _named_files(given).items():
            if found.setdefault(name, path) is not path and not found[name].samefile(path):
                raise InputError(f"{found[name]} and {path} would both be listed as {name}; give a folder above both")
    return found


def locate(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """The files that a table names.

    A name that is no path below the folder stands for the one other file, at any depth, that differs from it only as
    names do between machines: in letter case, the coding of accents, or the direction of slashes.
    """
    files = {name: folder / name for name in names}
    missing = [name for name, path in files.items() if not os.path.isfile(path)]
    if missing and is_directory(folder):
        similar: dict[str, list[str]] = defaultdict(list)
        listed = set(map(str, files.values()))
        for relative_path in _walk(folder):
            if str(folder / relative_path) not in listed:
                for spelling in {
                    normalize_filename(os.path.basename(relative_path)),
                    normalize_filename(relative_path),
                }:
                    similar[spelling].append(relative_path)
        candidates = {name: similar[normalize_filename(name)] for name in missing}
        matches = {name: folder / paths[0] for name, paths in candidates.items() if len(paths) == 1}
        if matches:
            log.info("found %d file(s) by a similar name, such as %r at %s", len(matches), *min(matches.items()))
        files |= matches
    return files


def each_usable[T](files: Mapping[str, Path], use: Callable[[str, Path], T], task: str) -> Iterator[tuple[str, T]]:
    """Use one file after another, showing progress. Those that cannot be read are named, counted and skipped."""
    problems: list[str] = []
    pause = 0.1 if sys.stderr.isatty() else 15.0  # A log file wants few updates.
    for name, path in tqdm(files.items(), task, unit="file", leave=False, delay=pause, mininterval=pause):
        try:
            result = use(name, path)
        except InputError as error:
            problems.append(str(error))
        else:
            yield name, result
    if problems and len(problems) == len(files):
        raise NoUsableAudio(f"no usable audio in {len(files)} file(s); the first: {problems[0]}")
    for problem in problems:
        log.warning("skipped: %s", problem)
    if problems:
        log.warning("skipped %d of %d files", len(problems), len(files))


def _named_files(given: Path) -> dict[str, Path]:
    if is_file(given):
        return {listable(given.name): given}
    if not is_directory(given):
        raise InputError(f"{given} is neither a file nor a folder" if exists(given) else f"{given} does not exist")
    files, ignored = {}, []
    for relative_path in _walk(given):
        if os.path.splitext(relative_path)[1].lower() in SUFFIXES:
            files[listable(relative_path)] = given / relative_path
        elif not relative_path.endswith(RECORD_SUFFIX):
            ignored.append(relative_path)
    if not files:
        raise InputError(f"{given} holds no audio files ({', '.join(SUFFIXES)})")
    if ignored:
        log.warning("ignored %d file(s) of other types, such as %s", len(ignored), given / ignored[0])
    return files


def _walk(top: Path) -> list[str]:
    """The sorted relative paths of all files below a directory. Links are followed, but none is entered twice."""
    paths, visited = [], set()
    # Links wait for the real directories, so that a file keeps the name that it has without them.
    directories, links = [""], deque[str]()
    while directories or links:
        prefix = directories.pop() if directories else links.popleft()
        directory = os.path.join(top, prefix)
        try:
            if (file_id := get_file_id(directory)) in visited:
                continue
            visited.add(file_id)
            with os.scandir(directory) as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(f"{prefix}{entry.name}/")
                    elif entry.is_symlink() and os.path.isdir(entry):
                        links.append(f"{prefix}{entry.name}/")
                    else:
                        paths.append(prefix + entry.name)
        except OSError as error:
            log.warning("skipped: %s cannot be read: %s", directory, error.strerror)
    return sorted(paths, key=lambda path: path.replace("/", "\0"))  # Component by component.
