"""Launches `thin_kernels`."""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from lobcod_ops.backends.triton.launch import card_of
from lobcod_ops.layout import channels_last
from lobcod_ops.solvers.fista import thin_kernels
from lobcod_ops.solvers.fista.dual_bound import Violation
from lobcod_ops.solvers.fista.iteration import State
from lobcod_ops.solvers.fista.kernels import launch
from lobcod_ops.solvers.problem import Problem

MAX_PATCH_SIZE = 64  # A block's windows and patches must fit its registers and shared memory.
_PREFETCH_SHARED_MEMORY = 176 * 1024  # What a second pipeline stage needs.
_MAX_ELEMENTS = 2**30  # Offsets are 32-bit.
_TF32_MASK = -0x2000


def is_supported(problem: Problem) -> bool:
    g = problem.geometry
    padded_needles = g.needles + g.batch * thin_kernels.NEEDLE_BLOCK.value
    element_count = max(padded_needles * max(g.atoms, g.patch), problem.x.numel())
    # The patches must not dwarf the code.
    return g.patch <= min(MAX_PATCH_SIZE, 4 * g.atoms) and element_count <= _MAX_ELEMENTS


def _get_launch_options(device: torch.device) -> dict[str, int]:
    return {"num_warps": 8, "num_stages": 2 if card_of(device).shared_memory >= _PREFETCH_SHARED_MEMORY else 1}


class ThinLayer:
    """The packed weight and the buffers that a run of iterations, or of repairs, shares."""

    def __init__(self, problem: Problem) -> None:
        g, self._problem = problem.geometry, problem
        constants = (g.atoms, g.channels, *g.kernel, *g.stride, *g.padding)
        self._layer = thin_kernels.Layer(*map(tl.constexpr, constants))
        self._sizes = thin_kernels.Sizes(*g.size, *g.code_size)
        self._patch_block = max(16, triton.next_power_of_2(g.patch))
        self._block_count = triton.cdiv(math.prod(g.code_size), thin_kernels.NEEDLE_BLOCK.value)
        self._patches = problem.x.new_empty(g.batch, g.patch, self._block_count * thin_kernels.NEEDLE_BLOCK.value)

        padding = (0, self._patch_block - g.patch, 0, -g.atoms % thin_kernels.ATOM_BLOCK.value)
        matrix = F.pad(problem.weight.movedim(1, -1).flatten(1), padding)
        high = (matrix.view(torch.int32) & _TF32_MASK).view(torch.float32)
        parts = torch.stack([high, matrix - high])
        self._weights = torch.cat([parts.flatten(), parts.mT.flatten()])

    def take_step(self, signal: Tensor, state: State) -> tuple[Tensor, Tensor, Tensor]:
        """The candidate code, its residual, and the partial sums of `kernels.update_code`, as (2, batch, blocks)."""
        code = torch.empty_like(state.code)
        partials = self._run(
            signal, (code, state.code, state.previous_code, state.step_size, state.steps_since_restart)
        )
        return code, self._fold(channels_last(self._problem.x)), partials

    def measure_violation(self, dual: Tensor, needs_repair: bool) -> Violation:
        energies, max_excesses = self._run(channels_last(dual), None).double()
        return Violation(max_excesses.amax(1), (self._fold(None), energies.sum(1)) if needs_repair else None)

    def _run(self, signal: Tensor, state: tuple[Tensor, ...] | None) -> Tensor:
        p = self._problem
        partials = signal.new_empty(2, len(signal), self._block_count)
        launch(
            thin_kernels.shrink_and_synthesize, partials[0].numel(),
            signal, self._weights, p.lam, state, self._patches, partials, self._sizes,
            self._layer, self._patch_block, p.nonnegative, **_get_launch_options(signal.device),
        )  # fmt: skip
        return partials

    def _fold(self, signal: Tensor | None) -> Tensor:
        out = torch.empty_like(self._problem.x, memory_format=torch.channels_last)
        grid = triton.cdiv(out.numel(), thin_kernels.PIXEL_BLOCK.value)
        arguments = self._patches, signal, out, out.numel(), self._sizes, self._layer
        launch(thin_kernels.fold_patches, grid, *arguments, num_warps=8)
        return out
