"""Scores events as DCASE 2018 Task 4 did, with the same results as sed_eval."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sed.alignment import align_tables
from sed.events import Event, EventsByFile
from sed.matching import count_active_segments, count_substitutions, match_events
from sed.tables import aligned


class ClassScores(NamedTuple):
    reference_events: int
    estimated_events: int
    event_f1: float
    segment_f1: float
    error_rate: float


class Scores(NamedTuple):
    """Macro averages are over the classes of the reference; micro averages pool all events."""

    event_f1_macro: float
    event_f1_micro: float
    error_rate: float  # Of events, macro.
    error_rate_micro: float
    segment_f1_macro: float
    segment_f1_micro: float
    classes: dict[str, ClassScores]

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"classes": {label: scores._asdict() for label, scores in self.classes.items()}}

    def as_table(self) -> str:
        rows = [(label, s.event_f1, s.segment_f1, s.error_rate) for label, s in self.classes.items()]
        rows.append(("macro average", self.event_f1_macro, self.segment_f1_macro, self.error_rate))
        rows.append(("micro average", self.event_f1_micro, self.segment_f1_micro, self.error_rate_micro))
        cells = [(name, f"{event:.2%}", f"{segment:.2%}", f"{errors:.2f}") for name, event, segment, errors in rows]
        return aligned([("", "event F1", "segment F1", "error rate"), *cells])


@dataclasses.dataclass
class _Counts:
    """Of events or segments."""

    reference: int = 0
    estimated: int = 0
    correct: int = 0

    def add(self, reference: int, estimated: int, correct: int) -> None:
        self.reference += reference
        self.estimated += estimated
        self.correct += correct

    def compute_f1(self) -> float:
        return 2 * self.correct / (self.reference + self.estimated) if self.correct else 0.0

    def compute_error_rate(self, substitution_count: int = 0) -> float:
        """A substitution is one error in place of a deletion and an insertion."""
        return (self.reference + self.estimated - 2 * self.correct - substitution_count) / self.reference


def score(reference: EventsByFile, estimate: EventsByFile) -> Scores:
    """Score the files of both tables. A file that one does not list has no events there."""
    reference, estimate = align_tables(reference, estimate)
    events, segments = defaultdict[str, _Counts](_Counts), defaultdict[str, _Counts](_Counts)
    substitution_count = sum(
        _score_file(reference.get(name, []), estimate.get(name, []), events, segments) for name in reference | estimate
    )
    by_class = {
        label: ClassScores(
            counts.reference,
            counts.estimated,
            counts.compute_f1(),
            segments[label].compute_f1(),
            counts.compute_error_rate(),
        )
        for label, counts in sorted(events.items())
        if counts.reference
    }
    all_events, all_segments = (
        _Counts(*map(sum, zip(*map(dataclasses.astuple, counts.values()), strict=True)))
        for counts in (events, segments)
    )
    return Scores(
        statistics.fmean(scores.event_f1 for scores in by_class.values()),
        all_events.compute_f1(),
        statistics.fmean(scores.error_rate for scores in by_class.values()),
        all_events.compute_error_rate(substitution_count),
        statistics.fmean(scores.segment_f1 for scores in by_class.values()),
        all_segments.compute_f1(),
        by_class,
    )


def _score_file(
    reference: Sequence[Event], estimate: Sequence[Event], events: dict[str, _Counts], segments: dict[str, _Counts]
) -> int:
    """Add to each label's counts in `events` and `segments`, and return the number of substitutions."""
    indices = defaultdict[str, tuple[list[int], list[int]]](lambda: ([], []))
    for side, table in enumerate((reference, estimate)):
        for index, event in enumerate(table):
            indices[event.label][side].append(index)
    missed, false_alarms = dict(enumerate(reference)), dict(enumerate(estimate))
    for label, (reference_indices, estimate_indices) in indices.items():
        expected = [reference[index] for index in reference_indices]
        actual = [estimate[index] for index in estimate_indices]
        matching = match_events(expected, actual)
        events[label].add(len(expected), len(actual), len(matching))
        for expected_index, actual_index in matching.items():
            del missed[reference_indices[expected_index]], false_alarms[estimate_indices[actual_index]]
        expected_count, actual_count, union_count = map(count_active_segments, (expected, actual, expected + actual))
        segments[label].add(expected_count, actual_count, expected_count + actual_count - union_count)
    return count_substitutions(list(missed.values()), list(false_alarms.values()))
