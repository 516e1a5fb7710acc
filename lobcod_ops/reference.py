"""The maths in plain PyTorch: the oracle of the tests and the baseline of the benchmarks.

The functions take the arguments of their namesakes in `lobcod_ops`, less `backend`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops.geometry import Extent, parse_momentum, per_axis, per_layer, per_step

SHRINKS: dict[str, Callable[[Tensor, Tensor | float], Tensor]] = {
    "none": lambda v, t: v,
    "relu": lambda v, t: F.relu(v - t),
    "soft": lambda v, t: torch.sign(v) * F.relu(v.abs() - t),
    "soft_split": lambda v, t: F.relu(v - t) - F.relu(-v - t),
}


def synthesize(
    code: Tensor, weight: Tensor, size: Extent | None = None, *, stride: Extent = 1, padding: Extent = 0
) -> Tensor:
    """Place each atom at each position, weighted by the code."""
    axes = weight.dim() - 2
    stride, padding = per_axis(stride, axes, "stride"), per_axis(padding, axes, "padding")
    spans = [(code.shape[i - axes] - 1) * stride[i] - 2 * padding[i] + weight.shape[2 + i] for i in range(axes)]
    size = [max(span, 1) for span in spans] if size is None else per_axis(size, axes, "size")
    output_padding = [size[i] - spans[i] for i in range(axes)]
    transposed = F.conv_transpose1d if axes == 1 else F.conv_transpose2d
    return transposed(code, weight, None, stride, padding, output_padding)


def step(
    x: Tensor | None,
    code: Tensor | None,
    weight: Tensor,
    threshold: Tensor | float,
    step_size: Tensor | float = 1.0,
    *,
    stride: Extent = 1,
    padding: Extent = 0,
    shrink: str = "soft",
    synthesis: Tensor | None = None,
    mask: Tensor | None = None,
    base: Tensor | None = None,
    size: Extent | None = None,
) -> Tensor:
    """Update every needle from the residual under it."""
    residual = x
    if code is not None:
        size = size if x is None else x.shape[2 - weight.dim() :]
        explained = synthesize(code, weight if synthesis is None else synthesis, size, stride=stride, padding=padding)
        residual = -explained if x is None else x - explained
    if residual is None:
        raise ValueError("x and code are both None; expected at least one of them")
    if mask is not None:
        residual = mask * residual

    convolve = F.conv1d if weight.dim() == 3 else F.conv2d
    if isinstance(step_size, Tensor) and step_size.numel() == 1:
        step_size = step_size.reshape(())
    update = step_size * convolve(residual, weight, None, stride, padding)
    base = code if base is None else base
    if isinstance(threshold, Tensor) and threshold.dim() == 1:
        threshold = threshold.reshape(-1, *[1] * (weight.dim() - 2))
    return SHRINKS[shrink](update if base is None else base + update, threshold)


def encode(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    threshold: Tensor | float | Sequence[Tensor | float],
    step_size: Tensor | float | Sequence[Tensor | float] = 1.0,
    *,
    iterations: int,
    stride: Extent = 1,
    padding: Extent = 0,
    shrink: str = "soft",
    synthesis: Tensor | Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    code: Tensor | None = None,
    momentum: bool = False,
) -> Tensor:
    """One step from `code`, then `iterations` more."""
    given = {"weight": weight, "threshold": threshold, "step_size": step_size, "synthesis": synthesis}
    lists = {name: per_step(value, iterations + 1, name) or [value] * (iterations + 1) for name, value in given.items()}

    def advance(turn: int, code: Tensor | None) -> Tensor:
        own: dict[str, Any] = {name: entries[turn] for name, entries in lists.items()}
        return step(x, code, **own, stride=stride, padding=padding, shrink=shrink, mask=mask)

    momentum = parse_momentum(momentum)
    code = previous = advance(0, code)
    for turn, share in enumerate(fista_momenta(iterations), start=1):
        start = code + share * (code - previous) if momentum and share else code
        code, previous = advance(turn, start), code
    return code


def fista_momenta(count: int) -> list[float]:
    """Beck and Teboulle's factors of `code - previous`, for the steps after the first. They start at 0."""
    momenta, t = [], 1.0
    for _ in range(count):
        following = (1 + math.sqrt(1 + 4 * t * t)) / 2
        momenta.append((t - 1) / following)
        t = following
    return momenta


def ml_lobcod(
    x: Tensor,
    weights: Sequence[Tensor],
    thresholds: Sequence[Tensor | float] | Tensor | float,
    step_sizes: Sequence[Tensor | float] | Tensor | float,
    *,
    strides: int | Sequence[Extent],
    paddings: int | Sequence[Extent],
    iterations: int,
    beta: float = 0.0,
    shrink: str = "relu",
) -> list[Tensor]:
    """ML-LoBCoD-NET: start, blend, then `iterations` sweeps. Returns every layer's code."""
    depth = len(weights)
    thresholds, step_sizes = per_layer(thresholds, depth, "thresholds"), per_layer(step_sizes, depth, "step_sizes")
    stride, padding = per_layer(strides, depth, "strides"), per_layer(paddings, depth, "paddings")
    codes = [x]  # Layer j explains codes[j] by codes[j + 1].

    def advance(j: int, code: Tensor | None) -> Tensor:
        return step(
            codes[j], code, weights[j], thresholds[j], step_sizes[j],
            stride=stride[j], padding=padding[j], shrink=shrink,
        )  # fmt: skip

    for j in range(depth):
        codes.append(advance(j, None))
    if beta != 0:
        for j in range(depth - 1, 0, -1):
            size = codes[j].shape[2 - weights[j].dim() :]
            explained = synthesize(codes[j + 1], weights[j], size, stride=stride[j], padding=padding[j])
            codes[j] = (1 - beta) * codes[j] + beta * explained
    for _ in range(iterations):
        for j in range(depth):
            codes[j + 1] = advance(j, codes[j + 1])
    return codes[1:]
