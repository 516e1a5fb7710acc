"""The CUDA kernels of csrc/cuda, for thin layers: a step, or its backward, is one launch."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.backends import cuda_plan, native
from lobcod_ops.backends.base import (
    SHRINK_CODES,
    Correlation,
    Epilogue,
    Kernels,
    QueuedCorrelation,
    broadcast_strides,
    tf32_allowed,
)
from lobcod_ops.backends.cuda_plan import MAX_INDEX, Card, Phases, Precision
from lobcod_ops.geometry import Geometry, Shape

_native = native.load("cuda")

MAX_CHANNELS = 4

# The arguments of `_native`, in the order of csrc/cuda/launches.h.
_Broadcast = tuple[int, float, int, int, int, int]
_Term = tuple[int, float]
_PackedEpilogue = tuple[int, float, _Broadcast, _Term, _Term, _Broadcast, int, int, int]
_ONE: _Broadcast = (0, 1.0, 0, 0, 0, 0)
_NO_TERM: _Term = (0, 1.0)


class CudaKernels(Kernels):
    name = "cuda"

    def __init__(self, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(geometry, dtype, device)
        self.card = _card(device)
        self.precision = _precision()
        self._dense_weights: dict[int, tuple[Tensor, Tensor]] = {}
        self._copies: list[Tensor] = []
        """Aligned copies of codes, held until the launch that reads them is queued."""

    @staticmethod
    def refusal(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
        if dtype != torch.float32:
            return f"it takes float32 tensors, not {dtype}"
        return _device_refusal(device) or _layer_refusal(geometry, _precision(), _card(device))

    def step(
        self, code: Tensor, synthesis: Tensor, to_residual: Epilogue, weight: Tensor, to_code: Epilogue, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        new_code = self.empty(self.geometry.code_shape)
        residual = self.empty(self.geometry.signal_shape) if keep else None
        self._launch(
            self.geometry, cuda_plan.STEP, (code, synthesis), (to_residual, residual), weight, (to_code, new_code)
        )
        return new_code, residual

    def analysis(self, signal: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        code = self.empty(self.geometry.code_shape)
        as_it_is = Epilogue(terms=((1.0, signal),))
        self._launch(self.geometry, cuda_plan.ANALYSIS, None, (as_it_is, None), weight, (epilogue, code))
        return code

    def synthesis(self, code: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        signal = self.empty(self.geometry.signal_shape)
        self._launch(self.geometry, cuda_plan.SYNTHESIS, (code, weight), (epilogue, signal), None, None)
        # Only a thin layer on top of another gates a signal, which is too rare to earn a place in the kernel.
        gated = Epilogue(terms=((1.0, signal),), gate=epilogue.gate)
        return self.pointwise(gated, self.geometry.signal_shape) if epilogue.gate else signal

    def pointwise(self, epilogue: Epilogue, shape: Shape) -> Tensor:
        g, result = self.geometry, self.empty(shape)
        epilogue = epilogue._replace(gain=0.0, step_size=None)
        if shape == g.signal_shape and not epilogue.gate:
            self._launch(g, cuda_plan.SIGNAL_EPILOGUE, None, (epilogue, result), None, None)
        else:
            size = shape[2], shape[3]
            as_code = Geometry(g.batch, 1, shape[1], size, size, (1, 1), (1, 1), (0, 0))
            self._launch(as_code, cuda_plan.CODE_EPILOGUE, None, None, None, (epilogue, result))
        return result

    def correlation(self) -> Correlation:
        return CudaCorrelation(self)

    def empty(self, shape: Shape) -> Tensor:
        """With its storage padded to whole quads, so that the next launch reads it where it is."""
        count = math.prod(shape)
        if count % 4 == 0:
            return super().empty(shape)
        return super().empty((count + -count % 4, 1, 1, 1)).resize_(shape, memory_format=torch.channels_last)

    def _launch(
        self,
        geometry: Geometry,
        phases: Phases,
        source: tuple[Tensor, Tensor] | None,
        to_signal: tuple[Epilogue, Tensor | None] | None,
        weight: Tensor | None,
        to_code: tuple[Epilogue, Tensor] | None,
    ) -> None:
        """Run the step kernel. `source` is a code and its atoms, and each epilogue comes with room for its result."""
        plan = cuda_plan.step_plan(geometry, phases, self.precision, self.card)
        if plan is None:
            raise RuntimeError(f"the cuda back end has no tile for {geometry}")
        _native.step(
            plan.packed,
            self._aligned(source[0]) if source else 0,
            self._dense(source[1]) if source else 0,
            to_signal and _pack_to_signal(*to_signal),
            0 if weight is None else self._dense(weight),
            to_code and self._pack_to_code(*to_code, plan.partial_sums),
            self.precision.exact,
            _stream(self.device),
        )
        self._copies.clear()

    def _pack_to_code(self, epilogue: Epilogue, out: Tensor, partial_sums: Shape) -> _PackedEpilogue:
        gain, step_size, terms, _, shrink, gate = epilogue
        first, second, *_ = *[(self._aligned(term), factor) for factor, term in terms], _NO_TERM, _NO_TERM
        gate_code = sums = 0
        if gate:
            shrink, gate_code = gate.shrink, self._aligned(gate.code)
            if gate.threshold_grads is not None:
                gate.threshold_grads.append(out.new_empty(partial_sums))
                sums = gate.threshold_grads[-1].data_ptr()
        threshold, kind = (_broadcast(shrink.threshold), SHRINK_CODES[shrink.kind]) if shrink else (_ONE, 0)
        return out.data_ptr(), gain, _broadcast(step_size), first, second, threshold, kind, gate_code, sums

    def _aligned(self, code: Tensor) -> int:
        """The address of a code that can be read in whole, aligned quads of floats, as a user's tensor may not."""
        address, spare = code.data_ptr(), -code.numel() % 4
        has_room = not spare or code.untyped_storage().nbytes() >= 4 * (code.storage_offset() + code.numel() + spare)
        if address % 16 == 0 and has_room:
            return address
        self._copies.append(self.empty(code.shape).copy_(code))
        return self._copies[-1].data_ptr()

    def _dense(self, weight: Tensor) -> int:
        if id(weight) not in self._dense_weights:
            self._dense_weights[id(weight)] = weight, weight.contiguous()
        return self._dense_weights[id(weight)][1].data_ptr()


