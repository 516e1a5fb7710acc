"""Counts what one recording's reference and estimated events have in common, exactly as sed_eval does.

sed_eval compares every pair of events and visits every second, for each class. Here time depends on the events alone.
"""

import bisect
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sed.errors import InputError
from sed.events import Event

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # dcase_util warns of its own use of pkg_resources.
    from sed_eval.util import bipartite_match

COLLAR_SECONDS = 0.2
OFFSET_COLLAR_FRACTION = 0.2  # Of the reference event's length.
MAX_EVENTS_PER_COLLAR = 2000  # Such events are compared pairwise.
_SEARCH_RADIUS_SECONDS = COLLAR_SECONDS + 1e-6  # Rounding must not exclude a pair that lies on the collar.


def match_events(reference: Sequence[Event], estimate: Sequence[Event]) -> dict[int, int]:
    """A maximum matching of events within the collars, whatever their labels: estimate index by reference index."""
    graph = defaultdict(list)
    for reference_index, estimate_indices in enumerate(_find_candidates(reference, estimate)):
        for estimate_index in estimate_indices:
            graph[estimate_index].append(reference_index)
    recursion_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(recursion_limit + len(reference))  # It recurses once for each event of an augmenting path.
    try:
        return dict(bipartite_match(graph))
    finally:
        sys.setrecursionlimit(recursion_limit)


def count_substitutions(missed: Sequence[Event], false_alarms: Sequence[Event]) -> int:
    """Each missed event takes the first free false alarm within its collars, so the order of events matters."""
    taken: set[int | None] = {None}
    for indices in _find_candidates(missed, false_alarms):
        taken.add(next((index for index in indices if index not in taken), None))
    return len(taken) - 1


def count_active_segments(events: Iterable[Event]) -> int:
    """The segments of 1 s that any event touches."""
    segment_count = covered_end = 0
    for event in sorted(events):
        end = max(covered_end, math.ceil(event.offset))
        segment_count += end - max(covered_end, math.floor(event.onset))
        covered_end = end
    return segment_count


def _find_candidates(reference: Sequence[Event], estimate: Sequence[Event]) -> Iterator[list[int]]:
    """For each reference event, the ascending indices of the estimated events within its collars."""
    order = sorted(range(len(estimate)), key=lambda index: estimate[index].onset)
    onsets = [estimate[index].onset for index in order]
    for onset, offset, _ in reference:
        start = bisect.bisect_left(onsets, onset - _SEARCH_RADIUS_SECONDS)
        end = bisect.bisect_right(onsets, onset + _SEARCH_RADIUS_SECONDS)
        if end - start > MAX_EVENTS_PER_COLLAR:
            raise InputError(
                f"{end - start} estimated events of one file start within {COLLAR_SECONDS} s of {onset:g} s; "
                f"expected at most {MAX_EVENTS_PER_COLLAR}"
            )
        offset_collar = max(COLLAR_SECONDS, OFFSET_COLLAR_FRACTION * (offset - onset))
        yield sorted(
            index
            for index in order[start:end]
            if abs(onset - estimate[index].onset) <= COLLAR_SECONDS
            and abs(offset - estimate[index].offset) <= offset_collar
        )
