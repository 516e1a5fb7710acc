"""Checks on the arguments of the modules' constructors."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from lobcod_ops.geometry import LISTS, Extent, Shape, check_equal, per_axis

Setting = Tensor | float | Sequence[Tensor | float]
"""The value of a threshold or a step size. A list has one entry for each step."""
Weights = Tensor | Sequence[Tensor]


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def check_counts(least: int = 1, /, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | Integral):
            raise TypeError(f"{name} is {count!r}; expected an int")
        if count < least:
            raise ValueError(f"{name} is {count}; expected at least {least}")


def extent_of(value: Extent, axes: int, name: str, least: int) -> Shape:
    values = per_axis(value, axes, name)
    check_counts(least, **{name: min(values)})
    return values


def check_plain(axes: int, dilation: Extent, groups: int, padding_mode: str, owner: str = "") -> None:
    """Refuse the kinds of convolution that there are no kernels for."""
    if set(per_axis(dilation, axes, "dilation")) != {1}:
        raise ValueError(f"{owner}dilation is {dilation}; expected 1, since dilated atoms are not supported")
    if groups != 1:
        raise ValueError(f"{owner}groups is {groups}; expected 1, since grouped atoms are not supported")
    if padding_mode != "zeros":
        raise ValueError(
            f"{owner}padding_mode is {padding_mode!r}; expected 'zeros'. For another mode, pad the signal with F.pad"
        )


def both_paddings(padding: Extent | str, kernel_size: Shape, stride: Shape) -> tuple[Shape, Shape]:
    """The zeros before and after the signal along each axis. They differ for "same" with an even kernel."""
    if not isinstance(padding, str):
        return (extent_of(padding, len(kernel_size), "padding", least=0),) * 2
    if padding not in ("same", "valid"):
        raise ValueError(f"padding is {padding!r}; expected 'same', 'valid', an int or a tuple")
    if padding == "valid":
        return ((0,) * len(kernel_size),) * 2
    if max(stride) > 1:
        raise ValueError(f"padding is 'same' and stride is {stride}; expected a stride of 1, as a convolution does")
    return tuple((k - 1) // 2 for k in kernel_size), tuple(k // 2 for k in kernel_size)


def _check_steps(entries: Sequence[object], steps: int, name: str) -> None:
    if len(entries) != steps:
        raise ValueError(f"{name} has {len(entries)} entries; expected {steps}, one for each of iterations + 1 steps")


def setting_of(value: Setting, name: str, steps: int, atoms: int | None = None) -> Tensor:
    """A step size as (), or a threshold as (atoms,) or (1,). A list gets one more axis in front. Exact, on the host."""
    if isinstance(value, LISTS):
        _check_steps(value, steps, name)
        entries = [_entry(entry, f"{name}[{step}]", atoms) for step, entry in enumerate(value)]
        return torch.stack(torch.broadcast_tensors(*entries))
    return _entry(value, name, atoms)


def _entry(value: object, name: str, atoms: int | None) -> Tensor:
    if isinstance(value, Real):
        return torch.full(() if atoms is None else (atoms,), float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number, a tensor or a list of them")
    if value.numel() != 1 and value.squeeze().shape != (atoms,):
        expected = "one value" if atoms is None else f"one value, or one for each of the {atoms} atoms"
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected {expected}. A list has an entry a step")
    return value.detach().to("cpu", torch.float64, copy=True).reshape(() if atoms is None else -1)


def first_weight(weights: Weights, axes: int) -> Tensor:
    """The weight that gives a layer its shape."""
    first = weights[0] if isinstance(weights, LISTS) and len(weights) else weights
    if not isinstance(first, Tensor) or not first.is_floating_point():
        kind = first.dtype if isinstance(first, Tensor) else type(first).__name__
        raise TypeError(f"weight is a {kind}; expected a floating-point tensor, or a list with one for each step")
    if first.dim() != axes + 2:
        expected = "length" if axes == 1 else "height, width"
        raise ValueError(f"weight has shape {tuple(first.shape)}; expected (atoms, channels, {expected})")
    return first


def stacked_weights(weights: Weights, name: str, shape: Shape, steps: int) -> Tensor:
    """A weight of this shape, or the stack of a list of them. A decoder may give other channels."""
    if isinstance(weights, LISTS) and name != "decoder":
        _check_steps(weights, steps, name)
        return torch.stack([stacked_weights(entry, f"{name}[{k}]", shape, steps) for k, entry in enumerate(weights)])
    if not isinstance(weights, Tensor):
        raise TypeError(f"{name} is a {type(weights).__name__}; expected a tensor")
    channels = weights.shape[1:2] if name == "decoder" else shape[1:2]
    check_equal(tuple(weights.shape), (shape[0], *channels, *shape[2:]), name)
    return weights
