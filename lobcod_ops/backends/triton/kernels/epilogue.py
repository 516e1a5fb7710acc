"""The element-wise work that follows a product: `base.Epilogue` on a tile."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lobcod_ops.backends.base import SHRINK_CODES
from lobcod_ops.backends.triton.kernels.arithmetic import round_to_tf32
from lobcod_ops.backends.triton.kernels.control import add_channel

STORE = tl.constexpr(0)
MASK = tl.constexpr(1)
SHRINK = tl.constexpr(2)
GATE = tl.constexpr(3)

_RELU = tl.constexpr(SHRINK_CODES["relu"])
_SOFT = tl.constexpr(SHRINK_CODES["soft"])
_SOFT_SPLIT = tl.constexpr(SHRINK_CODES["soft_split"])


class Form(NamedTuple):
    """What the compiler knows of an epilogue."""

    terms: int
    finish: int
    varies: bool
    """Whether the field differs from pixel to pixel."""


class Operands(NamedTuple):
    """An epilogue's run-time values. A pointer that the form or a flag rules out is never followed."""

    out: Tensor
    first: Tensor
    second: Tensor
    code: Tensor
    threshold_grads: Tensor
    gain: float
    first_factor: float
    second_factor: float
    step_size: Tensor
    has_step_size: int
    field: Tensor
    """The mask or the threshold, in float32."""
    has_field: int
    field_number: float
    """The field's value where there is no tensor."""
    field_strides: tuple[int, ...]
    out_height: int
    out_width: int
    shrink: int
    sums_threshold_grads: int
    rounds: int
    """Whether to store the result rounded to TF32, which spares the products that read it the rounding."""


@triton.jit
def load_inputs(
    pixel: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    operands: Operands,
    FORM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """All that `finish` needs of a tile whose entries belong to `pixel` and to channel `column % CHANNELS`.

    No loaded value is used here, so other work can hide the latency.
    """
    channel = (column % CHANNELS)[None, :]
    offset = add_channel(pixel * CHANNELS, channel, CHANNELS)
    step_size = tl.load(operands.step_size, operands.has_step_size != 0, 1.0)
    first = tl.load(operands.first + offset, inside, 0.0) if FORM.terms > 0 else step_size
    second = tl.load(operands.second + offset, inside, 0.0) if FORM.terms > 1 else step_size
    field = _load_field(pixel, channel, operands, FORM.varies) if FORM.finish != STORE else step_size
    code = tl.load(operands.code + offset, inside, 0.0) if FORM.finish == GATE else step_size
    return offset, inside, column, step_size, first, second, field, code


@triton.jit
def finish(
    product: tl.tensor,
    inputs: tl.tuple,
    sum_row: tl.tensor,
    operands: Operands,
    FORM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Finish a tile with the result of `load_inputs`, store it and return it."""
    offset, inside, column, step_size, first, second, field, code = inputs
    value = product * (operands.gain * step_size)
    if FORM.terms > 0:
        value += operands.first_factor * first.to(tl.float32)
    if FORM.terms > 1:
        value += operands.second_factor * second.to(tl.float32)

    if FORM.finish == MASK:
        value *= field
    elif FORM.finish == SHRINK:
        value = _shrink(value, field, operands.shrink)
    elif FORM.finish == GATE:
        code = code.to(tl.float32)
        doubled = (operands.shrink == _SOFT_SPLIT) & (tl.abs(code) < -2 * field)
        if operands.sums_threshold_grads != 0:
            signed = tl.where(code > 0, -value, tl.where(code < 0, value, 0.0))
            sums = tl.sum(tl.where(doubled, 0.0, signed), 0)
            tl.store(operands.threshold_grads + sum_row * COLUMNS + column % COLUMNS, sums, column < COLUMNS)
        value = tl.where(doubled, 2 * value, tl.where(code == 0, 0.0, value))

    if FORM.finish == STORE or FORM.finish == MASK:
        value = tl.where(operands.rounds != 0, round_to_tf32(value), value)
    tl.store(operands.out + offset, value, inside)
    return value


@triton.jit
def _load_field(pixel: tl.tensor, channel: tl.tensor, operands: Operands, VARIES: tl.constexpr) -> tl.tensor:
    by_sample, by_channel, by_y, by_x = operands.field_strides
    offset = channel * by_channel
    if VARIES:
        line = pixel // operands.out_width
        sample = line // operands.out_height
        offset = offset + (sample * by_sample + line % operands.out_height * by_y + pixel % operands.out_width * by_x)
    has_field = tl.full(offset.shape, operands.has_field, tl.int32) != 0  # The interpreter rejects a scalar mask.
    return tl.load(operands.field + offset, has_field, operands.field_number)


@triton.jit
def _relu(value: tl.tensor) -> tl.tensor:
    return tl.where(value <= 0, 0.0, value)  # Not `maximum`, which would lose a NaN.


@triton.jit
def _shrink(value: tl.tensor, threshold: tl.tensor, kind: tl.tensor) -> tl.tensor:
    if kind == _RELU:
        value = _relu(value - threshold)
    elif kind == _SOFT:
        excess = _relu(tl.abs(value) - threshold)
        value = excess * tl.where(value > 0, 1.0, tl.where(value < 0, -1.0, 0.0))
    else:
        value = _relu(value - threshold) - _relu(-value - threshold)
    return value
