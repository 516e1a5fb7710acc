"""A number that calls read on the host, and that copies of a module's buffers carry along."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lobcod_ops.dispatch import is_eager


class HostScalar(nn.Module):
    """`AveragedModel` copies only parameters and buffers, but reading a buffer in every call would wait for the GPU.

    So the number is kept in both forms, and the buffer is read only after something else has written to it.
    """

    terms: Tensor
    """Three float32 terms whose sum is the float64 number, since not every device has float64."""
    _seen_version: int

    def __init__(self, value: float, device: torch.device) -> None:
        super().__init__()
        self.value = value
        self._create_buffer(device)

    def get_value(self) -> float:
        if torch.compiler.is_compiling():
            return self.value
        terms = self.terms
        if not is_eager(terms) or terms.is_meta or terms.is_inference() or terms._version == self._seen_version:
            return self.value
        if not (terms.is_cuda and torch.cuda.is_current_stream_capturing()):
            self.value, self._seen_version = sum(terms.tolist()), terms._version
        return self.value

    def set_value(self, value: float) -> None:
        self.value = remainder = value
        if not is_eager(self.terms):
            return
        for term in self.terms.unbind():  # Unlike a copy from the host, `fill_` does not wait for a GPU.
            rounded = float(np.float32(remainder))
            term.fill_(rounded)
            remainder -= rounded
        self._seen_version = self.terms._version

    def train(self, mode: bool = True) -> Self:
        self.get_value()  # A compiled call cannot read the buffer.
        return super().train(mode)

    def _create_buffer(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.register_buffer("terms", torch.empty(3, dtype=torch.float32, device=device), persistent=False)
        self._seen_version = self.terms._version
        self.set_value(self.value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a move, but keeps the number through a cast and through `to_empty`."""
        self.get_value()
        if (converted := fn(self.terms)) is not self.terms:
            self._create_buffer(converted.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.get_value()
        return self.__dict__.copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._create_buffer(self.terms.device)
