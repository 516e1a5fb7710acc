"""Compiles and launches kernels.

Triton's own launch inspects every argument on every call and compiles again when a size becomes 1 or a multiple
of 16. Here a kernel is compiled once for its constants, and a launch goes straight to the binary.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from lobcod_ops.backends.triton.binary_cache import load_or_compile
from lobcod_ops.backends.triton.kernels.control import INTERPRETED

ALIGNMENT = 16
_POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
# Users' tensors that are read as they lie. Every other pointer is a multiple of ALIGNMENT.
_UNALIGNED = ("weight", "field", "step_size")
# A thread then stores as many float16 values as float32 values, and the two stores share a register layout.
_ALIGNMENT_HINTS = {"half_out": ALIGNMENT // 2}


class Card(NamedTuple):
    """What planning and compiling need to know of a GPU."""

    capability: int
    processors: int
    shared_memory: int
    """The bytes that one block may have."""


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(capability=80, processors=4, shared_memory=99 * 1024)  # For the interpreter.
    card: Any = torch.cuda.get_device_properties(device)
    return Card(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


class Variant(NamedTuple):
    """A kernel with all that fixes its binary. Its parameters are its arguments, `constants`, then OVERLAP."""

    kernel: Any
    constants: tuple[Any, ...]
    dtypes: tuple[torch.dtype, ...]
    warps: int
    stages: int


_binaries: dict[tuple[Any, ...], Any] = {}


def launch(variant: Variant, device: torch.device, grid: tuple[int, int, int], *arguments: Any) -> None:
    """Run a kernel on the current stream of `device`, which is the current device."""
    if INTERPRETED:
        variant.kernel[grid](*arguments, *variant.constants, False)
        return
    key = (id(variant.kernel), variant[1:], device)
    if key not in _binaries:
        _binaries[key] = build(variant, card_of(device), arguments)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    _binaries[key][grid](*arguments, *variant.constants, None, stream=stream)


def align_tensor(tensor: Tensor) -> Tensor:
    """Kernels load 16 bytes at a time, which a slice of a user's tensor may not allow."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def build(variant: Variant, card: Card, arguments: tuple[Any, ...]) -> Any:
    """Compile a kernel for arguments of these types. This needs no GPU."""
    names, overlap = variant.kernel.arg_names, card.capability >= 90
    hints: dict[tuple[int, ...], Any] = {}

    def type_of(value: Any, name: str, path: tuple[int, ...]) -> Any:
        if isinstance(value, Tensor):
            if name not in _UNALIGNED:
                hints[path] = [["tt.divisibility", _ALIGNMENT_HINTS.get(name, ALIGNMENT)]]
            return _POINTERS[value.dtype]
        if isinstance(value, TensorDescriptor):
            return mangle_type(value)
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", [name] * len(value))
            types = [type_of(item, fields[i], (*path, i)) for i, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        return "fp32" if isinstance(value, float) else "i32"

    # Triton takes the fields of a constant tuple for constants only if they are marked one by one.
    values = [type(c)(*map(tl.constexpr, c)) if isinstance(c, tuple) else c for c in (*variant.constants, overlap)]
    constants = dict(zip(names[len(arguments) :], values, strict=True))
    signature = {names[i]: type_of(value, names[i], (i,)) for i, value in enumerate(arguments)}
    source = ASTSource(variant.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, hints)
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "launch_pdl": overlap,
        "enable_fp_fusion": True,
    }
    return load_or_compile(source, GPUTarget("cuda", card.capability, 32), options)
