"""The constants of a launch: its tasks, their tiles and the layout of their memory."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import INTERPRETED
from lobcod_ops.nn.norm.plan import SearchPlan

_TILE_ELEMENTS = 4096
_MAX_RESIDENT_ORDER = 128
"""A larger Gram matrix is read again in each iteration. At this order a few registers spill, which costs less."""
ELEMENTWISE_BLOCK = 2048
GRAM_BLOCK = 64
"""Frequencies and columns in a tile of the product that forms the Gram matrices."""
FORWARD_STAGES = (
    "sigmoid", "pack", "correlate", "form_scanned", "solve_scanned", "form_refined", "solve_refined", "divide",
)  # fmt: skip
BACKWARD_STAGES = ("sigmoid_grad", "reduce_grad", "divide_grad")


class Allocator:
    """Hands out offsets into one float32 buffer, each on a cache line of its own."""

    def __init__(self) -> None:
        self.size = 0

    def allocate(self, *shape: int) -> int:
        offset = self.size
        self.size += 32 * triton.cdiv(math.prod(shape), 32)
        return offset


class Constants:
    """A `tl.constexpr` with attributes. Triton keys its cache of binaries on the `repr`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"

    def to_constexpr(self) -> Self:
        """A copy for a kernel. The compiler needs each attribute marked as a constant, and the interpreter none."""
        marked = copy.copy(self)
        for name, value in vars(self).items() if not INTERPRETED else ():
            setattr(marked, name, tl.constexpr(value.to_constexpr() if isinstance(value, Constants) else value))
        return marked


