"""Runs a solver without autograd, autocast or TF32, and leaves torch's settings as they were."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch


class _Tf32Guard:
    """Disables TF32 in convolutions from the first entry to the last exit, since the setting is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._overrides = contextlib.ExitStack()

    def __enter__(self) -> None:
        # Reading `fp32_precision` resolves inheritance, so writing that value back would pin an inherited one.
        # From the root down, a level that is not "ieee" under parents that are holds a value of its own.
        root: Any = torch.backends
        with self._lock:
            for level in (root, root.cudnn, root.cudnn.conv):
                if root.cudnn.conv.fp32_precision != "ieee" and level.fp32_precision != "ieee":
                    self._overrides.callback(setattr, level, "fp32_precision", level.fp32_precision)
                    level.fp32_precision = "ieee"
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._overrides.close()


_TF32_GUARD = _Tf32Guard()


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """The rounding error of autocast and of TF32 is as large as the duality gap that is to be measured."""
    guard = _TF32_GUARD if device.type == "cuda" else contextlib.nullcontext()
    with torch.no_grad(), torch.autocast(device.type, enabled=False), guard:
        yield
