"""Parses the label cells of tables, and decides which spellings name one class."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from sed.errors import InputError

log = logging.getLogger(__name__)

# What R, pandas, SQL and spreadsheets export for a missing value, and what people type for one. Case-folded.
EXPORTED_MISSING_VALUES = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
_MISSING_VALUES = EXPORTED_MISSING_VALUES | {"none", "n.a.", "character(0)", "-", "--", "–", "—", ".", ""}

_SEPARATORS = ",;|\uff0c\uff1b\u3001"
# A list as Python, NumPy, JSON, R or PostgreSQL prints it.
_LIST = re.compile(r"(?:(?:c|list|set|frozenset|array)(?=\())?[\[({](.*)[])}]")
_QUOTED_ITEM = rf"""(['"])(.*?)\1(?=\s*(?:[{_SEPARATORS}]|$)|\s+['"])"""
_ITEM = re.compile(rf"\s*(?:{_QUOTED_ITEM}|([^{_SEPARATORS}]+))")
_UNPARSED_QUOTES = re.compile(r"""(['"]).*\1\W""")
_UNKNOWN_VALUE = re.compile(r"\?+|#(?:REF|VALUE|NUM|NULL|DIV/0)!|#NAME\?")  # Or a spreadsheet's error.
_AMBIGUOUS_SEPARATOR = re.compile(r"[/+&]")
_WORD_SEPARATOR = re.compile(r"\s+(?:and\s+)?")
_MAX_NESTING_DEPTH = 4


def parse_labels(cell: str, source_location: str) -> list[str]:
    """The labels that a cell lists, without the markers of missing values."""
    labels = _split_list(cell)
    for label in labels:
        if _UNKNOWN_VALUE.fullmatch(label):
            raise InputError(f"{source_location}: {label!r} is no label; list the clip's labels, or delete its row")
        if not _has_balanced_brackets(label) or _UNPARSED_QUOTES.match(label):
            raise InputError(
                f"{source_location}: cannot parse the labels {cell[:80]!r}; "
                "list them with commas, without brackets and quotes"
            )
    return [label for label in labels if not is_missing_value(label)]


def is_missing_value(text: str) -> bool:
    return text.casefold() in _MISSING_VALUES


def choose_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to the most frequent spelling of its class."""
    counts = Counter(labels)
    by_key: dict[str, str] = {}
    ranked = sorted(counts, key=lambda label: (-counts[label], label))
    spellings = {label: by_key.setdefault(normalize_label(label), label) for label in ranked}
    for label, spelling in spellings.items():
        if label != spelling:
            log.warning("the label %r is read as %r", label, spelling)
    return spellings


def normalize_label(label: str) -> str:
    """Equal for labels of one class. Single letters keep their case: in birdsong, `a` and `A` are two syllables."""
    text = unicodedata.normalize("NFKC", label)
    return " ".join(text.casefold().replace("_", " ").rstrip(".").split()) if len(text) > 1 else text


def check_tags_are_single(source_locations: Mapping[str, str]) -> None:
    """Reject a tag that seems to join others with a character that labels contain too, as in `Dog/Cat`."""
    classes = set(map(normalize_label, source_locations))
    for label, source_location in source_locations.items():
        parts, words = _AMBIGUOUS_SEPARATOR.split(label), _WORD_SEPARATOR.split(label)
        # Words must match in case: `Car alarm` is one class beside `Car` and `Alarm`.
        if (len(parts) > 1 and any(normalize_label(part) in classes for part in parts)) or (
            len(words) > 1 and all(word in source_locations for word in words)
        ):
            raise InputError(
                f"{source_location}: {label!r} contains a label that also occurs alone; "
                "separate labels with commas, or join the words of one label with underscores"
            )


def check_event_labels_are_single(labels: Collection[str]) -> None:
    """Reject a label that is a list of other labels. Commas alone are no sign of one: AudioSet's labels have them."""
    classes = set(map(normalize_label, labels))
    for label in sorted(labels):
        items = _split_list(label)
        if items != [label] and any(normalize_label(item) in classes for item in items):
            raise InputError(
                f"event_label {label!r} lists a label that also occurs alone; "
                "give each event a row with one label, without brackets and quotes"
            )


def _split_list(text: str, depth: int = 0) -> list[str]:
    text = text.strip()
    if depth < _MAX_NESTING_DEPTH and (match := _LIST.fullmatch(text)) and _has_balanced_brackets(match[1]):
        return _split_list(match[1], depth + 1)
    labels = []
    for _, quoted, unquoted in _ITEM.findall(text):
        if unquoted and unquoted != text:
            labels += _split_list(unquoted, depth)
        elif quoted and not depth:  # Only within brackets do quotes protect a separator.
            labels += _split_list(quoted, depth + 1)
        else:
            labels.append((quoted or unquoted).strip())
    return labels


def _has_balanced_brackets(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character in "[({") - (character in "])}")
        if depth < 0:
            return False
    return not depth
