"""Binds tensors to the launches of a loop. The structs mirror those of the kernels."""

import dataclasses
import functools
import math
import struct
from collections.abc import Hashable

import torch
from torch import Tensor

from lobcod_ops.backends.base import LoopOperands
from lobcod_ops.backends.persistent import runtime
from lobcod_ops.backends.persistent.plan import LoopSpec
from lobcod_ops.backends.persistent.regions import LoopPlan, plan_loop
from lobcod_ops.geometry import Geometry
from lobcod_ops.reference import fista_momenta

_MAX_MEMORY_RATIO, _NEGLIGIBLE_BYTES = 4, 64 << 20
_VIEW, _TILE_SHAPE = "Q5qf4x", "iiIiIii"
_PACK_ARGUMENTS = struct.Struct(3 * _VIEW + "Q")
_LOOP_ARGUMENTS = struct.Struct(3 * _VIEW + "8Q6i14i" + _TILE_SHAPE + "4x")
_WGRAD_ARGUMENTS = struct.Struct("3Q2q2i" + _TILE_SHAPE + "4x")


class PersistentLoop:
    """A loop of `step_count` steps on one tiling. It holds no tensor of a call, so all threads may share it."""

    def __init__(self, geometry: Geometry, plan: LoopPlan, step_count: int, device: torch.device) -> None:
        self.geometry, self.step_count, self.device = geometry, step_count, device
        self.plan = plan
        self.tiling = tiling = plan.tiling
        self.steps_per_pass, self.axis_fields = plan.steps_per_pass, plan.get_axis_fields(geometry)
        self.region_count = tiling.spec.geometry.batch
        self.has_regions = self.region_count > geometry.batch
        self.records_per_step = self.region_count * tiling.tile_count
        self.momenta = _get_momenta(1 << step_count.bit_length(), device) if tiling.spec.has_momentum else None
        self.plan_pack = functools.cache(tiling.plan_pack)
        self.plan_loop = functools.cache(tiling.plan_loop)
        self.plan_wgrad = functools.cache(tiling.plan_wgrad)

    @classmethod
    def create(
        cls, spec: LoopSpec, step_count: int, is_training: bool, device: torch.device
    ) -> "PersistentLoop | None":
        """None if the kernel does not support the loop."""
        properties = runtime.get_device_properties(device)
        plan = plan_loop(spec, step_count, is_training, properties) if properties.capability >= 80 else None
        if plan is None or (is_training and _wastes_memory(plan, spec.geometry, step_count)):
            return None
        return cls(spec.geometry, plan, step_count, device)

    @property
    def constant_roles(self) -> tuple[str, ...]:
        """The operands whose gradient `run_backward` cannot compute."""
        return ("mask", "x", "code") if self.has_regions else ("mask",)

    def limit_size(self, max_elements: int, step_count: int) -> "PersistentLoop":
        """A loop on the same tiles and kernels, with fewer samples and at most two regions along each axis."""
        regions = tuple(axis._replace(region_count=min(axis.region_count, 2)) for axis in self.plan.regions)
        g = self.geometry
        code_size = [min(n, axis.covered_length) for n, axis in zip(g.code_size, regions, strict=True)]
        size = [g.size[i] - (g.code_size[i] - code_size[i]) * g.stride[i] for i in (0, 1)]
        g = g._replace(size=(size[0], size[1]), code_size=(code_size[0], code_size[1]))
        sample_size = max(math.prod(g.code_shape[1:]), math.prod(g.signal_shape[1:]))
        g = g._replace(batch=min(g.batch, max(max_elements // sample_size, 1)))
        region = self.tiling.spec.geometry._replace(batch=g.batch * math.prod(axis.region_count for axis in regions))
        tiling = dataclasses.replace(self.tiling, spec=self.tiling.spec._replace(geometry=region))
        return PersistentLoop(g, LoopPlan(tiling, regions, self.steps_per_pass), step_count, self.device)

    def describe_code_paths(self) -> Hashable:
        """Equal for two loops that run the same machine code in the same way."""
        launch = self.plan_loop(False, False, self.has_regions)
        return launch.specialization, launch.is_cooperative

    def load_kernels(self, is_training: bool) -> None:
        """So that a failure to compile or load comes before any call depends on them."""
        launches = [self.plan_pack(1), self.plan_loop(False, is_training, self.has_regions)]
        if is_training:
            launches += [self.plan_loop(True, True, self.has_regions), self.plan_wgrad(1, 1)[0]]
        for launch in launches:
            runtime.load_kernel(launch.specialization, self.device)

    def run_forward(self, operands: LoopOperands, is_training: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last code, and what `run_backward` needs."""
        weights = operands.weight, operands.weight if operands.synthesis is None else operands.synthesis
        packed_count = max(map(len, (*weights, operands.step_size)))
        packed = self.allocate_floats(packed_count, 2, self.tiling.sizes.packed_words)
        views = *_get_view_fields(weights[0]), *_get_view_fields(weights[1]), *_get_view_fields(operands.step_size)
        runtime.launch_kernel(
            self.plan_pack(packed_count), _PACK_ARGUMENTS.pack(*views, packed.data_ptr()), self.device
        )

        saved: tuple[Tensor, ...] = ()
        records = slopes = None
        if is_training:
            records = self._allocate_records()
            slope_words = self.tiling.slope_words * 32 * self.tiling.warp_count
            slopes = self.allocate_floats(self.step_count, self.records_per_step, slope_words)
            # As integers, which a hook that saves floats in a lower precision leaves alone.
            saved = tuple([tensor.view(torch.int32) for tensor in (packed, records, slopes)])
        for first in range(0, self.step_count, self.steps_per_pass):
            if first > 0:
                packed, threshold = (
                    t[self.steps_per_pass :] if len(t) > 1 else t for t in (packed, operands.threshold)
                )
                operands = operands._replace(threshold=threshold)
            code, step_count = self._allocate_code(), min(self.steps_per_pass, self.step_count - first)
            self._launch_loop(False, step_count, operands, operands.x, packed, slopes, records, code, None, True)
            operands = operands._replace(code=code)
        return code, saved

    def run_backward(
        self, operands: LoopOperands, saved: tuple[Tensor, ...], grad: Tensor, roles: frozenset[str]
    ) -> dict[str, Tensor]:
        """The gradients of the operands in `roles`, each in a shape that sums to the operand's."""
        g, grads = self.geometry, {}
        packed, forward_records, slopes = map(Tensor.contiguous, saved)
        if "x" in roles:
            grads["x"] = self.allocate_floats(g.batch, *g.size, g.channels).zero_().permute(0, 3, 1, 2)
        if "code" in roles:
            grads["code"] = self._allocate_code()
        threshold_sums = None
        if "threshold" in roles and self.tiling.spec.shrink != "none":
            warp_count = self.records_per_step // g.batch * self.tiling.warp_count
            threshold_sums = self.allocate_floats(self.step_count, g.batch, warp_count, g.atoms)
        records = None if roles.isdisjoint(("weight", "synthesis", "step_size")) else self._allocate_records()
        needs_first_residual = "x" in roles or operands.code is not None
        arguments = packed, slopes, records, grads.get("code"), threshold_sums, needs_first_residual
        self._launch_loop(True, self.step_count, operands._replace(code=grad), grads.get("x"), *arguments)
        if threshold_sums is not None:
            axes = [axis for axis in (0, 1) if operands.threshold.shape[axis] == 1]
            grads["threshold"] = threshold_sums.sum((*axes, 2), keepdim=True).squeeze(2)
        if records is not None:
            grads |= self._compute_weight_grads(operands, forward_records, records, len(packed), roles)
        return grads

    def allocate_floats(self, *shape: int) -> Tensor:
        """The tests fill it with NaN, so that an unwritten element shows."""
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _allocate_code(self) -> Tensor:
        g = self.geometry
        return self.allocate_floats(g.batch * g.atoms * g.code_size[0] * g.code_size[1]).resize_(
            g.code_shape, memory_format=torch.channels_last
        )

    def _allocate_records(self) -> Tensor:
        return self.allocate_floats(self.step_count, self.records_per_step, self.tiling.record_words)

    def _launch_loop(
        self,
        is_backward: bool,
        step_count: int,
        operands: LoopOperands,
        signal: Tensor | None,
        packed: Tensor,
        slopes: Tensor | None,
        records: Tensor | None,
        output: Tensor | None,
        threshold_sums: Tensor | None,
        needs_first_residual: bool,
    ) -> None:
        tiling, launch = self.tiling, self.plan_loop(is_backward, records is not None, self.has_regions)
        mailboxes = None
        if tiling.mailbox_size:
            mailboxes = self.allocate_floats(
                2, launch.block_count, tiling.sizes.plane_count, tiling.mailbox_size, 2
            ).zero_()
        tensors = operands.code, output, threshold_sums, packed, self.momenta, records, slopes, mailboxes
        arguments = _LOOP_ARGUMENTS.pack(
            *_get_view_fields(signal, first_axis=1),
            *_get_view_fields(operands.mask, first_axis=1),
            *_get_view_fields(operands.threshold),
            *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
            packed.stride(0) * (len(packed) > 1),
            needs_first_residual,
            step_count,
            self.region_count,
            tiling.group_count,
            tiling.mailbox_size,
            *self.axis_fields,
            *tiling.shape_fields,
        )
        runtime.launch_kernel(launch, arguments, self.device)

    def _compute_weight_grads(
        self, operands: LoopOperands, forward: Tensor, backward: Tensor, group_count: int, roles: frozenset[str]
    ) -> dict[str, Tensor]:
        """From the records of both passes. There is a group of records for each step, or one for all."""
        g, records_per_group = self.geometry, self.records_per_step * self.step_count // group_count
        launch, part_count, row_splits = self.plan_wgrad(group_count, records_per_group)
        sums = self.allocate_floats(
            2, group_count, part_count * row_splits, g.channels, *g.kernel, 8 * self.tiling.sizes.atom_tiles
        )
        first_synthesis_record = self.records_per_step * (operands.code is None)
        addresses = forward.data_ptr(), backward.data_ptr(), sums.data_ptr()
        counts = records_per_group, first_synthesis_record, group_count, part_count
        runtime.launch_kernel(
            launch, _WGRAD_ARGUMENTS.pack(*addresses, *counts, *self.tiling.shape_fields), self.device
        )

        analysis, synthesis = sums.sum(2)[..., : g.atoms].movedim(-1, 2)
        grads = {}
        if "step_size" in roles:
            grads["step_size"] = (operands.weight * analysis).sum((1, 2, 3, 4))
        if "synthesis" in roles:
            grads["synthesis"] = torch.neg(synthesis, out=self.allocate_floats(*synthesis.shape))
        if "weight" in roles:
            step_size = (
                operands.step_size.item()
                if _is_on_host(operands.step_size)
                else operands.step_size.view(-1, 1, 1, 1, 1)
            )
            grads["weight"] = torch.mul(analysis, step_size, out=self.allocate_floats(*analysis.shape))
            if operands.synthesis is None:
                grads["weight"].sub_(synthesis)
        return grads


def _wastes_memory(plan: LoopPlan, g: Geometry, step_count: int) -> bool:
    """Records are padded to 16 needles and 8 atoms, so for tiny codes they dwarf what a launch for each step saves."""
    record_words = 2 * plan.tiling.spec.geometry.batch * plan.tiling.tile_count * plan.tiling.record_words
    step_words = math.prod(g.code_shape) + math.prod(g.signal_shape)
    return record_words > _MAX_MEMORY_RATIO * step_words and 4 * record_words * step_count > _NEGLIGIBLE_BYTES


def _get_view_fields(tensor: Tensor | None, first_axis: int = 0) -> tuple[float, ...]:
    """The fields of a `View`. The tensor's first axis is the view's `first_axis`."""
    if tensor is None or _is_on_host(tensor):
        return 0, 0, 0, 0, 0, 0, 0.0 if tensor is None else tensor.item()
    strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.data_ptr(), *([0] * first_axis + strides + [0] * 5)[:5], 0.0


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


@functools.cache  # Never freed, since a CUDA graph may hold the address.
def _get_momenta(step_count: int, device: torch.device) -> Tensor:
    return torch.tensor([0.0, *fista_momenta(step_count - 1)], dtype=torch.float32, device=device)
