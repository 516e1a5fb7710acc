"""The C++ kernels of csrc/cpu, for float32 tensors on the CPU. docs/cpu.md says how they work."""

import functools
import operator
import os
from typing import Any, ClassVar

import torch
from torch import Tensor

from lobcod_ops.backends import native
from lobcod_ops.backends.base import SHRINK_CODES, Correlation, Epilogue, Kernels
from lobcod_ops.geometry import Geometry, Shape
from lobcod_ops.tape import Caller

_cpu = native.load("cpu")

INSTRUCTION_SETS: tuple[str, ...] = tuple(_cpu.instruction_sets())
"""Those that this processor can run, fastest first."""
POLICIES = ("auto", "direct", "sparse", "tiles", "unfolded", "strips")

# The values of `Finish` in csrc/cpu/layer.h that follow the shrinks.
_MASK, _GATE, _SPLIT_GATE = 4, 5, 6
_NO_TERM = (0.0, None)
# The kernels copy all the pixels from one needle to the next, which is a waste if the atoms cover few of them.
_MOST_VALUES_PER_STRIDE = 1 << 16


def instruction_set() -> str:
    """The build of the kernels that runs: the one that LOBCOD_CPU_ISA names, or else the fastest."""
    name = os.environ.get("LOBCOD_CPU_ISA") or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise ValueError(
            f"LOBCOD_CPU_ISA is {name!r}; expected one that this processor can run: {', '.join(INSTRUCTION_SETS)}"
        )
    return name


class CpuKernels(Kernels):
    """Functions on tensors go through `call`, so that a tape can record it and leave out the rest."""

    name = "cpu"
    sums_by_sample = True
    policy: ClassVar[str] = "auto"
    """One of `POLICIES`. The others let tests force an algorithm, and all threads, on a small input."""

    def __init__(
        self, geometry: Geometry, dtype: torch.dtype, device: torch.device, call: Caller = operator.call
    ) -> None:
        super().__init__(geometry, dtype, device)
        self._call = call
        self._threads = torch.get_num_threads()
        self._layer = _plan(geometry, instruction_set(), self._threads, self.policy)
        self._weights: dict[int, tuple[Any, Tensor]] = {}

    @classmethod
    def through(cls, call: Caller, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Kernels:
        return cls(geometry, dtype, device, call)

    @staticmethod
    def settings() -> tuple[int, str | None, str]:
        return torch.get_num_threads(), os.environ.get("LOBCOD_CPU_ISA"), CpuKernels.policy

    @staticmethod
    def refusal(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it takes CPU tensors, and these are on {device}"
        if dtype != torch.float32:
            return f"it takes torch.float32 tensors, and these are {dtype}"
        values_per_stride = geometry.channels * geometry.stride[0] * geometry.stride[1]
        if values_per_stride > max(_MOST_VALUES_PER_STRIDE, 4 * geometry.patch):
            return f"the stride {geometry.stride} is too large beside the kernel {geometry.kernel}"
        return None

    def analysis(self, signal: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        shape = self.geometry.code_shape
        code = self.empty(shape)
        self._call(self._layer.analysis, signal, self._packed(weight), self._fields(epilogue, code, shape))
        return code

    def synthesis(self, code: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        shape = self.geometry.signal_shape
        signal = self.empty(shape)
        self._call(self._layer.synthesis, code, self._packed(weight), self._fields(epilogue, signal, shape))
        return signal

    def step(
        self,
        code: Tensor,
        synthesis: Tensor,
        to_residual: Epilogue,
        weight: Tensor,
        to_code: Epilogue,
        keep: bool,
        in_place: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        g = self.geometry
        result = code if in_place else self.empty(g.code_shape)
        residual = self.empty(g.signal_shape) if keep else None
        first = self._packed(synthesis), self._fields(to_residual, residual, g.signal_shape)
        self._call(self._layer.step, code, *first, self._packed(weight), self._fields(to_code, result, g.code_shape))
        return result, residual

    def step_over(self, code: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return self.step(code, *arguments, in_place=True)  # type: ignore[misc]

    def correlation(self) -> Correlation:
        return CpuCorrelation(self._call, self._call(self._layer.correlation), self.geometry.weight_shape)

    def pointwise(self, epilogue: Epilogue, shape: Shape) -> Tensor:
        result = self.empty(shape)
        self._call(self._layer.pointwise, shape, self._fields(epilogue, result, shape))
        return result

    def empty(self, shape: Shape) -> Tensor:
        _, channels, height, width = shape
        result: Tensor = self._call(_empty, shape, (height * width * channels, 1, width * channels, channels))
        return result

    def _packed(self, weight: Tensor) -> Any:
        """The kernels' handle on a weight, under which they keep its packed forms."""
        if id(weight) not in self._weights:  # The weight is held, so that the id stays its own.
            self._weights[id(weight)] = self._call(self._layer.weight, weight.contiguous()), weight
        return self._weights[id(weight)][0]

    def _fields(self, epilogue: Epilogue, out: Tensor | None, shape: Shape) -> tuple[object, ...]:
        """An epilogue as `EpilogueFields` in csrc/cpu/bindings.cpp."""
        gain, step_size, terms, operand, shrink, gate = epilogue
        first, second = (*terms, _NO_TERM, _NO_TERM)[:2]
        finish, gate_code, sums = 0 if operand is None else _MASK, None, None
        samples = shape[0] if gate is not None and gate.by_sample else 1
        if shrink is not None:
            finish, operand = SHRINK_CODES[shrink.kind], shrink.threshold
        elif gate is not None:
            finish, gate_code = _GATE, gate.code
            if gate.shrink.kind == "soft_split":
                finish, operand = _SPLIT_GATE, gate.shrink.threshold
            if gate.threshold_grads is not None:
                sums = self._call(_zeros, self._threads, samples * shape[1])
                gate.threshold_grads.append(sums)
        return out, gain, step_size, *first, *second, finish, operand, gate_code, sums, samples


class CpuCorrelation(Correlation):
    def __init__(self, call: Caller, sums: Any, weight_shape: Shape) -> None:
        self._call = call
        self._sums = sums
        self._weight_shape = weight_shape

    def add(self, signal: Tensor, code: Tensor, gain: float) -> None:
        self._sums.add(signal, code, gain)

    def total(self) -> Tensor:
        _, channels, height, width = self._weight_shape
        total: Tensor = self._call(_empty, self._weight_shape, (channels * height * width, height * width, width, 1))
        self._sums.total(total)
        return total


_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": torch.device("cpu")}
_empty = functools.partial(torch.empty_strided, **_FLOATS)
_zeros = functools.partial(torch.zeros, **_FLOATS)


@functools.lru_cache(maxsize=256)
def _plan(geometry: Geometry, instruction_set: str, threads: int, policy: str) -> Any:
    return _cpu.Layer(geometry, instruction_set, threads, POLICIES.index(policy))
