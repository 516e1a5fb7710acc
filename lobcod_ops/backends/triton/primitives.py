"""Binds tensors to the planned launches."""

import functools
import math

import torch
from torch import Tensor

from lobcod_ops.backends.base import (
    SHRINK_CODES,
    Correlation,
    Epilogue,
    Kernels,
    broadcast_strides,
    tf32_allowed,
)
from lobcod_ops.backends.triton import plans
from lobcod_ops.backends.triton.correlation import TritonCorrelation
from lobcod_ops.backends.triton.half_copies import ABSENT, HalfCopies, bind_half_operands
from lobcod_ops.backends.triton.kernels import pack
from lobcod_ops.backends.triton.kernels.arithmetic import FLOAT32, HALF, TF32
from lobcod_ops.backends.triton.kernels.control import INTERPRETED
from lobcod_ops.backends.triton.kernels.convolve import Arithmetic, convolve
from lobcod_ops.backends.triton.kernels.epilogue import GATE, MASK, SHRINK, STORE, Form, Operands
from lobcod_ops.backends.triton.kernels.fold import fold
from lobcod_ops.backends.triton.kernels.scaling import Copies, find_weight_peaks
from lobcod_ops.backends.triton.launch import Variant, align_tensor, card_of, launch
from lobcod_ops.backends.triton.tuning import select_configuration
from lobcod_ops.geometry import Geometry, Shape


def select_precision(dtype: torch.dtype, device: torch.device) -> int:
    float32 = TF32 if device.type == "cuda" and tf32_allowed() else FLOAT32
    return int((float32 if dtype == torch.float32 else HALF).value)


