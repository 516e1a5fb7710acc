"""Sound event detection from clip tags, on ML-LoBCoD-NET.

    events = sed.load("run").detect("kitchen.wav")

Training goes audio → features → cache → dataset → training → run, and detection goes audio → features → detection →
decoding → tables. `models`, `training` and `detection` need no audio library.
"""

import os
from typing import TYPE_CHECKING

from sed.errors import InputError
from sed.events import Event

if TYPE_CHECKING:
    from sed.interface import SoundDetector

__all__ = ["Event", "InputError", "load"]


def load(run: str | os.PathLike[str], device: str = "auto") -> "SoundDetector":
    """The detector in a folder that `lobcod-sed train` wrote. `device` is auto, cpu, cuda or cuda:N."""
    from sed.interface import SoundDetector  # Late, so that the command line starts without torch.

    return SoundDetector(run, device)
