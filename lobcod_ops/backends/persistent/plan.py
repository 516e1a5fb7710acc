"""Partitions a layer into the tiles of the loop kernel. The sizes mirror kernels/layout.cuh and kernels/tile.cuh."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lobcod_ops.geometry import Geometry, Pair, divide_up

MAX_CHANNELS = 4
MAX_ATOMS = 256
MAX_TAPS = 256
_RESERVED_BYTES = 1024
"""The shared memory that the driver keeps for each block."""
_MAX_CELLS = 1 << 15
"""The range of the kernels' `FastDivisor`."""
_MAX_WGRAD_ROWS = 16384
"""Tensor cores truncate as they accumulate. Over this many needles the bias stays well below float16's rounding."""
_OCCUPANCIES = ((16, 1), (12, 1), (11, 1), (10, 1), (8, 1), (6, 1), (4, 1), (8, 2), (6, 2), (4, 2), (4, 4))
"""The warps of a block and the blocks of an SM that the kernel may be compiled for."""
_SLOPE_BITS = {"none": 0, "relu": 1, "soft": 2, "soft_split": 2}


class DeviceProperties(NamedTuple):
    capability: int
    sm_count: int
    shared_bytes: int
    """The most that one block may have."""

    def count_resident_blocks(self, shared_bytes: int) -> int:
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


class LoopSpec(NamedTuple):
    geometry: Geometry
    shrink: str
    has_momentum: bool
    has_mask: bool


class Specialization(NamedTuple):
    """All that determines a kernel's machine code. The size of the signal is not part of it."""

    name: str
    flags: tuple[str, ...]


class Launch(NamedTuple):
    specialization: Specialization
    block_count: int
    thread_count: int
    shared_bytes: int
    is_cooperative: bool = False


class LayerSizes:
    """The constants of kernels/layout.cuh."""

    def __init__(self, g: Geometry) -> None:
        self.atom_tiles, self.atom_slices = divide_up(g.atoms, 8), divide_up(g.atoms, 16)
        self.tap_tiles, self.tap_slices = divide_up(g.patch, 8), divide_up(g.patch, 16)
        self.plane_count = g.channels * math.prod(map(min, g.stride, g.kernel))
        self.halo = (g.kernel[0] - 1) // g.stride[0], (g.kernel[1] - 1) // g.stride[1]
        self.mma_count = self.atom_tiles * self.tap_slices + self.tap_tiles * self.atom_slices
        self.packed_words = 64 * self.mma_count + 8


