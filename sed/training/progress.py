"""How far a training has come, and how it got there."""

import dataclasses
import logging
from typing import Any, NamedTuple

log = logging.getLogger(__name__)


class Point(NamedTuple):
    """Of the training curves. The losses are means since the point before."""

    epoch: float
    seconds: float
    tag_loss: float
    consistency_loss: float | None
    learning_rate: float
    beta: float | None
    tagging_f1: float | None


class Kept(NamedTuple):
    """One of the epochs that validated best."""

    tagging_f1: float
    steps: int


@dataclasses.dataclass
class Progress:
    steps: int = 0
    batches: int = 0  # A step takes one in each process.
    batches_an_epoch: int = 0
    clips: int = 0
    seconds: float = 0.0
    curves: list[Point] = dataclasses.field(default_factory=list)
    kept: list[Kept] = dataclasses.field(default_factory=list)

    def resize_epochs(self, batches: int) -> None:
        """As many epochs stay done when the data has grown or shrunk."""
        if self.batches_an_epoch not in (0, batches):
            log.warning("the clips have changed: an epoch had %d batches, and has %d", self.batches_an_epoch, batches)
            self.batches = self.batches * batches // self.batches_an_epoch
        self.batches_an_epoch = batches

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        curves, kept = [Point(*point) for point in fields["curves"]], [Kept(*epoch) for epoch in fields["kept"]]
        return dataclasses.replace(cls(**fields), curves=curves, kept=kept)
