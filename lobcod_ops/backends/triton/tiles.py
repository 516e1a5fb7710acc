"""Tile sizes, by rule."""

import math
from typing import NamedTuple

from triton import next_power_of_2

from lobcod_ops.backends.triton.kernels.arithmetic import FLOAT32, HALF
from lobcod_ops.backends.triton.launch import Card
from lobcod_ops.geometry import Geometry


class Tile(NamedTuple):
    """One program's share of a matrix product, and how it is run."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    finished_at_once: int = 32
    """The entries that a thread takes through the epilogue together."""
    strip: int = 1
    """The adjacent positions that one row of a convolution, or one step of a correlation's depth, stands for."""
    taps: int = 1
    """The taps for which a correlation keeps a sum of (rows, columns) each."""
    half_depth_factor: int = 1
    """How many times `depth` an iteration takes of a float16 copy."""
    box_height: int = 0
    box_width: int = 0
    """The positions of one sample that TMA loads at a time, or 0 without TMA."""

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-columns // self.columns)


# Largest first. A program reads (rows + columns) values from the L2 cache for each step of depth, and that traffic
# bounds it, so the best tile is the largest that still gives most processors one. Small tiles go deep instead, since
# a lone program on its processor has only its own loads to hide their latency behind.
_CONVOLUTION_TILES = (
    Tile(128, 128, 32, 4, 3),
    Tile(64, 128, 32, 4, 3),
    Tile(128, 64, 32, 4, 4),
    Tile(64, 64, 32, 4, 6),
    Tile(64, 32, 128, 4, 4),
    Tile(64, 16, 128, 4, 4),
)
_BUSY_SHARE = 0.7


def is_aligned(precision: int, *channels: int) -> bool:
    """Whether tensors with these channel counts can be moved 16 bytes at a time."""
    return all(count % (8 if precision == HALF.value else 4) == 0 for count in channels)


def convolution_tile(
    rows: int, columns: int, depth: int, is_aligned: bool, is_lean: bool, precision: int, card: Card
) -> Tile:
    """The tile of a (rows, depth) by (depth, columns) product.

    A lean product keeps neither a gate nor its left operand in registers, and so has room for the largest tile.
    That never changes a tile's columns or depth, so one packed weight serves both.
    """

    def programs(tile: Tile) -> int:
        return math.prod(tile.blocks(rows, columns))

    if not is_aligned and depth >= 512 and columns > 64 and precision != FLOAT32.value:
        return Tile(64, 128, 32, 8, 3, finished_at_once=16)  # Wide, so as to read long windows fewer times.
    if not is_aligned or depth <= 64:
        # Bound by memory: many small programs to a processor. Narrow loads also need room left for the L1 cache.
        step, stages = (_fit(depth, 32), 2) if is_aligned else (16, 3)
        # Before sm_90 both parts of a split weight pass through registers, and 64 unaligned columns spill.
        is_narrow = not is_aligned and precision == FLOAT32.value and card.capability < 90
        return Tile(64, _fit(columns, 32 if is_narrow else 64), step, 4, stages, finished_at_once=16)
    widest = _fit(columns, 64 if precision == FLOAT32.value else 128)  # Split products need a second accumulator.
    fitting = [tile for tile in _CONVOLUTION_TILES if tile.columns <= widest]
    tile = next((tile for tile in fitting if programs(tile) >= _BUSY_SHARE * card.processors), fitting[-1])
    if tile.rows == tile.columns == 128 and not is_lean:
        tile = tile._replace(rows=64)
    if tile.columns == 128 and tile.rows == 64 and programs(tile) <= 2 * card.processors:
        tile = tile._replace(stages=4)  # Only two then fit a processor, which spreads them evenly.
    if tile.columns < 64 and programs(tile) > 2 * card.processors:  # Narrow, but not small.
        tile = Tile(128, tile.columns, 32, 4, 3)
    # Before sm_90 operands pass through registers, which leaves four warps too few for the largest tile.
    is_crowded = precision == FLOAT32.value or (tile.columns == 128 and card.capability != 90)
    step = max(tile.depth, 64) if precision == HALF.value else tile.depth
    warps = 8 if tile.rows == 128 and is_crowded else tile.warps
    if precision == FLOAT32.value and card.capability < 90:
        tile = tile._replace(finished_at_once=16)  # A gate with two terms spills otherwise.
    return _within(card, tile._replace(depth=_fit(depth, step), warps=warps), precision)