class BlockConfig(NamedTuple):
    max_warps: int
    blocks_per_sm: int
    row_tiles: int
    """For each warp."""

    @property
    def row_capacity(self) -> int:
        return 16 * self.max_warps * self.row_tiles

    @property
    def register_limit(self) -> int:
        return min(255, 512 // divide_up(self.max_warps * self.blocks_per_sm, 4) // 8 * 8)


@dataclass
class Tiling:
    """One way to run a loop: a block for each `tile` of needles, and as many samples at a time as are co-resident."""

    spec: LoopSpec
    sizes: LayerSizes
    device: DeviceProperties
    config: BlockConfig
    tile: Pair

    def __post_init__(self) -> None:
        g, sizes, config, (height, width) = self.spec.geometry, self.sizes, self.config, self.tile
        self.tile_counts = divide_up(g.code_size[0], height), divide_up(g.code_size[1], width)
        self.tile_count = math.prod(self.tile_counts)
        self.warp_count = divide_up(height * width, 16 * config.row_tiles)
        self.row_tile_count = self.warp_count * config.row_tiles
        self.window = height + sizes.halo[0], width + sizes.halo[1]
        self.cell_count = math.prod(self.window)
        # A gather reads eight consecutive words from each of up to four planes, which this puts on different banks.
        self.plane_pitch = self.cell_count + ((16 if g.stride[1] == 2 else 8) - self.cell_count) % 32
        bands = [2 * halo * (count > 1) for halo, count in zip(sizes.halo, self.tile_counts, strict=True)]
        self.mailbox_size = bands[0] * self.window[1] + bands[1] * self.window[0]
        self.record_words = self.row_tile_count * (64 * sizes.atom_tiles + 16) + sizes.plane_count * self.plane_pitch
        self.slope_words = divide_up(config.row_tiles * sizes.atom_tiles * _SLOPE_BITS[self.spec.shrink], 8)
        self.shared_bytes = 4 * (
            sizes.packed_words
            + 8 * sizes.atom_tiles
            + 16 * sizes.tap_slices
            + g.patch * (config.row_capacity + 4)
            + (sizes.plane_count + 1) * self.plane_pitch
        )
        self.wgrad_shared_bytes = 4 * (self.record_words + self.plane_pitch + 16 * self.row_tile_count)
        self.max_group_count = self.device.sm_count * config.blocks_per_sm // self.tile_count
        self.wave_count = divide_up(g.batch, max(self.max_group_count, 1))
        self.group_count = divide_up(g.batch, self.wave_count)

    def is_valid(self) -> bool:
        axes = zip(self.tile, self.sizes.halo, self.tile_counts, strict=True)
        return (
            all(length >= halo or count == 1 for length, halo, count in axes)  # Only adjacent tiles overlap.
            and self.max_group_count > 0
            and self.cell_count < _MAX_CELLS
            and self.device.count_resident_blocks(self.shared_bytes) >= self.config.blocks_per_sm
            and self.wgrad_shared_bytes <= self.device.shared_bytes
        )

    def estimate_cycles(self) -> float:
        """A rough time for one step, good only for ranking tilings."""
        sizes, config, taps = self.sizes, self.config, self.spec.geometry.patch
        blocks_per_sm = divide_up(self.group_count * self.tile_count, self.device.sm_count)
        instructions = config.row_tiles * (
            60 + (48 + 8 * self.spec.has_momentum) * sizes.atom_tiles + 36 * sizes.tap_slices + 8 * sizes.tap_tiles
        )
        products = config.row_tiles * sizes.mma_count * (1.6 if config.row_tiles % 2 == 0 else 2)
        warps = blocks_per_sm * self.warp_count
        # A scheduler with few warps waits for their latencies.
        compute = max(divide_up(warps, 4), 2.5) * instructions + warps * products
        fold = divide_up(self.cell_count, 32 * self.warp_count) * (300 + 6 * taps + 60 * sizes.plane_count)
        exchange = 1500 * (self.mailbox_size > 0)
        return self.wave_count * (compute + (fold + exchange) * (1 if blocks_per_sm == 1 else 0.8))

    @functools.cached_property
    def shape_fields(self) -> tuple[int, ...]:
        """A `TileShape`."""
        divisors = [field for n in (self.tile[1], self.window[1]) for field in (n, divide_up(1 << 31, n))]
        return self.tile[0], *divisors, self.plane_pitch, self.row_tile_count

    def plan_pack(self, step_count: int) -> Launch:
        return Launch(self._create_specialization("pack"), 4 * step_count, 512, 64)

    def plan_loop(self, is_backward: bool, saves_records: bool, has_regions: bool = False) -> Launch:
        spec = self.spec
        specialization = self._create_specialization(
            "loop",
            SHRINK=spec.shrink,
            HAS_MOMENTUM=int(spec.has_momentum),
            HAS_MASK=int(spec.has_mask),
            HAS_REGIONS=int(has_regions),
            IS_BACKWARD=int(is_backward),
            SAVES_RECORDS=int(saves_records),
            MAX_WARPS=self.config.max_warps,
            BLOCKS_PER_SM=self.config.blocks_per_sm,
            ROW_TILES=self.config.row_tiles,
        )
        block_count = self.group_count * self.tile_count
        return Launch(specialization, block_count, 32 * self.warp_count, self.shared_bytes, self.mailbox_size > 0)

    def plan_wgrad(self, group_count: int, records_per_group: int) -> tuple[Launch, int, int]:
        """The launch, the blocks that divide the records of a group, and the partial sums that each block leaves."""
        sizes = self.sizes
        row_splits = max(1, 8 // sizes.tap_slices)
        thread_count = 32 * sizes.tap_slices * row_splits
        register_blocks = max(1, min(4, 65536 // (thread_count * (4 * sizes.atom_tiles + 40))))
        resident = self.device.sm_count * min(
            register_blocks, self.device.count_resident_blocks(self.wgrad_shared_bytes)
        )
        minimum = divide_up(records_per_group, max(1, _MAX_WGRAD_ROWS * row_splits // (16 * self.row_tile_count)))
        # The time is that of the waves of blocks. Each block also writes its sums, which costs about one record.
        part_count = min(
            range(minimum, max(minimum, min(records_per_group, 4 * resident // group_count)) + 1),
            key=lambda n: divide_up(2 * group_count * n, resident) * (divide_up(records_per_group, n) + 1),
        )
        specialization = self._create_specialization(
            "wgrad", ROW_SPLITS=row_splits, WGRAD_BLOCKS_PER_SM=register_blocks
        )
        launch = Launch(specialization, 2 * group_count * part_count, thread_count, self.wgrad_shared_bytes)
        return launch, part_count, row_splits

    def _create_specialization(self, name: str, **macros: object) -> Specialization:
        g = self.spec.geometry
        names = "ATOMS", "CHANNELS", "KERNEL_Y", "KERNEL_X", "STRIDE_Y", "STRIDE_X"
        macros |= dict(zip(names, (g.atoms, g.channels, *g.kernel, *g.stride), strict=True))
        return Specialization(name, tuple(f"-D{macro}={value}" for macro, value in macros.items()))


@functools.lru_cache(maxsize=1024)
def select_tiling(spec: LoopSpec, device: DeviceProperties) -> Tiling | None:
    """The fastest tiling, or None if the code of one sample does not fit on the device's SMs."""
    return min(enumerate_tilings(spec, device), key=Tiling.estimate_cycles, default=None)


def enumerate_tilings(spec: LoopSpec, device: DeviceProperties) -> Iterator[Tiling]:
    g, sizes = spec.geometry, LayerSizes(spec.geometry)
    if g.channels > MAX_CHANNELS or g.atoms > MAX_ATOMS or g.patch > MAX_TAPS or max(*g.size, *g.padding) >= 1 << 28:
        return
    if 32 * sizes.tap_slices * (4 * sizes.atom_tiles + 40) > 65536:  # The weight gradient's sums fill an SM.
        return
    for occupancy, row_tiles in itertools.product(_OCCUPANCIES, (1, 2, 4, 8)):
        config = BlockConfig(*occupancy, row_tiles)
        if _estimate_registers(spec, sizes, row_tiles) > config.register_limit:
            continue
        # Full tiles, and smaller ones that spread a small batch over all SMs.
        spread = divide_up(math.prod(g.code_size), max(1, device.sm_count * config.blocks_per_sm // g.batch))
        for capacity in {config.row_capacity, min(config.row_capacity, divide_up(spread, 16) * 16)}:
            for height in {
                _balance_tile_length(g.code_size[0], n) for n in range(1, min(capacity, g.code_size[0], 64) + 1)
            }:
                tiling = Tiling(
                    spec, sizes, device, config, (height, _balance_tile_length(g.code_size[1], capacity // height))
                )
                if tiling.is_valid():
                    yield tiling


def _estimate_registers(spec: LoopSpec, sizes: LayerSizes, row_tiles: int) -> int:
    row_group = 1 if row_tiles % 2 else 2
    code = 4 * row_tiles * sizes.atom_tiles * (1 + spec.has_momentum)
    return (
        code
        + max(32, 4 * sizes.tap_slices * (row_group + (sizes.tap_slices <= 6)))
        + 44
        + (row_tiles > 2) * 12 * sizes.tap_slices
    )


def _balance_tile_length(length: int, max_tile_length: int) -> int:
    """The shortest tile that needs no more tiles than one of `max_tile_length`."""
    return divide_up(length, divide_up(length, max_tile_length))
