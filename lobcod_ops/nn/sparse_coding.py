"""The layers that take the place of a convolution, and the ways to build one from weights that exist."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from lobcod_ops.geometry import LISTS, Extent
from lobcod_ops.nn import convolutions
from lobcod_ops.nn.arguments import (
    Weights,
    check_counts,
    extent_of,
    first_weight,
    setting_of,
    stacked_weights,
)
from lobcod_ops.nn.coding_layer import DEFAULT_ITERATIONS, CodingLayer
from lobcod_ops.nn.convolutions import Convs
from lobcod_ops.nn.sharing import Sharing, collapse_repeats, find_sharing, infer_requires_grad
from lobcod_ops.nn.spectral_norm import SpectralNorm

# The norm may be slightly low, and FISTA wants a step of no more than 1 / norm².
_MARGIN = 0.95
_SETTINGS = {
    "threshold": ("threshold", "learn_threshold"),
    "threshold_slope": ("threshold_slope", "learn_threshold"),
    "step_size": ("step", "learn_step_size"),
}
"""For each argument, its attribute in a port and the option that overrides whether it trains."""
_THRESHOLDS = "threshold", "threshold_slope"


class _Portable(CodingLayer):
    @classmethod
    def from_weights(
        cls,
        weight: Weights,
        synthesis: Weights | None = None,
        decoder: Tensor | None = None,
        *,
        stride: Extent = 1,
        padding: Extent | str = 0,
        output_padding: Extent = 0,
        **options: Any,
    ) -> Self:
        """A layer that computes with copies of these weights as they are, each shaped like that of a convolution.

        A list has one weight for each step, and sets `iterations`. `options` are the constructor's, except that the
        threshold is 0 and the step size 1 unless they say otherwise. A number stays fixed, a parameter stays trainable
        or frozen, and one that is given for several steps or roles stays one.
        """
        if options.pop("normalize", False):
            raise ValueError("normalize is True; expected False, since normalising would change the numbers")
        if clashes := options.keys() & {"shared", "tied", "own_decoder"}:
            raise TypeError(f"{min(clashes)} is given; expected none, since it follows from the weights")
        lists = [given for given in (weight, synthesis) if isinstance(given, LISTS)]
        if lists:
            options.setdefault("iterations", max(len(lists[0]) - 1, 0))
        weights: dict[str, Any] = {"weight": weight, "synthesis": synthesis, "decoder": decoder}
        requires_grad = {}
        for name, given in (weights | {name: options.get(name) for name in _SETTINGS}).items():
            if name in weights or _SETTINGS[name][1] not in options:
                requires_grad[name] = infer_requires_grad(given, name)
        options.setdefault("learn_step_size", bool(requires_grad.get("step_size")))
        options.setdefault("learn_threshold", any(_has_tensor(options.get(name)) for name in _THRESHOLDS))
        options.setdefault("threshold", 0.0)
        check_counts(0, iterations=options.setdefault("iterations", DEFAULT_ITERATIONS))
        steps = options["iterations"] + 1
        weights = {name: collapse_repeats(given, steps) for name, given in weights.items() if given is not None}
        options |= {name: collapse_repeats(options[name], steps) for name in _SETTINGS if name in options}
        first = first_weight(weight, cls.axes)
        device, dtype = options.pop("device", None) or first.device, options.pop("dtype", None) or first.dtype
        # Built without values, which spares the random atoms and leaves the random generator alone.
        layer = cls(
            first.shape[1], first.shape[0], first.shape[2:], stride, padding, device="meta", dtype=dtype,
            normalize=False, **options,
        ).to_empty(device=device)  # fmt: skip
        layer.output_padding = extent_of(output_padding, cls.axes, "output_padding", least=0)
        if any(extra >= step for extra, step in zip(layer.output_padding, layer.stride, strict=True)):
            raise ValueError(f"output_padding is {output_padding}; expected less than the stride {layer.stride}")
        layer._reset_settings()
        for name, given in weights.items():
            values = stacked_weights(given, name, first.shape, steps)
            copy = values.detach().to(device, dtype, memory_format=torch.contiguous_format, copy=True)
            setattr(layer, name, nn.Parameter(copy))
        layer._share_weights(weights)
        for name, (attribute, _) in _SETTINGS.items():
            layer._share_entries(attribute, find_sharing({attribute: options.get(name)})[attribute])
        for name, is_trained in requires_grad.items():
            if is_trained is False and (tensor := getattr(layer, _SETTINGS.get(name, [name])[0])) is not None:
                tensor.requires_grad_(False)
        return layer

    def _share_weights(self, weights: dict[str, Any]) -> None:
        sharing = find_sharing(weights)
        last_synthesis = sharing.get("synthesis", sharing["weight"]).sources
        # What the layer uses in the absence of each.
        defaults = {
            "synthesis": sharing["weight"].sources,
            "decoder": last_synthesis[-1] if isinstance(last_synthesis, list) else last_synthesis,
        }
        for name, found in sharing.items():
            if found.sources == defaults.get(name):
                setattr(self, name, None)
            else:
                self._share_entries(name, found)

    def _share_entries(self, name: str, sharing: Sharing) -> None:
        """Drop the rows of a parameter that repeat another's."""
        rows, sources = sharing
        if len(rows) == (len(sources) if isinstance(sources, list) else 1):
            return
        self._sources = (self._sources or {}) | {name: sources}
        stack = getattr(self, name)
        owned = stack.detach()[rows] if rows else None
        setattr(self, name, nn.Parameter(owned) if owned is not None and isinstance(stack, nn.Parameter) else owned)
        if name in self._starts:
            self._starts[name] = self._starts[name][rows]

    @classmethod
    def from_conv(
        cls, conv: Convs, synthesis: Convs | None = None, decoder: nn.Module | None = None, **options: Any
    ) -> Self:
        """`from_weights` for the weights, stride and padding of existing convolutions, or lists of them.

        `conv` analyses the residual; a `ConvTranspose` in its place is the dictionary of a tied layer. Its bias lowers
        the threshold, which needs `shrink="relu"`. `synthesis` and `decoder` go from code to signal.
        """
        arguments, frozen, biases = convolutions.as_weights(conv, synthesis, decoder, cls.axes, options)
        layer = cls.from_weights(**arguments)
        for name in frozen:
            if (weight := getattr(layer, name)) is not None:
                weight.requires_grad_(False)
        layer._copy_biases(biases)
        return layer

    def _copy_biases(self, biases: list[Tensor | None]) -> None:
        """A bias stays a parameter of its own. As a part of the threshold it would take other optimiser steps."""
        distinct = list({id(bias): bias for bias in biases if bias is not None}.values())
        if not distinct:
            return
        requires_grad = bool(infer_requires_grad(distinct, "conv.bias"))
        self.bias = nn.Parameter(torch.stack(distinct).detach().to(self.weight), requires_grad)
        self._starts["bias"] = self.bias.detach().to("cpu", copy=True)
        rows = {id(bias): row for row, bias in enumerate(distinct)}
        self._bias_rows = [rows.get(id(bias)) for bias in biases]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A port of release 0.1.0 stored only `threshold - step_size * bias`."""
        bias, threshold, step = (prefix + name for name in ("bias", "threshold", "step"))
        if self._bias_rows is not None and bias not in state_dict and {threshold, step} <= state_dict.keys():
            if state_dict[threshold].numel() == self.bias.numel() > self.threshold.numel():
                state_dict[bias] = -state_dict[threshold] / state_dict[step].reshape(-1, 1)
                state_dict[threshold] = torch.zeros_like(self.threshold)
            else:
                state_dict[bias] = torch.zeros_like(self.bias)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    @classmethod
    def from_dictionary(cls, weight: Tensor, lam: Tensor | float, **options: Any) -> Self:
        """`from_weights` with the step size and threshold that minimise `½‖x − convT(code, weight)‖² + lam‖code‖₁`.

        The dictionary may have any norm. With enough iterations the code is the one that `lobcod_ops.solve` finds.
        """
        first_weight([weight], cls.axes)
        norm = SpectralNorm(extent_of(options.get("stride", 1), cls.axes, "stride", 1))
        step_size = _MARGIN / float(norm(weight.detach().cpu().double())) ** 2
        threshold = step_size * setting_of(lam, "lam", 1, len(weight))
        return cls.from_weights(weight, threshold=threshold, step_size=step_size, **options)


def _has_tensor(setting: object) -> bool:
    return any(isinstance(entry, Tensor) for entry in (setting if isinstance(setting, LISTS) else [setting]))


class SparseCoding1d(_Portable):
    __doc__ = f"Sparse coding of (batch, channels, length), in place of a `Conv1d`.\n\n    {CodingLayer.__doc__}"
    axes = 1


class SparseCoding2d(_Portable):
    __doc__ = f"Sparse coding of (batch, channels, height, width), in place of a `Conv2d`.\n\n    {CodingLayer.__doc__}"
    axes = 2