class CudaCorrelation(QueuedCorrelation):
    def __init__(self, kernels: CudaKernels) -> None:
        super().__init__(_native.MAX_PAIRS)
        self.kernels = kernels
        self.sums: Tensor | None = None

    def total(self) -> Tensor:
        self.flush()
        assert self.sums is not None
        g = self.kernels.geometry
        return self.sums.sum(0)[: g.atoms, : g.patch].view(g.weight_shape)

    def launch(self, pairs: list[tuple[Tensor, Tensor, float]]) -> None:
        k = self.kernels
        plan = cuda_plan.corr_plan(k.geometry, k.precision, k.card)
        accumulate = self.sums is not None
        if self.sums is None:
            self.sums = pairs[0][0].new_empty(plan.partial_sums)
        addresses = [(signal.data_ptr(), code.data_ptr(), gain) for signal, code, gain in pairs]
        _native.corr(plan.packed, addresses, self.sums.data_ptr(), accumulate, k.precision.exact, _stream(k.device))


def _pack_to_signal(epilogue: Epilogue, out: Tensor | None) -> _PackedEpilogue:
    first, second, *_ = *[(term.data_ptr(), factor) for factor, term in epilogue.terms], _NO_TERM, _NO_TERM
    address = 0 if out is None else out.data_ptr()
    return address, epilogue.gain, _broadcast(epilogue.step_size), first, second, _broadcast(epilogue.mask), 0, 0, 0


def _broadcast(tensor: Tensor | None) -> _Broadcast:
    if tensor is None:
        return _ONE
    if tensor.dim() == 0:
        return (0, tensor.item(), 0, 0, 0, 0) if _is_on_host(tensor) else (tensor.data_ptr(), 0.0, 0, 0, 0, 0)
    sample, channel, row, column = broadcast_strides(tensor)
    return tensor.data_ptr(), 0.0, sample, channel, row, column


def _precision() -> Precision:
    return cuda_plan.TF32 if tf32_allowed() else cuda_plan.EXACT


@functools.lru_cache(maxsize=1024)
def _layer_refusal(g: Geometry, precision: Precision, card: Card) -> str | None:
    if g.channels > MAX_CHANNELS:
        return f"it takes thin layers, of at most {MAX_CHANNELS} channels, and this one has {g.channels}"
    # `corr` counts from the first of the samples that 32 needles lie in.
    samples = math.ceil(32 / math.prod(g.code_size))
    padded_sample = g.channels * math.prod(n + 2 * p for n, p in zip(g.size, g.padding, strict=True))
    if max(g.needles, samples * padded_sample, g.atoms * g.patch) >= MAX_INDEX:
        return "it has too many needles, too many weights or too large a sample for 32-bit indices"
    if cuda_plan.step_plan(g, cuda_plan.STEP, precision, card) is None:
        return (
            f"a tile of {g.atoms} atoms with kernel {g.kernel} and stride {g.stride} does not fit, with its halo, "
            f"in {card.shared_bytes // 1024} KB of shared memory"
        )
    return None


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"it takes tensors on an NVIDIA GPU, and these are on {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "it needs compute capability 8.0, and this card has {}.{}".format(*capability)
    return None


@functools.cache
def _card(device: torch.device) -> Card:
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if device.index is None else device.index)


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
