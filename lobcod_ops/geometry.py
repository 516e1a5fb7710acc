"""Shapes, strides and paddings, and the checks on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from torch import SymInt, Tensor, nn

Extent = int | Sequence[int]
Pair = tuple[int, int]
Shape = tuple[int, ...]
LISTS = (list, tuple, nn.ParameterList)
_MOST_STRIDE = 8192  # PyTorch's transposed convolution stalls or crashes on larger ones.


@dataclass(frozen=True, slots=True)
class Stack:
    """Stands for `list(tensor.unbind())` where `encode` takes a list, without a tensor object for each step."""

    tensor: Tensor


class Geometry(NamedTuple):
    """One layer's convolution. A 1-D layer has height 1."""

    batch: int
    channels: int
    atoms: int
    size: Pair
    code_size: Pair
    kernel: Pair
    stride: Pair
    padding: Pair

    @property
    def signal_shape(self) -> Shape:
        return (self.batch, self.channels, *self.size)

    @property
    def code_shape(self) -> Shape:
        return (self.batch, self.atoms, *self.code_size)

    @property
    def weight_shape(self) -> Shape:
        return (self.atoms, self.channels, *self.kernel)

    @property
    def needles(self) -> int:
        """The number of code positions in the whole batch."""
        return self.batch * self.code_size[0] * self.code_size[1]

    @property
    def patch(self) -> int:
        """The number of values in one atom."""
        return self.channels * self.kernel[0] * self.kernel[1]

    def with_code_size(self, code_size: Pair) -> "Geometry":
        """The same layer on the smallest signal that gives a code of this size."""
        height, width = (
            max((n - 1) * s + k - 2 * p, 1)
            for n, s, k, p in zip(code_size, self.stride, self.kernel, self.padding, strict=True)
        )
        return fit(
            (self.batch, self.channels, height, width), self.weight_shape, self.stride, self.padding, "x", "weight"
        )


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def per_axis(value: Extent, axes: int, name: str) -> tuple[int, ...]:
    """Spell out an int or a tuple, as `Conv2d` takes them, as one int for each spatial axis."""
    if isinstance(value, int):
        return (value,) * axes
    values: tuple[Any, ...] = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, axes) or not all(isinstance(v, int | SymInt | Integral) for v in values):
        raise ValueError(f"{name} is {value!r}; expected an int, or one int for each of the {axes} spatial axes")
    # A symbolic size stays symbolic, and a numpy integer becomes an int.
    ints: list[Any] = [v if isinstance(v, int | SymInt) else int(v) for v in values]
    return tuple(ints) * (axes // len(values))


def per_layer(values: Any, depth: int, name: str) -> list[Any]:
    """Check that there is one entry for each layer. One number, or a 0-D tensor, serves them all."""
    if isinstance(values, int | float | Real) or (isinstance(values, Tensor) and values.dim() == 0):
        return [values] * depth
    if not hasattr(values, "__len__"):
        raise TypeError(f"{name} is a {type(values).__name__}; expected a list with one entry for each layer")
    if len(values) != depth:
        raise ValueError(f"{name} has {len(values)} entries; expected {depth}, one for each layer")
    return list(values)


def per_step(value: Any, steps: int, name: str) -> list[Any] | None:
    """The entries of a list with one for each step, or None if `value` is no list and so serves them all."""
    if isinstance(value, Stack):
        value = value.tensor.unbind()
    if not isinstance(value, LISTS):
        return None
    if len(value) != steps:
        raise ValueError(f"{name} has {len(value)} entries; expected {steps}, one for each of the iterations + 1 steps")
    return list(value)


def parse_momentum(momentum: Any) -> bool:
    """Whether the steps are FISTA's. A number would be read as a coefficient by some, and as a flag by others."""
    if isinstance(momentum, bool | np.bool_) or momentum is None or (isinstance(momentum, Real) and momentum == 0):
        return bool(momentum)
    raise TypeError(f"momentum is {momentum!r}; expected True, for FISTA's coefficients, or False")


def spatial_axes(weight: Shape, name: str) -> int:
    if len(weight) not in (3, 4):
        raise ValueError(
            f"{name} has shape {weight}; expected (atoms, channels, height, width) or (atoms, channels, length)"
        )
    return len(weight) - 2


def check_layer(weight: Shape, stride: Shape, padding: Shape, weight_name: str) -> None:
    spatial_axes(weight, weight_name)
    if min(weight) < 1:
        raise ValueError(f"{weight_name} has shape {weight}; expected no empty axis")
    if min(stride) < 1:
        raise ValueError(f"{beside(weight_name, 'stride')} is {stride}; expected at least 1")
    if max(stride) > _MOST_STRIDE:
        raise ValueError(f"{beside(weight_name, 'stride')} is {stride}; expected at most {_MOST_STRIDE}")
    if min(padding) < 0:
        raise ValueError(f"{beside(weight_name, 'padding')} is {padding}; expected at least 0")


def beside(weight_name: str, argument: str) -> str:
    """The name of another argument of a weight's layer: "strides[2]" beside "weights[2]"."""
    return weight_name.replace("weight", argument) if weight_name.startswith("weights") else argument


def signal_of(code: Shape, weight: Shape, size: Shape, stride: Shape, padding: Shape) -> Shape:
    """The shape of the signal under a code: of spatial `size`, or if that is empty the smallest that fits."""
    axes = len(weight) - 2
    if not _has_channels(code, weight[0], axes) or min(code[-axes:]) < 1:
        raise ValueError(f"code has shape {code}; expected (batch, {weight[0]}, {_axis_names(weight)})")
    needles = code[-axes:]
    spans = [(n - 1) * s - 2 * p + k for n, k, s, p in zip(needles, weight[2:], stride, padding, strict=True)]
    if any(span + s <= 1 for span, s in zip(spans, stride, strict=True)):
        raise ValueError(f"code has size {needles}; expected one that reaches past the padding {padding}")
    if any(not max(span, 1) <= n < span + s for n, span, s in zip(size, spans, stride, strict=False)):
        ranges = " by ".join(f"{max(span, 1)} to {span + s - 1}" for span, s in zip(spans, stride, strict=True))
        raise ValueError(f"size is {size}; expected a size that gives {needles}, the size of code: {ranges}")
    return (*code[: -axes - 1], weight[1], *(size or [max(span, 1) for span in spans]))


def fit(signal: Shape, weight: Shape, stride: Shape, padding: Shape, signal_name: str, weight_name: str) -> Geometry:
    """The geometry of a layer on a signal, or an error that names what does not fit."""
    axes = len(weight) - 2
    if not _has_channels(signal, weight[1], axes):
        raise ValueError(
            f"{signal_name} has shape {signal}; expected (batch, {weight[1]}, {_axis_names(weight)}) "
            f"for {weight_name} of shape {weight}"
        )
    batch, size, kernel = signal[0] if len(signal) == len(weight) else 1, signal[-axes:], weight[2:]
    if any(n < 1 or n + 2 * p < k for n, k, p in zip(size, kernel, padding, strict=True)):
        raise ValueError(
            f"{signal_name} has size {size}; expected it, with padding {padding}, "
            f"to hold the {kernel} kernel of {weight_name}"
        )
    code_size = tuple((n + 2 * p - k) // s + 1 for n, k, s, p in zip(size, kernel, stride, padding, strict=True))
    return Geometry(
        batch, weight[1], weight[0], _pair(size), _pair(code_size), _pair(kernel), _pair(stride), _pair(padding, 0)
    )


def check_equal(shape: Shape, expected: Shape, name: str) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {shape}; expected {expected}")


def check_broadcasts(shape: Shape, target: Shape, name: str) -> None:
    if len(shape) > len(target) or any(n != 1 and n != m for n, m in zip(shape[::-1], target[::-1], strict=False)):
        raise ValueError(f"{name} has shape {shape}; expected one that broadcasts to {target}")


def check_threshold_is_unambiguous(shape: Shape, code: Shape, axes: int, name: str) -> None:
    """Broadcasting aligns the last axes, so a shape meant as (batch, atoms) or (atoms, 1) may fit by coincidence."""
    if not 2 <= len(shape) < len(code) or math.prod(shape[-axes:]) == 1:
        return
    for first_axis in range(len(code) - axes):
        aligned = ((1,) * first_axis + shape + (1,) * len(code))[: len(code)]
        if math.prod(aligned[-axes:]) == 1 and all(n in (1, size) for n, size in zip(aligned, code, strict=True)):
            raise ValueError(
                f"{name} has shape {shape}, which is ambiguous for a code of shape {code}; expected {aligned} for "
                f"a value for each sample or atom, or {(1,) * (len(code) - len(shape)) + shape} for each position"
            )


def _has_channels(shape: Shape, channels: int, axes: int) -> bool:
    """Whether a shape is that of a signal or a code with these channels, with or without a batch axis."""
    return len(shape) in (axes + 1, axes + 2) and shape[-axes - 1] == channels


def _pair(values: Shape, height: int = 1) -> Pair:
    return (height, values[0]) if len(values) == 1 else (values[0], values[1])


def _axis_names(weight: Shape) -> str:
    return "length" if len(weight) == 3 else "height, width"
