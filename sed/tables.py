"""Reads and writes the tables of clips, tags and events. Names and labels are always text."""

import csv
import io
import itertools
import logging
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sed.errors import InputError
from sed.events import Event, EventsByFile
from sed.files import write_atomically
from sed.labels import check_tags_are_single, choose_spellings, is_missing_value, parse_labels

log = logging.getLogger(__name__)

EVENT_COLUMNS = ("filename", "onset", "offset", "event_label")
TAG_COLUMNS = ("filename", "event_labels")
_RAVEN_COLUMNS = ("selection", "view")
_DELIMITERS = "\t;,|"
_LINES_TO_FIND_HEADER = 20
_MOST_SECONDS = 1e6  # A larger time is in samples, or a date.
_MAX_CLASS_COUNT = 20_000
_MAX_TABLE_CHARACTERS = 200_000_000
_DECIMAL_POINT = re.compile(r"\d\.|\.\d")
_CODE_FENCE = re.compile(r"\s*(```|~~~)\w*\s*")  # Around a table that was copied from Markdown.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
# What a spreadsheet would run, and such text behind apostrophes. A plain name may start with "-", as AudioSet's do.
_FORMULA = re.compile(r"'*(?:[=+@]|-.*[^\w.-])")
_EVENT_LINE = re.compile(r"[^\t]+\t[\d.,]+\t[\d.,]+\t[^\t]+\s*")


class _Row(NamedTuple):
    place: str  # The file and line, for messages.
    cells: list[str]  # Of the columns asked for, in that order.


def read_filenames(path: Path) -> list[str]:
    return list(dict.fromkeys(row.cells[0] for row in _read_rows(path, ["filename"])))


def read_tags(path: Path) -> dict[str, set[str]]:
    """Each clip's labels. A clip with an empty cell or a missing value has none of the classes."""
    tags: dict[str, list[str]] = {}
    source_locations: dict[str, str] = {}  # Where each label first occurs.
    missing_values: list[_Row] = []
    for row in _read_rows(path, TAG_COLUMNS):
        filename, cell = row.cells
        labels = parse_labels(cell, row.place)
        if cell and not labels:
            missing_values.append(row)
        tags.setdefault(filename, []).extend(labels)
        for label in labels:
            source_locations.setdefault(label, row.place)
        if len(source_locations) > _MAX_CLASS_COUNT:
            raise InputError(f"{row.place}: event_labels has more than {_MAX_CLASS_COUNT} different labels")
    if missing_values:
        first = missing_values[0]
        log.info("%s: %r means no labels; %d row(s) are read so", first.place, first.cells[1], len(missing_values))
    spellings = choose_spellings(itertools.chain.from_iterable(tags.values()))
    check_tags_are_single(source_locations)
    return {filename: {spellings[label] for label in labels} for filename, labels in tags.items()}


def read_events(path: Path) -> EventsByFile:
    """Each file's events. A row with only a name lists a file that has none."""
    rows = list(_read_rows(path, EVENT_COLUMNS, _RAVEN_COLUMNS))
    has_decimal_points = any(_DECIMAL_POINT.search(time) for row in rows for time in row.cells[1:3])
    events: EventsByFile = {}
    selections: set[tuple[str, Event, str | int]] = set()
    repeat_counts = Counter[tuple[str, Event, str]]()
    for place, (filename, onset, offset, label, selection, view) in rows:
        of_file = events.setdefault(filename, [])
        if all(map(is_missing_value, (onset, offset, label))):
            continue
        if not label:
            raise InputError(f"{place}: event_label is empty")
        start = _seconds(onset, has_decimal_points, f"{place}: onset")
        end = _seconds(offset, has_decimal_points, f"{place}: offset")
        if end < start:
            raise InputError(f"{place}: offset {offset} is before onset {onset}")
        event = Event(start, end, label)
        if selection or view:  # Raven writes a row for each view and channel of a selection.
            repeat_counts[filename, event, view] += 1
            key = (filename, event, selection or repeat_counts[filename, event, view])
            if key in selections:
                continue
            selections.add(key)
        of_file.append(event)
    return events


def normalize_filename(name: str) -> str:
    """Equal for names that differ as they do between machines: in case, the coding of accents, or slashes."""
    return unicodedata.normalize("NFKC", name).casefold().replace("\\", "/").strip().removeprefix("./")


def listable(name: str) -> str:
    """A file's name as a table can hold it: with codes for control characters and for bytes that are not UTF-8."""
    text = os.fsencode(name).decode(errors="backslashreplace")
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def write_events(path: Path, events: EventsByFile) -> None:
    write_atomically(path, format_events(events))


