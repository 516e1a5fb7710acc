"""Takes a user's arguments to the kernels, to the operators that tracing sees, or to the reference."""

import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lobcod_ops import reference
from lobcod_ops.autograd import unfold
from lobcod_ops.backends.base import wide_dtype
from lobcod_ops.geometry import Extent, beside, per_axis, spatial_axes
from lobcod_ops.layout import in_memory
from lobcod_ops.modes import is_counting_flops, is_dispatch_mode_active, is_transform_active
from lobcod_ops.program import SETTINGS, Call, is_stack, list_entry_names, program_for, role

MAX_ITERATIONS = 100_000
_ORDINARY = frozenset([Tensor, torch.nn.Parameter])
_NUMBERS = frozenset([float, int])


class Options(NamedTuple):
    """A call's arguments, but for those that may be tensors, as the user gave them."""

    function: str
    strides: Sequence[Extent]
    paddings: Sequence[Extent]
    size: Extent | None
    iterations: int
    shrink: str
    backend: str


def run(given: dict[str, Any], options: tuple[Any, ...], beta: float) -> Sequence[Tensor]:
    """Run a call with these `Options`. The weights come first in `given`, and the outputs first in the result."""
    if torch.compiler.is_compiling() or (usual := _describe_usual(given, options)) is None:
        return _run_unusual(_unbind_stacks(given), Options(*options), beta)
    call, inputs = usual
    return unfold(program_for(call, inputs), beta, inputs)


def describe(given: dict[str, Any], options: Options) -> tuple[Call, list[Tensor]]:
    """Split a call into its settings and its tensors."""
    name, weight = next(iter(given.items()))
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}; expected a tensor")
    inputs = [_tensor(name, value, weight) for name, value in given.items()]
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        inputs = [_autocast(name, tensor, device) for name, tensor in zip(given, inputs, strict=True)]
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return _call(tuple(given), spatial_axes(tuple(weight.shape), name), options, training), inputs


def is_eager(tensor: Tensor) -> bool:
    """Whether no tracer or transform is at work, so that a module may read and remember values."""
    is_traced = torch.compiler.is_compiling() or is_dispatch_mode_active() or is_transform_active()
    return not is_traced and type(tensor) in _ORDINARY


def _describe_usual(given: dict[str, Any], options: tuple[Any, ...]) -> tuple[Call, list[Tensor]] | None:
    """`describe` in a few microseconds, for a plain eager call on the kernels. None for any other."""
    if options[-1] == "reference" or torch._C._is_any_autocast_enabled():
        return None
    if is_dispatch_mode_active() or is_transform_active():
        return None
    inputs: list[Tensor] = []
    training = False
    for name, value in given.items():
        if type(value) in _ORDINARY and not (value.is_neg() or value._is_zerotensor()):
            training = training or value.requires_grad
        elif type(value) in _NUMBERS and name.startswith(SETTINGS):
            value = _number(value, inputs[0].dtype)
        else:
            return None
        inputs.append(value)
    names = tuple(given)
    axes = inputs[0].dim() - 2 - is_stack(names[0])
    if axes not in (1, 2):
        return None
    try:
        call = _remembered_call(names, axes, training and torch.is_grad_enabled(), *options)
    except (TypeError, ValueError):  # A list cannot be remembered, and `describe` finds the first fault.
        return None
    return call, inputs


@functools.lru_cache(maxsize=1024, typed=True)
def _remembered_call(names: tuple[str, ...], axes: int, training: bool, *options: Any) -> Call:
    return _call(names, axes, Options(*options), training)


@functools.lru_cache(maxsize=256)
def _number(value: float, weight_dtype: torch.dtype) -> Tensor:
    """A number stays on the host, which spares a GPU a launch."""
    with torch.inference_mode(False):  # Or a later call could not save it.
        return torch.scalar_tensor(value, dtype=wide_dtype(weight_dtype), device="cpu")


def _call(names: tuple[str, ...], axes: int, options: Options, training: bool) -> Call:
    def spelled_out(extents: Sequence[Extent], argument: str) -> tuple[int, ...]:
        return tuple([n for j, each in enumerate(extents) for n in per_axis(each, axes, beside(names[j], argument))])

    return Call(
        options.function,
        " ".join(names),
        spelled_out(options.strides, "stride"),
        spelled_out(options.paddings, "padding"),
        () if options.size is None else per_axis(options.size, axes, "size"),
        count_iterations(options.iterations),
        options.shrink,
        options.backend,
        training,
    )


