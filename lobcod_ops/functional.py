"""The functions that users call. `reference` has the same maths in plain PyTorch."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from lobcod_ops import backends
from lobcod_ops.dispatch import Options, count_iterations, describe, run
from lobcod_ops.geometry import Extent, Stack, parse_momentum, per_layer, per_step
from lobcod_ops.program import STACK_SUFFIX, program_for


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
    backend: str = "auto",
) -> Tensor:
    """One step: `shrink(base + step_size * conv(mask * (x - convT(code, synthesis)), weight))`.

    Args:
        x: The signal, (batch, channels, height, width) or (batch, channels, length). None is a zero signal.
            The batch axis may be left out.
        code: The code so far, (batch, atoms, ...). None is a zero code.
        weight: The atoms, shaped like the weight of a `Conv2d` or `Conv1d`.
        threshold: A number, one value for each atom (1-D), or a tensor that broadcasts to the code.
            It is used as given, not multiplied by `step_size`.
        step_size: A number or a 0-D tensor.
        stride: As in `Conv2d`.
        padding: As in `Conv2d`.
        shrink: "soft", "relu", "soft_split" or "none".
        synthesis: The atoms of the transposed convolution, by default `weight`.
        mask: Multiplies the residual, to which it broadcasts.
        base: What the update is added to, by default `code`.
        size: The signal's spatial size where `x` is None, by default the smallest that fits.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        The new code, channels-last.
    """
    given: dict[str, Any] = {"weight": weight, "threshold": threshold, "step_size": step_size}
    for name, value in (("x", x), ("code", code), ("synthesis", synthesis), ("mask", mask), ("base", base)):
        if value is not None:
            given[name] = value
    return run(given, ("step", (stride,), (padding,), size, 0, shrink, backend), 0.0)[0]


def encode(
    x: Tensor,
    weight: Tensor | Sequence[Tensor] | Stack,
    threshold: Tensor | float | Sequence[Tensor | float] | Stack,
    step_size: Tensor | float | Sequence[Tensor | float] | Stack = 1.0,
    *,
    iterations: int,
    stride: Extent = 1,
    padding: Extent = 0,
    shrink: str = "soft",
    synthesis: Tensor | Sequence[Tensor] | Stack | None = None,
    mask: Tensor | None = None,
    code: Tensor | None = None,
    momentum: bool = False,
    backend: str = "auto",
) -> Tensor:
    """One `step` from `code`, then `iterations` more. Faster than a loop of `step`, most of all in the backward.

    `weight`, `threshold`, `step_size` and `synthesis` may each be a list, with an entry for each of the
    `iterations + 1` steps. With `momentum`, the steps are FISTA's.
    """
    steps = count_iterations(iterations) + 1
    parameters: dict[str, Any] = {"weight": weight, "threshold": threshold, "step_size": step_size}
    if synthesis is not None:
        parameters["synthesis"] = synthesis
    given: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, Stack) and len(value.tensor) == steps:
            given[name + STACK_SUFFIX] = value.tensor
            continue
        entries = per_step(value, steps, name)
        given |= {name: value} if entries is None else {f"{name}[{j}]": entry for j, entry in enumerate(entries)}
    given["x"] = x
    given |= {name: value for name, value in (("code", code), ("mask", mask)) if value is not None}
    function = "encode_with_momentum" if parse_momentum(momentum) else "encode"
    return run(given, (function, (stride,), (padding,), None, iterations, shrink, backend), 0.0)[0]


def synthesize(
    code: Tensor,
    weight: Tensor,
    size: Extent | None = None,
    *,
    stride: Extent = 1,
    padding: Extent = 0,
    backend: str = "auto",
) -> Tensor:
    """The signal that a code stands for, `convT(code, weight)`. Its `size` is by default the smallest that fits."""
    return run({"weight": weight, "code": code}, ("synthesize", (stride,), (padding,), size, 0, "none", backend), 1.0)[
        0
    ]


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
    backend: str = "auto",
) -> list[Tensor]:
    """ML-LoBCoD-NET: a stack of layers, each of which explains the code of the one before.

    Every layer takes one step from no code. From the deepest down, each code is then blended with the synthesis of
    the next, which gets the share `beta`. Last come `iterations` sweeps of one step a layer.

    `weights`, `thresholds`, `step_sizes`, `strides` and `paddings` have one entry for each layer, as `step` takes it.
    Except for `weights`, one number may serve all layers.

    Returns:
        Every layer's code, channels-last.
    """
    if isinstance(weights, Tensor) or not hasattr(weights, "__len__") or len(weights) == 0:
        raise ValueError("weights is no list of layers; expected a list with one tensor for each layer")
    if not isinstance(beta, float | Real):
        raise TypeError(f"beta is a {type(beta).__name__}; expected a number")
    depth = len(weights)
    lists: dict[str, Any] = {"weights": weights, "thresholds": thresholds, "step_sizes": step_sizes}
    given = {f"{name}[{j}]": entry for name in lists for j, entry in enumerate(per_layer(lists[name], depth, name))}
    given["x"] = x
    extents = tuple(per_layer(strides, depth, "strides")), tuple(per_layer(paddings, depth, "paddings"))
    function = "ml_lobcod" if beta == 0 else "blended_ml_lobcod"
    beta = beta if isinstance(beta, float) else float(beta)
    return list(run(given, (function, *extents, None, iterations, shrink, backend), beta)[:depth])


class BackendChoice(NamedTuple):
    name: str
    reason: str


def which_backend(x: Tensor, weight: Tensor, *, stride: Extent = 1, padding: Extent = 0) -> BackendChoice:
    """The back end that "auto" takes for a layer with this signal and weight, and why."""
    given = {"weight": weight, "threshold": 0.0, "step_size": 1.0, "x": x}
    program = program_for(*describe(given, Options("step", [stride], [padding], None, 0, "none", "auto")))
    kernels, reason, _ = backends.choose("auto", program.layers[0], program.dtype, program.device)
    return BackendChoice(kernels.name, reason)
