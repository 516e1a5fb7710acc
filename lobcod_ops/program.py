"""A call as a checked list of nodes over named values, which the forward and the backward both walk."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lobcod_ops import backends
from lobcod_ops.backends.base import SHRINK_CODES
from lobcod_ops.geometry import (
    Geometry,
    Shape,
    check_broadcasts,
    check_equal,
    check_layer,
    check_threshold_is_unambiguous,
    fit,
    signal_of,
)
from lobcod_ops.nodes import Blend, Extrapolation, Node, Step
from lobcod_ops.reference import fista_momenta
from lobcod_ops.tape import Replay

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
SETTINGS = ("threshold", "step_size", "beta")
"""The arguments that may be plain numbers. As tensors they keep a dtype of their own."""
_MAX_RECORDED_ITERATIONS = 1000
STACK_SUFFIX = "[:]"
"""Marks an argument whose first axis is the step: "weight[:]" holds "weight[0]", "weight[1]" and so on."""


class Call(NamedTuple):
    """All of a call but its tensors, flat enough to be the arguments of a `torch.library` operator."""

    function: str
    names: str
    """The tensors' names, in order, with spaces between them. "weights[1]" is a layer's, and "weight[1]" a step's."""
    strides: tuple[int, ...]
    """Layer after layer, one for each spatial axis; `paddings` likewise."""
    paddings: tuple[int, ...]
    size: tuple[int, ...]
    iterations: int
    shrink: str
    backend: str
    training: bool


