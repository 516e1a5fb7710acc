"""Reads existing `Conv` and `ConvTranspose` modules as the parts of a layer of sparse coding."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard, cast

import torch
from torch import Tensor, nn

from lobcod_ops.geometry import Extent, Shape
from lobcod_ops.nn.arguments import both_paddings, check_plain

Conv = nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.ConvTranspose2d
Convs = nn.Module | Sequence[nn.Module]
_KINDS: dict[int, tuple[type[Conv], type[Conv]]] = {
    1: (nn.Conv1d, nn.ConvTranspose1d),
    2: (nn.Conv2d, nn.ConvTranspose2d),
}


class Part(NamedTuple):
    """A convolution, in the terms of `lobcod_ops.step`."""

    name: str
    weight: Tensor
    bias: Tensor | None
    """None also for a bias of zeros that the layer omits."""
    stride: Shape
    padding: Extent | str
    paddings: tuple[Shape, Shape]
    output_padding: Shape
    is_frozen: bool


def as_weights(
    conv: Convs, synthesis: Convs | None, decoder: nn.Module | None, axes: int, options: dict[str, Any]
) -> tuple[dict[str, Any], list[str], list[Tensor | None]]:
    """The arguments of `from_weights` for these convolutions, which weights are frozen, and the biases of `conv`."""
    if counts := [len(convs) for convs in (conv, synthesis) if _is_list(convs) and convs]:
        options = {"iterations": counts[0] - 1} | options
    # `from_weights` finds the sharing of trainable tensors. This also covers biases and frozen weights.
    conv, synthesis = (_once(convs, options.get("iterations")) for convs in (conv, synthesis))
    given = {"weight": conv, "synthesis": synthesis, "decoder": decoder}
    if _share_a_weight(decoder, conv if synthesis is None else synthesis) and getattr(synthesis, "transposed", True):
        del given["decoder"]
    if _share_a_weight(synthesis, conv):
        del given["synthesis"]
    parts = {"weight": _read_all(conv, "conv", axes, False, options.get("shrink") == "relu")}
    if synthesis is not None:
        parts["synthesis"] = _read_all(synthesis, "synthesis", axes, True)
    if decoder is not None:
        parts["decoder"] = [_read(decoder, "decoder", axes, True)]
    every_part = [part for role in parts.values() for part in role]
    _check_alike(every_part)

    first, last = every_part[0], every_part[-1]
    arguments = {"stride": first.stride, "padding": first.padding, "output_padding": last.output_padding}
    if clashes := options.keys() & arguments.keys():
        raise TypeError(f"{min(clashes)} is given; expected none, since it is read from the convolutions")
    weights = {
        role: [part.weight for part in parts[role]] if _is_list(given[role]) else parts[role][0].weight
        for role in parts
        if role in given
    }
    for role in weights:
        if odd := next((part for part in parts[role] if part.is_frozen != parts[role][0].is_frozen), None):
            raise ValueError(
                f"only one of {parts[role][0].name} and {odd.name} is frozen; "
                "expected both or neither, since the list becomes one parameter"
            )
    frozen = [role for role in weights if all(part.is_frozen for part in parts[role])]
    return options | arguments | weights, frozen, [part.bias for part in parts["weight"]]


def _once(convs: Any, iterations: int | None) -> Any:
    """The module of a list that has the same one for every step."""
    is_repeated = _is_list(convs) and len(convs) - 1 == iterations and all(conv is convs[0] for conv in convs)
    return convs[0] if is_repeated else convs


def _share_a_weight(first: object, second: object) -> bool:
    """A `Conv` that synthesises is mirrored, so only a `ConvTranspose` can share."""
    if _is_list(first) and _is_list(second):
        return len(first) == len(second) and all(map(_share_a_weight, first, second))
    return getattr(first, "transposed", False) and getattr(first, "weight", None) is getattr(second, "weight", ())


def _is_list(convs: object) -> TypeGuard[Sequence[object]]:
    return isinstance(convs, list | tuple | nn.ModuleList)


def _read_all(convs: object, name: str, axes: int, synthesizes: bool, keeps_bias: bool = False) -> list[Part]:
    if not _is_list(convs):
        return [_read(convs, name, axes, synthesizes, keeps_bias)]
    if not convs:
        raise ValueError(f"{name} is empty; expected one convolution for each step")
    parts = [_read(conv, f"{name}[{step}]", axes, synthesizes, keeps_bias) for step, conv in enumerate(convs)]
    # A mirrored or parametrised weight is a new tensor at each reading, which would hide its sharing.
    weights: dict[tuple[int, bool], Tensor] = {}
    keys = [(id(conv._parameters.get("weight", conv)), conv.transposed) for conv in cast(Sequence[Conv], convs)]
    return [part._replace(weight=weights.setdefault(key, part.weight)) for key, part in zip(keys, parts, strict=True)]


def _check_alike(parts: Sequence[Part]) -> None:
    first = parts[0]
    for part in parts:
        if part.stride != first.stride:
            raise ValueError(f"{part.name}.stride is {part.stride}; expected {first.stride}, that of {first.name}")
        if part.paddings != first.paddings:
            raise ValueError(
                f"{part.name} amounts to the padding {part.paddings} before and after the signal; "
                f"expected {first.paddings}, that of {first.name}"
            )


def _read_bias(conv: Conv, name: str, synthesizes: bool, keeps_bias: bool) -> Tensor | None:
    if conv.bias is None or (keeps_bias and not synthesizes):
        return conv.bias
    if not conv.bias.any():
        if conv.bias.requires_grad:
            warnings.warn(
                f"{name}.bias is zero but trainable, and the layer omits it, so it will not train as the original. "
                "Freeze the bias to accept that",
                stacklevel=2,
            )
        return None
    if synthesizes:
        raise ValueError(f"{name} has a bias, which a synthesis has no place for; expected one with bias=False")
    raise ValueError(
        f"{name} has a bias, which only the threshold of shrink='relu' can take in; "
        "expected that shrink, or a convolution with bias=False"
    )


def _read(conv: object, name: str, axes: int, synthesizes: bool, keeps_bias: bool = False) -> Part:
    if not isinstance(conv, _KINDS[axes]):
        raise TypeError(f"{name} is a {type(conv).__name__}; expected a Conv{axes}d or a ConvTranspose{axes}d")
    if isinstance(conv.weight, nn.UninitializedParameter):
        raise ValueError(f"{name} is lazy and has no weight yet; expected a module that has run once")
    has_hook_on_weight = conv._forward_pre_hooks and "weight" not in conv._parameters
    if has_hook_on_weight or conv._forward_hooks or type(conv).forward not in [kind.forward for kind in _KINDS[axes]]:
        raise ValueError(
            f"{name} has a hook or a forward of its own, so its weight may not be what it computes with; "
            "expected a plain convolution. Pass the effective weight to from_weights"
        )
    check_plain(axes, conv.dilation, conv.groups, conv.padding_mode, f"{name}.")
    bias = _read_bias(conv, name, synthesizes or conv.transposed, keeps_bias)

    weight, padding = conv.weight, conv.padding
    paddings = both_paddings(padding, conv.kernel_size, conv.stride)
    if synthesizes and not conv.transposed:
        # From code to signal at stride 1, a convolution is the transposed one of the mirrored atoms.
        if max(conv.stride) > 1:
            raise ValueError(f"{name} is a Conv{axes}d of stride {conv.stride}; expected a ConvTranspose{axes}d")
        mirrored = torch.flip(weight.transpose(0, 1), list(range(2, 2 + axes)))
        weight = nn.Parameter(mirrored, weight.requires_grad) if weight.is_leaf else mirrored
        before, after = (tuple(k - 1 - p for k, p in zip(conv.kernel_size, side, strict=True)) for side in paddings)
        paddings = before, after
    is_frozen = not any(parameter.requires_grad for parameter in conv.parameters())
    return Part(name, weight, bias, conv.stride, padding, paddings, conv.output_padding, is_frozen)
