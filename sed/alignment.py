"""Gives a reference and an estimate the same file names and labels, or names what prevents it."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath

from sed.errors import InputError
from sed.events import EventsByFile
from sed.labels import EXPORTED_MISSING_VALUES, check_event_labels_are_single, choose_spellings, normalize_label
from sed.tables import normalize_filename

log = logging.getLogger(__name__)


def align_tables(reference: EventsByFile, estimate: EventsByFile) -> tuple[EventsByFile, EventsByFile]:
    """Both tables, with the reference's labels and the estimate's file names."""
    reference, estimate = align_labels(reference, estimate)
    estimate = _rename_files(estimate, {name: unicodedata.normalize("NFC", name) for name in estimate})
    reference = _rename_files(reference, _match_filenames(reference, estimate))
    _check_filenames(reference, estimate)
    for table_name, table in (("reference", reference), ("estimate", estimate)):
        if repeats := {name: count for name, events in table.items() if (count := len(events) - len(set(events)))}:
            log.warning(
                "the %s repeats %d event(s), such as in %r; each repeat counts as an event",
                table_name, sum(repeats.values()), min(repeats),
            )  # fmt: skip
    return reference, estimate


def align_labels(reference: EventsByFile, estimate: EventsByFile) -> tuple[EventsByFile, EventsByFile]:
    spellings = choose_spellings(event.label for events in reference.values() for event in events)
    if not spellings:
        raise InputError("the reference has no events")
    classes = set(spellings.values())
    by_key = {normalize_label(label): label for label in classes}
    estimated_labels = sorted({event.label for events in estimate.values() for event in events})
    spellings |= {label: by_key.setdefault(normalize_label(label), label) for label in estimated_labels}
    estimated_classes = {spellings[label] for label in estimated_labels}

    check_event_labels_are_single(classes | estimated_classes)
    for label in sorted(classes - estimated_classes):
        if label.casefold() in EXPORTED_MISSING_VALUES:
            raise InputError(f"the reference has events whose event_label is the missing value {label!r}; label them")
    if unknown := estimated_classes - classes:
        log.warning(
            "%d of the estimate's %d labels are not in the reference, such as %r (it has %r); "
            "they count only in the micro averages",
            len(unknown), len(estimated_classes), min(unknown), min(classes),
        )  # fmt: skip

    def relabel_events(table: EventsByFile) -> EventsByFile:
        return {name: [event._replace(label=spellings[event.label]) for event in table[name]] for name in table}

    return relabel_events(reference), relabel_events(estimate)


def _match_filenames(reference: Collection[str], estimate: Collection[str]) -> dict[str, str]:
    """The estimate's spelling of each reference name, where it has exactly one."""
    candidates = defaultdict(list)
    for name in estimate:
        candidates[normalize_filename(name)].append(name)
    matches = {}
    for name in reference:
        similar = candidates[normalize_filename(name)]
        matches[name] = similar[0] if len(similar) == 1 else unicodedata.normalize("NFC", name)
    return matches


def _rename_files(table: EventsByFile, new_names: dict[str, str]) -> EventsByFile:
    renamed: EventsByFile = {}
    for name, events in table.items():
        renamed.setdefault(new_names[name], []).extend(events)
    return renamed


def _check_filenames(reference: EventsByFile, estimate: EventsByFile) -> None:
    unlisted, unprocessed = sorted(estimate.keys() - reference.keys()), sorted(reference.keys() - estimate.keys())
    if estimate and len(unlisted) == len(estimate):
        raise InputError(
            f"the tables have no file name in common: the reference has {unprocessed[0]!r} "
            f"and the estimate {unlisted[0]!r}"
        )
    unlisted_by_stem = {stem: name for name in unlisted for stem in _get_stems(name)}
    for name in unprocessed:
        if stems := _get_stems(name) & unlisted_by_stem.keys():
            raise InputError(
                f"only the reference lists {name!r}, and only the estimate {unlisted_by_stem[min(stems)]!r}; "
                "if they are one file, spell them alike, and otherwise give the first a row in the estimate"
            )
    if with_events := [name for name in unlisted if estimate[name]]:
        log.warning(
            "the reference does not list %d file(s) with estimated events, such as %r; these count as false alarms",
            len(with_events), with_events[0],
        )  # fmt: skip
    if with_events := [name for name in unprocessed if reference[name]]:
        log.warning(
            "the estimate does not list %d file(s) with reference events, such as %r; these count as missed",
            len(with_events), with_events[0],
        )  # fmt: skip


def _get_stems(name: str) -> set[str]:
    """The base name with and without its suffix, as the other table may omit the suffix of a name with dots."""
    path = PurePosixPath(normalize_filename(name))
    return {path.name, path.stem} if path.suffix[1:2].isalpha() else {path.name}