class TritonKernels(Kernels):
    name = "triton"

    def __init__(
        self,
        geometry: Geometry,
        dtype: torch.dtype,
        device: torch.device,
        configuration: plans.Configuration | None = None,
    ) -> None:
        super().__init__(geometry, dtype, device)
        self.card = card_of(device)
        self.precision = select_precision(dtype, device)
        self.configuration = configuration or select_configuration(type(self), geometry, self.precision, device)
        self._packed: dict[int, tuple[pack.PackedWeight, Tensor]] = {}
        self._copies = None if self.configuration.analysis == plans.Method.DIRECT else HalfCopies()
        self._copies_analyses = True

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def refusal(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
        if device.type != ("cpu" if INTERPRETED else "cuda"):
            return f"the tensors are on {device}; it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1"
        if torch.version.hip or card_of(device).capability < 80:
            return "it needs an NVIDIA GPU of compute capability 8.0 or later"
        if dtype == torch.float64:
            return "it takes float32, float16 and bfloat16, not float64"
        if dtype == torch.bfloat16 and INTERPRETED:
            return "Triton's interpreter cannot multiply bfloat16"
        layer = geometry, FLOAT32.value, card_of(device)
        products = plans.analysis(*layer, False), plans.synthesis(*layer)[0]
        sizes = [math.prod(geometry.signal_shape), math.prod(geometry.code_shape), products[1].positions.total]
        if max(*sizes, *(2 * p.packing.columns * p.packing.depth for p in products)) > plans.MAX_ELEMENTS:
            return "its offsets are 32-bit, and the signal, the code or the packed weight nears 2**31 elements"
        return None

    def analysis(self, signal: Tensor, weight: Tensor, epilogue: Epilogue, *, is_rounded: bool = False) -> Tensor:
        product = self._plan_analysis(epilogue.gate is not None)
        code = self.empty(self.geometry.code_shape)
        self._convolve(product, signal, weight, epilogue, code, is_rounded, False)
        return code

    def synthesis(self, code: Tensor, weight: Tensor, epilogue: Epilogue, *, rounds: bool = False) -> Tensor:
        g = self.geometry
        product, folding = self._plan_synthesis()
        signal = self.empty(g.signal_shape)
        if folding is None:
            self._convolve(product, code, weight, epilogue, signal, False, rounds)
        else:
            patches = torch.empty((g.needles, folding.patch.pitch, 1, 1), dtype=torch.float32, device=self.device)
            self._convolve(product, code, weight, Epilogue(), patches, False, False)
            self._fold(folding, patches, epilogue, signal, rounds)
        return signal

    def step(
        self, code: Tensor, synthesis: Tensor, to_residual: Epilogue, weight: Tensor, to_code: Epilogue, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        # Rounded once as it is stored, the residual can go from memory straight to the tensor cores.
        rounds = self.precision == TF32.value
        residual = self.synthesis(code, synthesis, to_residual, rounds=rounds)
        return self.analysis(residual, weight, to_code, is_rounded=rounds), residual if keep else None

    def pointwise(self, epilogue: Epilogue, shape: Shape) -> Tensor:
        out = self.empty(shape)
        copies = None
        if self._copies and shape == self.geometry.code_shape:
            # An unread copy shows momentum, under which a synthesis reads this result and never that of an analysis.
            self._copies_analyses &= self._copies.latest is None
            _, copies = self._copies.bind(align_tensor(epilogue.terms[0][1]), out, None)
        self._fold(plans.pointwise(shape), self._stand_in(out), epilogue._replace(step_size=None), out, False, copies)
        return out

    def correlation(self) -> Correlation:
        return TritonCorrelation(self.geometry, self.precision, self.card, self.configuration.correlates_strips)

    def _plan_analysis(self, is_gated: bool) -> plans.Product:
        return plans.analysis(self.geometry, self.precision, self.card, is_gated, self.configuration.analysis)

    def _plan_synthesis(self) -> tuple[plans.Product, plans.Fold | None]:
        return plans.synthesis(self.geometry, self.precision, self.card, self.configuration.synthesis)

    def _convolve(
        self,
        product: plans.Product,
        source: Tensor,
        weight: Tensor,
        epilogue: Epilogue,
        out: Tensor,
        is_rounded: bool,
        rounds: bool,
    ) -> None:
        window, positions, cell, origin, packing, tile = product
        row_blocks, column_blocks = tile.blocks(positions.total, packing.columns)
        form, operands = self._bind(epilogue, out, row_blocks * tile.strip * cell.height * cell.width, rounds)
        source, packed = align_tensor(source), self._pack(weight)
        half_source, copies, writes_copy = None, None, False
        if self._copies:
            writes_copy = rounds if packing.is_synthesis else self._copies_analyses
            if not (rounds or is_rounded):  # Outside `step` a caller may have changed a result, as the solvers do.
                self._copies.latest = None
            half_source, copies = self._copies.bind(source, out if writes_copy else None, packed.weight_range)
        rounds_source = self.precision == TF32.value and not is_rounded
        arithmetic = Arithmetic(self.precision, rounds_source, half_source is not None, writes_copy)
        constants = window, cell, form, tile, arithmetic
        variant = Variant(convolve, constants, (self.dtype, out.dtype), tile.warps, tile.stages)
        arguments = source, packed.matrices[packing.is_synthesis], positions, origin, operands
        half_operands = bind_half_operands(product, half_source, packed.half_matrices[packing.is_synthesis])
        launch(variant, self.device, (row_blocks * column_blocks, 1, 1), *arguments, *half_operands, copies or ABSENT)

    def _fold(
        self,
        folding: plans.Fold,
        patches: Tensor,
        epilogue: Epilogue,
        out: Tensor,
        rounds: bool,
        copies: Copies | None = None,
    ) -> None:
        patch, pixels, tile = folding
        row_blocks, column_blocks = tile.blocks(pixels.total, patch.channels)
        form, operands = self._bind(epilogue, out, row_blocks, rounds)
        variant = Variant(fold, (patch, form, tile, copies is not None), (self.dtype,), tile.warps, tile.stages)
        launch(variant, self.device, (row_blocks * column_blocks, 1, 1), patches, pixels, operands, copies or ABSENT)

    def _pack(self, weight: Tensor) -> pack.PackedWeight:
        """The weight's matrices for analysis and for synthesis."""
        if id(weight) not in self._packed:
            products = self._plan_analysis(False), self._plan_synthesis()[0]
            sizes = [product.packing.columns * product.packing.depth for product in products]
            parts = 2 if self.precision == FLOAT32.value else 1
            matrices = tuple([torch.empty(parts * size, dtype=self.dtype, device=self.device) for size in sizes])
            source, packed = _compact(weight), pack.PackedWeight(matrices, matrices, matrices[0], matrices[0])
            if self._copies:
                peaks = weight.new_empty(self.geometry.atoms + self.geometry.channels)
                half_matrices = tuple([torch.empty_like(matrix, dtype=torch.float16) for matrix in matrices])
                packed = pack.PackedWeight(matrices, half_matrices, peaks, weight.new_empty(2))
                variant = Variant(find_weight_peaks, (products[0].packing,), (), 8, 1)
                launch(variant, self.device, (len(peaks), 1, 1), source, source.stride(), peaks)
            constants = (products[0].packing, products[0].window, products[1].packing, products[1].window)
            variant = Variant(pack.pack, (*constants, self.precision, self._copies is not None), (self.dtype,), 4, 1)
            launch(variant, self.device, (sum(sizes) // pack.BLOCK.value, 1, 1), source, source.stride(), packed)
            self._packed[id(weight)] = packed, weight  # The weight is held, so that the id stays its own.
        return self._packed[id(weight)][0]

    @functools.cached_property
    def _spare(self) -> Tensor:
        return torch.empty(1, dtype=torch.float32, device=self.device)

    def _stand_in(self, out: Tensor) -> Tensor:
        """A float32 address for a pointer that a kernel will not follow."""
        return out if out.dtype == torch.float32 else self._spare

    def _bind(self, epilogue: Epilogue, out: Tensor, sum_rows: int, rounds: bool) -> tuple[Form, Operands]:
        """An epilogue as a kernel takes it. A gate writes `sum_rows` threshold sums for each channel."""
        gain, step_size, terms, field, shrink, gate = epilogue
        finish = GATE if gate else SHRINK if shrink else STORE if field is None else MASK
        if step_size is not None and step_size.device != self.device:
            gain, step_size = gain * step_size.item(), None

        code, sums = out, None
        if gate:
            shrink, code = gate.shrink, align_tensor(gate.code)
            if gate.threshold_grads is not None:
                sums = torch.empty((sum_rows, out.shape[1]), dtype=torch.float32, device=self.device)
                gate.threshold_grads.append(sums)

        field, number = shrink.threshold if shrink else field, 0.0
        strides: tuple[int, ...] = (0, 0, 0, 0)
        if field is not None and field.device != self.device:
            number, field = field.item(), None
        elif field is not None:
            field = _compact(field.float())
            strides = broadcast_strides(field)

        (first_factor, first), (second_factor, second) = (*terms, (0.0, out), (0.0, out))[:2]
        absent = self._stand_in(out)
        operands = Operands(
            out, align_tensor(first), align_tensor(second), code, absent if sums is None else sums,
            float(gain), float(first_factor), float(second_factor),
            absent if step_size is None else step_size, int(step_size is not None),
            absent if field is None else field, int(field is not None), number, strides,
            out.shape[2], out.shape[3], SHRINK_CODES[shrink.kind] if shrink else 0, int(sums is not None), int(rounds),
        )  # fmt: skip
        return Form(len(terms), finish.value, bool(strides[0] or strides[2] or strides[3])), operands


def _compact(tensor: Tensor) -> Tensor:
    """A small view of a huge tensor may have strides past 32 bits."""
    return tensor.contiguous() if tensor.untyped_storage().nbytes() > plans.MAX_ELEMENTS else tensor
