"""Checks a user's arguments, and makes of them a `Problem` whose numbers are near 1."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lobcod_ops.backends.base import wide_dtype
from lobcod_ops.geometry import (
    Extent,
    Geometry,
    Shape,
    check_broadcasts,
    check_equal,
    check_layer,
    fit,
    per_axis,
    spatial_axes,
)
from lobcod_ops.layout import channels_last, in_memory
from lobcod_ops.solvers.problem import Problem, peaks

# Finite in float32, and more than any correlation of a scaled signal.
_LARGEST_LAM = 1e20
# The kernel holds a sample with its padding, however few needles a long stride puts there.
_MOST_PADDING = 2**30


class Frame(NamedTuple):
    """How a problem's results become the user's. The units are powers of two, one for each sample."""

    code_shape: Shape
    dtype: torch.dtype
    code_unit: Tensor
    objective_unit: Tensor

    def code_in(self, code: Tensor, problem: Problem) -> Tensor:
        return _scaled(code.reshape(problem.geometry.code_shape), 1 / self.code_unit).to(problem.x.dtype)

    def code_out(self, code: Tensor) -> Tensor:
        code = _scaled(code, self.code_unit).to(self.dtype)
        return code if len(self.code_shape) == 4 else code.view(self.code_shape)

    def may_round(self, problem: Problem) -> bool:
        return self.dtype != problem.x.dtype or bool((self.code_unit != 1).any())


def pose(
    x: Tensor,
    weight: Tensor,
    lam: Tensor | float,
    stride: Extent,
    padding: Extent,
    mask: Tensor | None,
    nonnegative: bool,
    *,
    learning: bool = False,
) -> tuple[Problem, Frame]:
    """For `learning`, all samples are scaled alike, so that their objectives add up, and atoms keep their norms."""
    check_floating(x, "x")
    check_floating(weight, "weight", x)
    axes = spatial_axes(tuple(weight.shape), "weight")
    stride, padding = per_axis(stride, axes, "stride"), per_axis(padding, axes, "padding")
    check_layer(tuple(weight.shape), stride, padding, "weight")
    is_batched = x.dim() != axes + 1
    g = fit(tuple(x.shape) if is_batched else (1, *x.shape), tuple(weight.shape), stride, padding, "x", "weight")
    g, dtype = _bounded(g), torch.promote_types(x.dtype, weight.dtype)

    def normalised(tensor: Tensor, shape: Shape, name: str) -> tuple[Tensor, Tensor]:
        tensor = in_memory(tensor.detach()).reshape(shape).to(torch.promote_types(tensor.dtype, wide_dtype(dtype)))
        sizes, is_weight = check_finite(tensor, name), name == "weight"
        unit = torch.ones_like(sizes) if learning and is_weight else _unit(sizes, alike=learning or is_weight)
        return channels_last(_scaled(tensor, 1 / unit).to(wide_dtype(dtype))), unit

    importance, mask_unit = None, torch.ones(g.batch, dtype=torch.float64, device="cpu")
    if mask is not None:
        _check_tensor(mask, "mask", x)
        check_broadcasts(tuple(mask.shape), tuple(x.shape), "mask")
        x = torch.where(mask != 0, x, 0)  # What is missing may be NaN.
        mask, mask_unit = normalised(mask.expand(x.shape), g.signal_shape, "mask")
        importance = mask.square()
    x, x_unit = normalised(x, g.signal_shape, "x")
    weight, weight_unit = normalised(weight, g.weight_shape, "weight")

    lams = (checked_number(lam, "lam") / x_unit / weight_unit[0] / mask_unit / mask_unit).clamp(max=_LARGEST_LAM)
    code_shape = (*(g.batch,) * is_batched, g.atoms, *g.code_size[2 - axes :])
    frame = Frame(code_shape, dtype, x_unit / weight_unit[0], (x_unit * mask_unit) ** 2)
    return Problem(g, x, weight, importance, lams, bool(nonnegative)), frame


def warm_start(code: Tensor, problem: Problem, frame: Frame) -> Tensor:
    """A feasible copy of a user's code, which a method may overwrite."""
    check_floating(code, "code", problem.x)
    check_equal(tuple(code.shape), frame.code_shape, "code")
    check_finite(code.reshape(problem.geometry.code_shape), "code")
    start = problem.empty_code().copy_(frame.code_in(code, problem))
    return start.clamp_(min=0) if problem.nonnegative else start


def checked_number(value: Any, name: str) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise TypeError(f"{name} is a {type(value).__name__}; expected one number")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if math.isnan(number) or number < 0:
        raise ValueError(f"{name} is {number}; expected at least 0")
    return number


def checked_count(value: Any, name: str, least: int) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; expected an int")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return min(int(value), 2**62)


def check_floating(value: Any, name: str, x: Tensor | None = None) -> None:
    _check_tensor(value, name, x)
    if not value.is_floating_point():
        raise TypeError(f"{name} has dtype {value.dtype}; expected a floating-point one")


def check_finite(tensor: Tensor, name: str) -> Tensor:
    """Returns each sample's largest magnitude."""
    found = peaks(tensor)
    if not found.isfinite().all():
        raise ValueError(f"{name} holds a NaN or an infinity; expected finite values")
    return found


def _check_tensor(value: Any, name: str, x: Tensor | None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.layout != torch.strided or value.is_complex() or value.is_meta:
        raise TypeError(f"{name} is {value.dtype}, {value.layout}, on {value.device}; expected dense real values")
    if x is not None and value.device != x.device:
        raise ValueError(f"{name} is on {value.device}; expected it on {x.device}, with x")


def _bounded(g: Geometry) -> Geometry:
    """The same layer, with no stride beyond the padded signal. The kernel's offsets grow with the stride."""
    height, width = (n + 2 * p for n, p in zip(g.size, g.padding, strict=True))
    added = g.channels * (height * width - math.prod(g.size))
    if added > _MOST_PADDING:
        raise ValueError(f"padding adds {added} values to each sample; expected at most {_MOST_PADDING}")
    return g._replace(stride=(min(g.stride[0], height), min(g.stride[1], width)))


def _unit(sizes: Tensor, alike: bool) -> Tensor:
    """A power of two near each size, so that squares stay in range. Everyday sizes get 1, which spares a copy."""
    if alike and len(sizes):
        sizes = sizes.max().expand(len(sizes))
    exponents = sizes.frexp().exponent.clamp(-1000, 1000).double()
    return torch.exp2(exponents * (exponents.abs() > 8))


def _scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    if (factors == 1).all():
        return tensor
    # In float32 where the factors fit, since a code is large.
    dtype = wide_dtype(tensor.dtype) if (factors.log2().abs() < 120).all() else torch.float64
    return tensor * factors.to(dtype).to(tensor.device).view(-1, 1, 1, 1)