def count_iterations(iterations: int) -> int:
    if not isinstance(iterations, int | Integral):
        raise TypeError(f"iterations is {iterations!r}; expected an int")
    if iterations < 0:
        raise ValueError(f"iterations is {iterations}; expected at least 0")
    if iterations > MAX_ITERATIONS:
        raise ValueError(f"iterations is {iterations}; expected at most {MAX_ITERATIONS}")
    return int(iterations)


def _unbind_stacks(given: dict[str, Any]) -> dict[str, Any]:
    """Traced calls take lists, so that exported programs hold only those."""
    unbound: dict[str, Any] = {}
    for name, value in given.items():
        unbound |= (
            dict(zip(list_entry_names(name, len(value)), value.unbind(), strict=True))
            if is_stack(name)
            else {name: value}
        )
    return unbound


def _run_unusual(given: dict[str, Any], options: Options, beta: float) -> Sequence[Tensor]:
    number = beta
    if _varies(beta):  # As under a schedule. An operator's float is compiled in, so this one travels as a tensor.
        given, number = given | {"beta": beta * torch.ones((), dtype=torch.float64, device="cpu")}, 0.0
    call, inputs = describe(given, options)
    is_compiling = torch.compiler.is_compiling()
    if call.backend == "reference" or is_transform_active() or (not is_compiling and is_counting_flops()):
        if not is_compiling:
            program_for(call, inputs)  # For its checks.
        return run_reference(dict(zip(given, inputs, strict=True)), options, beta)
    if is_compiling or is_dispatch_mode_active() or not all(type(tensor) in _ORDINARY for tensor in inputs):
        return list(torch.ops.lobcod.unfold(inputs, float(number), *call))
    return unfold(program_for(call, inputs), float(number), [in_memory(tensor) for tensor in inputs])


def run_reference(tensors: dict[str, Tensor], options: Options, beta: float) -> list[Tensor]:
    """Compute a call's outputs with PyTorch's operators alone."""
    tensors = _unbind_stacks(tensors)
    weight = next(iter(tensors.values()))
    named: dict[str, Any] = {}
    for name, tensor in tensors.items():
        stem, is_entry, _ = name.partition("[")
        named[stem] = [*named.get(stem, []), tensor.to(weight.dtype)] if is_entry else tensor.to(weight.dtype)

    function, strides, paddings, size, iterations, shrink, _ = options
    layer: dict[str, Any] = {"stride": strides[0], "padding": paddings[0]}
    if function == "synthesize":
        results = [reference.synthesize(**named, **layer, size=size)]
    elif function == "step":
        named = {"x": None, "code": None} | named
        results = [reference.step(**named, **layer, shrink=shrink, size=size)]
    elif function.startswith("encode"):
        momentum = function == "encode_with_momentum"
        results = [reference.encode(**named, **layer, iterations=iterations, shrink=shrink, momentum=momentum)]
    else:
        named["beta"] = beta
        results = reference.ml_lobcod(**named, strides=strides, paddings=paddings, iterations=iterations, shrink=shrink)
    channels = 1 - weight.dim()
    return [result.movedim(channels, -1).contiguous().movedim(-1, channels) for result in results]


def _tensor(name: str, value: Any, weight: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if role(name) not in SETTINGS:
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number or a tensor")
    dtype, device = wide_dtype(weight.dtype), weight.device if torch.compiler.is_compiling() else "cpu"
    if _varies(value):  # The compiler keeps a product symbolic, but would make a graph for each value of a constant.
        return torch.mul(torch.ones((), dtype=dtype, device=device), value)  # type: ignore[arg-type]
    return torch.scalar_tensor(float(value), dtype=dtype, device=device)


def _varies(number: Any) -> bool:
    """Whether `torch.compile` has seen a number change, and traces it as a symbol."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import.

    return isinstance(number, float | int) and not has_static_value(number)


def _autocast(name: str, tensor: Tensor, device: str) -> Tensor:
    """Cast as `Conv2d` would. Thresholds and step sizes keep their precision."""
    if role(name) in SETTINGS or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))
