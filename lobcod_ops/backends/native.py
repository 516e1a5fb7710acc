"""Loads a compiled extension."""

import importlib
from pathlib import Path
from typing import Any


def load(name: str) -> Any:
    """Import `lobcod_ops._<name>`, or raise an ImportError with the reason that the install left it out."""
    reason = Path(__file__).parents[1] / f"_{name}.unbuilt"
    if reason.exists():
        raise ImportError(f"its kernels could not be built: {reason.read_text()}")
    return importlib.import_module(f"lobcod_ops._{name}")
