"""What all pictures share: they are written whole, and users' text in them stays text, in any script."""

import contextlib
import functools
import io
import logging
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from sed.files import write_atomically

log = logging.getLogger(__name__)

ORANGE, BLUE = "#d55e00", "#0072b2"
_OWN_FONT = "DejaVu Sans"  # It comes with matplotlib.


@contextlib.contextmanager
def canvas(
    path: Path, width: float, height: float, write_file: Callable[[Path, bytes], None] = write_atomically
) -> Iterator[Figure]:
    """A figure of so many inches, which is saved as a PNG."""
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # A name may contain $ signs.
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    write_file(path, picture.getvalue())


def legible(text: str, columns: int) -> tuple[str, dict[str, Any]]:
    """The text in lines, and the fonts to draw it with. What no font has is shown as its code, not as a blank box."""
    families = [_family_with(character) for character in text]
    shown = "".join(char if family else ascii(char)[1:-1] for char, family in zip(text, families, strict=True))
    if shown != text and text.isprintable():
        _report_missing_font()
    lines = textwrap.fill(shown, columns, max_lines=2, placeholder="…") if len(shown) > columns else shown
    return lines, {"fontfamily": list(dict.fromkeys([_OWN_FONT, *filter(None, families)]))}


@functools.cache
def _family_with(character: str) -> str | None:
    upright = (font for font in font_manager.fontManager.ttflist if font.style == "normal")
    for font in sorted(upright, key=lambda font: (font.name != _OWN_FONT, font.weight != 400, font.name)):
        with contextlib.suppress(OSError, RuntimeError):  # matplotlib's list may name a font that has been removed.
            if not font.name.startswith("Last Resort") and FT2Font(font.fname).get_char_index(ord(character)):
                return font.name
    return None


@functools.cache
def _report_missing_font() -> None:
    log.warning(
        "pictures show some characters as codes; install a font that has them, and delete the list of fonts in %s",
        matplotlib.get_cachedir(),
    )