def format_events(events: EventsByFile) -> bytes:
    return format_table([EVENT_COLUMNS]) + b"".join(itertools.starmap(format_event_rows, events.items()))


def format_event_rows(name: str, events: Sequence[Event]) -> bytes:
    """A file without events gets a row with only its name, which shows that it was processed."""
    return format_table([(name, f"{e.onset:.3f}", f"{e.offset:.3f}", e.label) for e in events] or [(name, "", "", "")])


def format_label_track(events: Sequence[Event]) -> bytes:
    """For Audacity's File > Import > Labels, which knows no header and no quoting."""
    return "".join(f"{e.onset:.6f}\t{e.offset:.6f}\t{e.label}\n" for e in events).encode()


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for a terminal: names on the left, and the other columns flush right."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        first, *others = ((cell, " " * (width - _width(cell))) for cell, width in zip(row, widths, strict=True))
        lines.append("  ".join(["".join(first), *(gap + cell for cell, gap in others)]).rstrip())
    return "\n".join(lines)


def write_table(path: Path, rows: Sequence[Sequence[str]]) -> None:
    write_atomically(path, format_table(rows))


def format_table(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_guarded, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _guarded(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _seconds(text: str, has_decimal_points: bool, what: str) -> float:
    if has_decimal_points and "," in text:
        raise InputError(f"{what} is {text!r}, but other times have a decimal point; write all times like 1234.5")
    try:
        seconds = float(text.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{what} is {text!r}; expected seconds from the start, such as 1.25")
    if seconds > _MOST_SECONDS:
        raise InputError(f"{what} is {text!r}; expected at most {_MOST_SECONDS:.0f} seconds, which is 11 days")
    return seconds


def _read_rows(path: Path, columns: Sequence[str], optional_columns: Sequence[str] = ()) -> Iterator[_Row]:
    """The rows under the header that has `columns`, of which the first is the file name.

    The cells of `optional_columns` follow, and are empty where the table lacks the column.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_TABLE_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error
    if len(text) > _MAX_TABLE_CHARACTERS:
        raise InputError(f"{path} is too large for a table; expected at most {_MAX_TABLE_CHARACTERS:,} characters")
    lines = ["\n" if _CODE_FENCE.fullmatch(line) else line.replace("\xa0", " ") for line in io.StringIO(text)]
    if not any(map(str.strip, lines)):
        return
    header_line, delimiter, header = _find_header(path, lines, columns)
    indices = [header.index(column) if column in header else None for column in (*columns, *optional_columns)]
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            place = f"{path}, line {header_line + reader.line_num}"
            cells = [cell.strip() for cell in raw]
            if not any(cells) or (_column_names(cells[:1]) in ([], header[:1]) and _column_names(cells) == header):
                # Joined tables repeat their header. Testing the first cell alone is faster.
                continue
            cells += [""] * (len(header) - len(cells))
            if any(cells[len(header) :]):
                advice = f"give each column a name, put a clip's labels in one cell, and quote cells with {delimiter!r}"
                raise InputError(f"{place}: more cells than the header has; {advice}")
            row = _Row(place, ["" if index is None else _unguarded(cells[index]) for index in indices])
            if not row.cells[0]:
                raise InputError(f"{place}: filename is empty")
            if any(map(_CONTROL_CHARACTER.search, row.cells)):
                raise InputError(f"{place}: a cell holds a tab, a line break or another control character")
            yield row
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: bad quoting ({error})") from error


def _find_header(path: Path, lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. Titles may stand above it."""
    for number, line in enumerate(lines[:_LINES_TO_FIND_HEADER], start=1):
        for delimiter in _DELIMITERS:
            header = _column_names(line.split(delimiter))
            if all(column in header for column in columns):
                if repeated := [column for column in columns if header.count(column) > 1]:
                    raise InputError(f"{path}, line {number}: there is more than one column {repeated[0]}")
                return number, delimiter, header
    # The challenge's submissions have no header. They may begin with files that have no events.
    if columns == EVENT_COLUMNS and _EVENT_LINE.fullmatch(next((line for line in lines if "\t" in line.strip()), "")):
        return 0, "\t", list(columns)
    first = next(filter(None, map(str.strip, lines)))
    raise InputError(f"{path} has no header with the columns {', '.join(columns)}; it starts with {first[:80]!r}")


def _column_names(cells: Sequence[str]) -> list[str]:
    """Without the empty cells by which a spreadsheet pads a header to its longest row."""
    names = [re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
