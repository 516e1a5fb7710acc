"""What a detector finds."""

from typing import NamedTuple


class Event(NamedTuple):
    onset: float  # seconds
    offset: float
    label: str


EventsByFile = dict[str, list[Event]]