class Signature(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout


Signatures = Sequence[tuple[Sequence[int], torch.dtype, torch.device, torch.layout]]


def signatures(tensors: Sequence[Tensor]) -> Signatures:
    return tuple([(t.shape, t.dtype, t.device, t.layout) for t in tensors])


def program_for(call: Call, tensors: Sequence[Tensor]) -> "Program":
    """The checked program, remembered so that a repeated call pays for no checks."""
    return (_remembered_long if is_long(call) else _remembered)(call, signatures(tensors))


def is_long(call: Call) -> bool:
    """A long program takes megabytes, and recording it would take far more, so it is interpreted and seldom kept."""
    return call.iterations > _MAX_RECORDED_ITERATIONS


class Program:
    """Checks a call's arguments, and lays out its nodes."""

    def __init__(self, call: Call, signatures: Signatures) -> None:
        self.call = call
        self.arguments = {
            name: Signature(tuple(shape), dtype, device, layout)
            for name, (shape, dtype, device, layout) in zip(call.names.split(), signatures, strict=True)
        }
        self.stacks = {name: list_entry_names(name, call.iterations + 1) for name in self.arguments if is_stack(name)}
        self.inputs = {
            entry: signature._replace(shape=signature.shape[1:]) if name in self.stacks else signature
            for name, signature in self.arguments.items()
            for entry in self.stacks.get(name, [name])
        }
        """The arguments, with each stack replaced by its entries."""
        first = next(iter(self.inputs))
        self.weights = [name for name in self.inputs if name.startswith("weights")] or [first]
        """One weight of each layer."""
        _, self.dtype, self.device, _ = self.inputs[first]
        self.on_gpu = self.device.type == "cuda"
        self.axes = len(call.strides) // len(self.weights)
        self._check_settings()
        self._check_types()

        is_batched = len(self.inputs["x" if "x" in self.inputs else "code"].shape) > self.axes + 1
        self.added_axes = (0,) * (not is_batched) + (2,) * (self.axes == 1)
        """The axes that back ends see in a signal or a code, and the caller does not."""
        self.views: dict[str, Shape] = {"beta": ()}
        """The shape in which back ends see each input: 4-D or 0-D."""
        self.layers: list[Geometry] = []
        for weight in self.weights:
            self.layers.append(self._fit_layer(weight))

        self.nodes: list[Node] = []
        self.shapes: dict[str, Shape] = {}
        """The 4-D shape of each value that the program makes."""
        self.repeated: set[str] = set()
        """The values that the backward makes again, since that costs little and saving them costs much."""
        self.outputs = self._lay_out()
        made = [name for name in self.shapes if name not in self.outputs]
        self.saved = [name for name in made if name not in self.repeated] if call.training else []
        self.first_reader = {name: node for node in reversed(self.nodes) for name in node.reads if name}
        self.last_reader = {name: node for node in self.nodes for name in node.reads if name}
        self.scratch = set(made).difference(self.saved)
        """The values that the forward may overwrite once they have been read."""
        shrunk = {node.out for node in self.nodes if isinstance(node, Step) and call.shrink != "none"}
        self.is_read_again = [
            name in shrunk or name in self.first_reader or name not in self.outputs
            for name in self.outputs + self.saved
        ]
        """Whether the backward needs each result of the forward. The caller may change the others in place."""
        kept = itertools.compress(self.outputs + self.saved, self.is_read_again)
        self.kept = {
            name: self._outer(self.shapes[name]) if name in self.outputs else self.shapes[name] for name in kept
        }
        """Those results, with the shapes in which the forward returns them."""
        self.saved_signatures = (
            *self.arguments.values(),
            *[Signature(shape, self.dtype, self.device, torch.strided) for shape in self.kept.values()],
        )
        self.seen: set[Hashable] = set()
        self.replays: dict[Hashable, tuple[Hashable, Replay]] = {}
        """The passes that have run, and those that have been recorded, by their settings."""
        self.loops: dict[Hashable, Any] = {}
        """What `select_loop` decided, by the settings."""
        self.read_settings = backends.settings_of(self.device)

    def _outer(self, shape: Shape) -> Shape:
        """A 4-D shape as the caller sees it."""
        return tuple([n for axis, n in enumerate(shape) if axis not in self.added_axes])

    def _inner(self, shape: Shape) -> Shape:
        full = (1,) * (self.axes + 2 - len(shape)) + shape
        return full if self.axes == 2 else (*full[:2], 1, full[2])

    def _check_settings(self) -> None:
        call = self.call
        if call.shrink not in SHRINK_CODES:
            raise ValueError(f"shrink is {call.shrink!r}; expected one of {', '.join(map(repr, SHRINK_CODES))}")
        if call.backend not in backends.NAMES:
            raise ValueError(f"backend is {call.backend!r}; expected one of {', '.join(map(repr, backends.NAMES))}")
        if "x" not in self.inputs and "code" not in self.inputs:
            raise ValueError("x and code are both None; expected at least one of them")

    def _check_types(self) -> None:
        first = self.weights[0]
        if self.dtype not in FLOATS:
            raise TypeError(f"{first} has dtype {self.dtype}; expected float32, float64, float16 or bfloat16")
        for name, (shape, dtype, device, layout) in self.inputs.items():
            is_setting = role(name) in SETTINGS
            if layout != torch.strided:
                raise TypeError(f"{name} has layout {layout}; expected a dense tensor")
            if device != self.device and not (is_setting and not shape and device.type == "cpu"):
                raise ValueError(f"{name} is on {device}; expected {self.device}, where {first} is")
            if dtype.is_complex or (dtype != self.dtype and not is_setting and name != "mask"):
                raise TypeError(f"{name} has dtype {dtype}; expected {self.dtype}, the dtype of {first}")

    def _fit_layer(self, weight: str) -> Geometry:
        """Check the shapes of the next layer's tensors, and note their views."""
        index, shapes = len(self.layers), {name: signature.shape for name, signature in self.inputs.items()}
        own = slice(index * self.axes, (index + 1) * self.axes)
        stride, padding, size = self.call.strides[own], self.call.paddings[own], self.call.size
        check_layer(shapes[weight], stride, padding, weight)
        if self.layers:
            signal, signal_name = self._outer(self.layers[-1].code_shape), f"the code of {self.weights[index - 1]}"
        elif "x" in shapes:
            signal, signal_name = shapes["x"], "x"
            if size and size != signal[-self.axes :]:
                raise ValueError(f"size is {size}; expected {signal[-self.axes :]}, the size of x")
        else:
            signal, signal_name = signal_of(shapes["code"], shapes[weight], size, stride, padding), "the signal"
        geometry = fit(signal, shapes[weight], stride, padding, signal_name, weight)
        code = self._outer(geometry.code_shape)

        exact = {"x": signal, "code": code, "weight": shapes[weight], "synthesis": shapes[weight], "step_size": ()}
        broadcast = {"threshold": code, "base": code, "mask": signal}
        for name, shape in shapes.items():
            if name in self.views or (weight.startswith("weights") and not name.endswith(("x", f"[{index}]"))):
                continue
            if role(name) == "threshold" and len(shape) == 1:
                if shape[0] not in (1, geometry.atoms):
                    raise ValueError(f"{name} has shape {shape}; expected ({geometry.atoms},), one value for each atom")
                shape += (1,) * self.axes
            elif role(name) == "threshold":
                check_threshold_is_unambiguous(shape, code, self.axes, name)
            elif role(name) == "step_size" and math.prod(shape) == 1:
                shape = ()
            if role(name) in exact:
                check_equal(shape, exact[role(name)], name)
            else:
                check_broadcasts(shape, broadcast[role(name)], name)
            self.views[name] = self._inner(shape) if shape else ()
        return geometry

    def _lay_out(self) -> list[str]:
        """Fill `nodes`, and return the names of the results."""
        x, code, base = (name if name in self.inputs else None for name in ("x", "code", "base"))
        if self.call.function == "synthesize":
            return [self._blend(0, None, "code")]
        if self.call.function.endswith("ml_lobcod"):
            return self._lay_out_stack()

        codes = [self._step(0, 0, x, code, base)]
        for turn, momentum in enumerate(fista_momenta(self.call.iterations), start=1):
            start = codes[-1]
            if momentum and self.call.function == "encode_with_momentum":
                start = self._make("extrapolation", self.layers[0].code_shape)
                self.nodes.append(Extrapolation(start, 0, codes[-1], codes[-2], momentum))
                self.repeated.add(start)
            codes.append(self._step(0, turn, x, start))
        return codes[-1:]

    def _lay_out_stack(self) -> list[str]:
        call, depth = self.call, len(self.layers)
        codes = [self._step(0, 0, "x", None)]
        for j in range(1, depth):
            codes.append(self._step(j, 0, codes[j - 1], None))
        if call.function == "blended_ml_lobcod" and depth > 1:
            if not self.on_gpu and _is_thin(self.layers[0]):
                self.repeated.add(codes[0])
            for j in range(depth - 1, 0, -1):
                codes[j - 1] = self._blend(j, codes[j - 1], codes[j])

        # Sweep by sweep holds the fewest codes. Training holds them all anyway and goes layer by layer, so that
        # the last kernel to add to a code's gradient is the next step of its own layer, which can gate it.
        order = [(sweep, j) for sweep in range(1, call.iterations + 1) for j in range(depth)]
        history = [[code] for code in codes]
        for sweep, j in sorted(order, key=lambda at: at[1]) if call.training else order:
            history[j].append(self._step(j, sweep, history[j - 1][sweep] if j else "x", history[j][-1]))
        return [codes[-1] for codes in history]

    def _step(self, layer: int, turn: int, x: str | None, code: str | None, base: str | None = None) -> str:
        def own(role: str) -> str | None:
            """The input that plays a role in this step."""
            return next((name for name in (role, f"{role}[{turn}]", f"{role}s[{layer}]") if name in self.inputs), None)

        geometry = self.layers[layer]
        out, residual = self._make("code", geometry.code_shape), None
        # Saving a residual spares the backward one synthesis.
        if code and self.call.training and (self.on_gpu or _is_thin(geometry)):
            residual = self._make("residual", geometry.signal_shape)
        weight, threshold, step_size = own("weight"), own("threshold"), own("step_size")
        assert weight and threshold and step_size
        parameters = weight, own("synthesis") or weight, threshold, step_size
        self.nodes.append(Step(out, layer, x, code, base or code, own("mask"), *parameters, residual))
        return out

    def _blend(self, layer: int, x: str | None, code: str) -> str:
        out = self._make("blend", self.layers[layer].signal_shape)
        self.nodes.append(Blend(out, layer, x, code, self.weights[layer]))
        return out

    def _make(self, kind: str, shape: Shape) -> str:
        name = f"{kind} {len(self.nodes)}"
        self.shapes[name] = shape
        return name


_remembered = functools.lru_cache(maxsize=1024)(Program)
_remembered_long = functools.lru_cache(maxsize=4)(Program)


def role(name: str) -> str:
    """What an argument is, whichever layer or step it belongs to: "weight" for "weights[2]" and "weight[2]"."""
    stem = name.partition("[")[0]
    return stem if stem == "synthesis" else stem.removesuffix("s")


def is_stack(name: str) -> bool:
    return name.endswith(STACK_SUFFIX)


def list_entry_names(stack_name: str, step_count: int) -> list[str]:
    return [f"{role(stack_name)}[{step}]" for step in range(step_count)]


def _is_thin(geometry: Geometry) -> bool:
    """Whether a layer's signal is at most half the size of its code."""
    return 2 * geometry.channels * geometry.stride[0] * geometry.stride[1] <= geometry.atoms
