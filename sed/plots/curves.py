"""Draws how a training went."""

from collections.abc import Sequence
from pathlib import Path

from sed.outputs import write_with_backup
from sed.plots.canvas import BLUE, canvas
from sed.training.progress import Point

_TITLES = {
    "tag_loss": "tag loss",
    "consistency_loss": "loss against the teacher",
    "tagging_f1": "validation tagging F1",
    "learning_rate": "learning rate",
    "beta": "β",
}


def plot_curves(path: Path, system: str, passes: Sequence[Sequence[Point]]) -> None:
    """A column for each pass, with a panel for each value that the system has."""
    fields = [field for field in _TITLES if any(getattr(point, field) is not None for point in passes[0])]
    with canvas(path, 3 + 4 * len(passes), 0.6 + 1.7 * len(fields), write_with_backup) as figure:
        columns = figure.subplots(len(fields), len(passes), sharex="col", squeeze=False).T
        for number, (panels, points) in enumerate(zip(columns, passes, strict=True), start=1):
            for axes, field in zip(panels, fields, strict=True):
                known = [point for point in points if getattr(point, field) is not None]
                axes.plot(
                    [point.epoch for point in known], [getattr(point, field) for point in known], ".-", c=BLUE, ms=3
                )
                axes.set_title(_TITLES[field], loc="left", fontsize="medium")
                axes.set_ylim(bottom=0)
                axes.grid(color="0.92")
            panels[-1].set_xlabel("epoch" if len(passes) == 1 else f"epoch of pass {number}")
        figure.suptitle(system)