class EigenLayout(Constants):
    """The eigenvalue problems of `count` frequencies for each weight."""

    def __init__(self, plan: SearchPlan, count: int, iterations: int, keeps_basis: bool, workspace: Allocator) -> None:
        order_block = triton.next_power_of_2(plan.order)
        self.count, self.iterations = count, iterations
        self.iteration_block = triton.next_power_of_2(iterations)
        self.block = max(1, min(128, _TILE_ELEMENTS // order_block**2, triton.next_power_of_2(count)))
        self.block_count = triton.cdiv(count, self.block)
        self.is_resident = order_block <= _MAX_RESIDENT_ORDER
        self.row_block = max(1, _TILE_ELEMENTS // order_block)
        self.keeps_basis = keeps_basis or not self.is_resident
        self.shift_count = max(2, 128 // self.block)
        self.search_rounds = math.ceil(24 / math.log2(self.shift_count))

        # An odd stride prevents vector loads, so that each thread holds whole matrices and reduces in registers.
        columns = plan.stack * plan.order**2
        self.column_stride, self.frequency_stride = (count | 1, 1) if self.block > 1 else (1, columns)
        self.gram = workspace.allocate(columns, count | 1)
        self.tridiagonal = workspace.allocate(plan.stack, iterations, 2, count)
        self.basis = workspace.allocate(self.keeps_basis, plan.stack, count, iterations, 2, plan.order)
        self.eigenvalues = workspace.allocate(plan.stack, count)


class WeightLayout(Constants):
    """A `SearchPlan` as scalars, with tiles and offsets. `saved` outlives the launch, and `workspace` does not."""

    def __init__(self, plan: SearchPlan, saved: Allocator, workspace: Allocator) -> None:
        self.stack, self.channels, self.order = plan.stack, plan.channels, plan.order
        self.kernel_y, self.kernel_x = plan.kernel
        self.stride_y, self.stride_x = plan.stride
        self.taps_y, self.taps_x = plan.taps
        self.grid_y, self.grid_x = plan.grid
        self.neighbours_y, self.neighbours_x = plan.neighbours
        self.scan_stride, self.scan_count_x = plan.scan_stride, plan.scan_counts[1]
        self.candidate_count = plan.candidate_count
        phase_count = plan.channels * math.prod(plan.stride)
        self.rows_are_atoms = plan.atoms >= phase_count
        self.row_count = max(plan.atoms, phase_count)
        self.tap_count = math.prod(plan.taps)
        self.lag_count = (2 * self.taps_y - 1) * (2 * self.taps_x - 1)
        self.size = plan.atoms * plan.channels * math.prod(plan.kernel)
        self.packed_size = plan.order * self.tap_count * self.row_count

        self.order_block = triton.next_power_of_2(plan.order)
        self.correlation_block = min(32, self.order_block)
        self.correlation_tiles = triton.cdiv(plan.order, self.correlation_block)
        self.depth_block = 64 if self.correlation_block >= 16 else min(1024, _TILE_ELEMENTS // self.order_block**2)
        self.tap_block = max(1, min(triton.next_power_of_2(self.tap_count), 2048 // self.order_block))
        self.row_block = max(1, min(2048 // self.order_block // self.tap_block, triton.next_power_of_2(self.row_count)))
        self.row_block_count = triton.cdiv(self.row_count, self.row_block)
        self.grad_block_count = triton.cdiv(self.size, ELEMENTWISE_BLOCK)
        self.partial_sum_block = triton.next_power_of_2(self.grad_block_count)

        scan_count, refine_count = math.prod(plan.scan_counts), plan.candidate_count * math.prod(plan.neighbours)
        self.selection_block = min(1024, triton.next_power_of_2(scan_count))
        self.scan = EigenLayout(plan, scan_count, plan.scan_iterations, False, workspace)
        self.refine = EigenLayout(plan, refine_count, plan.refine_iterations, True, workspace)
        self.packed = workspace.allocate(plan.stack, self.packed_size)
        self.correlation = workspace.allocate(self.lag_count, plan.stack, plan.order**2)
        self.candidates = workspace.allocate(plan.stack, 2, GRAM_BLOCK)
        self.gradient = saved.allocate(plan.stack, self.size)
        self.norm = saved.allocate(plan.stack)
        self.frequency = saved.allocate(plan.stack, 2)

    def count_programs(self) -> dict[str, int]:
        column_blocks = triton.cdiv(self.stack * self.order**2, GRAM_BLOCK)
        return {
            "pack": triton.cdiv(self.stack * self.packed_size, ELEMENTWISE_BLOCK),
            "correlate": self.stack * (self.lag_count // 2 + 1) * self.correlation_tiles**2,
            "form_scanned": triton.cdiv(self.scan.count, GRAM_BLOCK) * column_blocks,
            "solve_scanned": self.stack * self.scan.block_count,
            "form_refined": self.stack * triton.cdiv(self.order**2, GRAM_BLOCK),
            "solve_refined": self.stack * self.refine.block_count,
            "divide": self.stack * self.row_block_count,
            "reduce_grad": self.stack * self.grad_block_count,
            "divide_grad": self.stack * self.grad_block_count,
        }


class LogitLayout(Constants):
    """Step sizes of `bound * sigmoid(logit)`."""

    def __init__(self, size: int, bound: float) -> None:
        self.size, self.bound = size, bound

    def count_programs(self) -> dict[str, int]:
        return dict.fromkeys(["sigmoid", "sigmoid_grad"], triton.cdiv(self.size, ELEMENTWISE_BLOCK))


@dataclasses.dataclass(eq=False, repr=False)
class Task(Constants):
    """One stage of one operand, run by the programs that draw the tickets from `first_ticket` on."""

    stage: str
    operand: int
    layout: WeightLayout | LogitLayout
    first_ticket: int
    program_count: int
    wait_count: int
    """The programs of the operand's earlier stages."""
    partial_sums: int
    """An offset into the backward's workspace."""


class Schedule(Constants):
    """Tasks in the order of their stages, so that the operands of a launch proceed side by side."""

    def __init__(self, layouts: Sequence[WeightLayout | LogitLayout], stages: Sequence[str]) -> None:
        self.tasks: list[Task] = []
        self.program_count = 0
        counts, partial_sums = [layout.count_programs() for layout in layouts], Allocator()
        offsets = [partial_sums.allocate(count.get("reduce_grad", 0)) for count in counts]
        for stage in stages:
            for operand, layout in enumerate(layouts):
                if count := counts[operand].get(stage):
                    earlier = sum(task.program_count for task in self.tasks if task.operand == operand)
                    task = Task(stage, operand, layout, self.program_count, count, earlier, offsets[operand])
                    self.tasks.append(task)
                    self.program_count += count
        self.task_count, self.partial_sum_count = len(self.tasks), partial_sums.size

    def get_task(self, index: int) -> Task:
        return self.tasks[index].to_constexpr()