def adapt_to_copies(tile: Tile, depth: int) -> Tile:
    """A TF32 tile that takes twice its depth in float16, and so keeps its shared memory."""
    return tile._replace(depth=max(16, _fit(depth, 2 * tile.depth) // 2), half_depth_factor=2)


def adapt_to_boxes(tile: Tile, height: int, width: int) -> Tile | None:
    """The tile with a TMA box, if its consecutive positions always form one in samples of this size."""
    box_width = min(width, tile.rows)
    box_height = min(height, tile.rows // box_width)
    if width % box_width or height % box_height or tile.rows % (box_height * box_width):
        return None
    return tile._replace(box_height=box_height, box_width=box_width)


def select_strip_tile(lines: int, width: int, columns: int, taps: int, card: Card) -> Tile | None:
    """A tile of float16 copies whose strips share `taps` taps, if one fills the GPU and fits shared memory."""
    tile = Tile(64, 64, 16, 4, 4, strip=2, half_depth_factor=2)  # The sums of a longer strip spill in the epilogue.
    program_count = math.prod(tile.blocks(lines * -(-width // tile.strip), columns))
    stage_bytes = 4 * tile.depth * ((tile.strip + taps - 1) * tile.rows + taps * tile.columns)
    # Two programs to a processor overlap one's epilogue with the other's main loop.
    stages = card.shared_memory // (stage_bytes * (1 if program_count <= card.processors else 2))
    if stages < 2 or program_count < _BUSY_SHARE * card.processors:
        return None
    return tile._replace(stages=min(stages, tile.stages))


def select_correlation_strip_tile(g: Geometry) -> Tile | None:
    """A TF32 tile that sums several taps at once over strips, which halves the loads of a tile of 128 by 64."""
    taps = next((count for count in (3, 2) if g.kernel[1] % (count * g.stride[1]) == 0), None)
    # Strips are whole, so that no pixel outside every window is read.
    if taps is None or g.channels * g.stride[1] % 64 or g.channels % 4 or g.atoms % 4 or g.code_size[1] % 4:
        return None
    return Tile(64, _fit(g.atoms, 64), 16, 4, 3, strip=4, taps=taps)


def correlation_tile(patch: int, atoms: int, is_aligned: bool, precision: int, card: Card) -> Tile:
    if not is_aligned or precision == FLOAT32.value:
        is_tall = precision != FLOAT32.value and card.capability == 90
        return Tile(_fit(patch, 128 if is_tall else 64), _fit(atoms, 64), 32, 4, 3)
    columns = _fit(atoms, 128)
    # The tallest tile fits the registers only from sm_90 on, where tensor cores read the code from shared memory.
    rows = _fit(patch, 256 if columns <= 64 and patch >= 2048 and card.capability == 90 else 128)
    depth = 64 if precision == HALF.value else 32
    return _within(card, Tile(rows, columns, depth, 8 if columns == 128 else 4, 3), precision)


def correlation_programs(tile: Tile, card: Card) -> int:
    """How many programs to divide a sum among: as many as run at once."""
    return card.processors * (4 if tile.taps * tile.rows * tile.columns <= 64 * 64 else 2)


def pointwise_tile(channels: int) -> Tile:
    columns = min(next_power_of_2(channels), 64)
    return Tile(min(256, 2048 // columns), columns, 1, 4, 1)


def _fit(size: int, largest: int) -> int:
    """The least power of two that holds `size`, between what tensor cores need and `largest`."""
    return max(16, min(next_power_of_2(size), largest))


def _within(card: Card, tile: Tile, precision: int) -> Tile:
    """Shorten the pipeline until its stages fit shared memory."""
    right_parts = 2 if precision == FLOAT32.value else 1
    step_bytes = (tile.rows + right_parts * tile.columns) * (2 if precision == HALF.value else 4)
    while tile.stages * tile.depth * step_bytes > card.shared_memory:
        tile = tile._replace(depth=tile.depth // 2) if tile.depth > 64 else tile._replace(stages=tile.stages - 1)
    return tile
