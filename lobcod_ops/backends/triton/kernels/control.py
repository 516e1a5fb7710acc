"""Loops, hints and launch order: what steers the compiler and the GPU but computes nothing."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

INTERPRETED = bool(triton.knobs.runtime.interpret)


def _interpreted_span(*bounds: Any) -> range:
    """The interpreter of Triton 3.6 cannot itself turn a run-time bound into an int under NumPy 2.4."""
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


span = _interpreted_span if INTERPRETED else tl.range
"""A `range` whose bounds are known only at run time."""


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """From sm_90 on, a kernel may start as the one before it ends. It must call this before it touches memory.

    No kernel lets the next start sooner than that: programs that are placed on a busy GPU end up unevenly spread.
    """
    if OVERLAP:
        gdc_wait()


@triton.jit
def add_channel(start: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """`start + channel`, marked so that neighbouring threads take neighbouring channels, on the second axis.

    With an odd count the compiler sees no runs, and would spread threads over rows. The hint cannot widen an access,
    since such offsets have no known alignment.
    """
    offset = start + channel
    if CHANNELS % 2 == 1 and offset.shape[1] > 1:
        offset = tl.max_contiguous(offset, (1, 2))
    return offset
