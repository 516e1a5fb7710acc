"""Splits a sample whose code does not fit on the SMs into overlapping regions, each of which does.

A region lacks the needles beyond its edge, and the error moves inward by one halo for each step. So a pass of k steps
discards a margin of k halos, and the code goes through global memory only between passes.
"""

import functools
import itertools
import math
from typing import NamedTuple

from lobcod_ops.backends.persistent.plan import (
    DeviceProperties,
    LayerSizes,
    LoopSpec,
    Tiling,
    enumerate_tilings,
    select_tiling,
)
from lobcod_ops.geometry import Geometry, divide_up

_PASS_COST = 3
"""Loading and storing the code takes about as long as this many steps."""
_MAX_COST = 2.5
"""For each step, in steps on chip. Beyond it, a launch for each step is about as fast."""
_MAX_ATTEMPTS = 8


class AxisRegions(NamedTuple):
    region_count: int
    length: int
    margin: int

    @property
    def covered_length(self) -> int:
        return self.region_count * (self.length - 2 * self.margin) + 2 * self.margin


class LoopPlan(NamedTuple):
    tiling: Tiling
    """Its geometry is that of a region, with a sample for each region of the batch."""
    regions: tuple[AxisRegions, ...]
    steps_per_pass: int

    def get_axis_fields(self, g: Geometry) -> list[int]:
        """The kernels' `Axis` for y, and for x."""
        fields = []
        for axis, (regions, tile_count) in enumerate(zip(self.regions, self.tiling.tile_counts, strict=True)):
            covered = (g.code_size[axis] - 1) * g.stride[axis] + g.kernel[axis] - g.padding[axis]
            fields += [max(min(g.size[axis], covered), 0), g.code_size[axis], g.padding[axis], *regions, tile_count]
        return fields


@functools.lru_cache(maxsize=1024)
def plan_loop(spec: LoopSpec, step_count: int, is_training: bool, device: DeviceProperties) -> LoopPlan | None:
    """None if the layer is not thin, or if regions would overlap too much."""
    g = spec.geometry
    if tiling := select_tiling(spec, device):
        return LoopPlan(tiling, tuple(AxisRegions(1, length, 0) for length in g.code_size), step_count)
    capacity, halo = _estimate_capacity(spec, device), LayerSizes(g).halo
    # A later pass would need the previous code for momentum, and the backward would need to add up the overlaps.
    pass_lengths = {step_count} if is_training or spec.has_momentum else {step_count, *range(2, min(step_count, 64))}
    candidates = []
    for steps_per_pass in pass_lengths if capacity else ():
        margins = [steps_per_pass * cells for cells in halo]
        for max_height in {g.code_size[0], *(math.isqrt(capacity) * n // 4 for n in range(2, 9))}:
            rows = _split_axis(g.code_size[0], max_height, margins[0])
            if rows and (columns := _split_axis(g.code_size[1], capacity // rows.length, margins[1])):
                area = math.prod(axis.region_count * axis.length for axis in (rows, columns)) / math.prod(g.code_size)
                cost = area * (1 + _PASS_COST * divide_up(step_count, steps_per_pass) / step_count)
                candidates.append((cost, steps_per_pass, rows, columns))
    for cost, steps_per_pass, rows, columns in itertools.islice(sorted(set(candidates)), _MAX_ATTEMPTS):
        region = g._replace(
            batch=g.batch * rows.region_count * columns.region_count, code_size=(rows.length, columns.length)
        )
        if cost <= _MAX_COST and (tiling := select_tiling(spec._replace(geometry=region), device)):
            return LoopPlan(tiling, (rows, columns), steps_per_pass)
    return None


def _estimate_capacity(spec: LoopSpec, device: DeviceProperties) -> int:
    """The needles that fit on all SMs, less a tenth for tiles that do not divide a region evenly."""
    g = spec.geometry
    height = min(g.code_size[0], 32)
    probe = g._replace(batch=4 * device.sm_count, code_size=(height, 2048 // height))
    sizes = [
        math.prod(t.tile) * t.config.blocks_per_sm for t in enumerate_tilings(spec._replace(geometry=probe), device)
    ]
    return max(sizes, default=0) * device.sm_count * 9 // 10


def _split_axis(needle_count: int, max_length: int, margin: int) -> AxisRegions | None:
    if needle_count <= max_length:
        return AxisRegions(1, needle_count, 0)
    if max_length <= 2 * margin:
        return None
    region_count = divide_up(needle_count - 2 * margin, max_length - 2 * margin)
    return AxisRegions(region_count, divide_up(needle_count - 2 * margin, region_count) + 2 * margin, margin)
