"""Cuts a layer into the blocks of the CUDA kernels. The plans mirror the structs of csrc/cuda/launches.h."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from lobcod_ops.geometry import Geometry, Pair, Shape, divide_up

WARP = 32
MAX_INDEX = 1 << 30
"""Needles, weights, and places within a tile or a sample are counted in 32 bits. Other offsets have 64."""
_WORD = 4
_RESERVED_BYTES = 1024
"""The shared memory that the driver keeps for each block."""
_MOST_TILE_NEEDLES = 2048
_LONGEST_TILE_SIDE = 1 << 15
"""In values of the signal. These two keep a tile's indices within the range of the kernels' `Divisor`."""
_MOST_HALO = 8
"""A step that synthesises more needles than this for each one it updates is better done in two passes."""
_TYPICAL_PAIRS = 4
"""In one launch of `corr`, whose blocks share out the needles of all its pairs."""


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The most that one block may have."""


class Precision(NamedTuple):
    """What the registers allow, which `kMaxThreads` and `kMaxTapTiles` say to the compiler."""

    exact: bool
    warps: int
    """On one multiprocessor."""
    tap_tiles: int


EXACT = Precision(True, 8, 4)
TF32 = Precision(False, 12, 8)


class Phases(NamedTuple):
    from_code: bool
    through_signal: bool
    to_code: bool


STEP = Phases(True, True, True)
SYNTHESIS = Phases(True, True, False)
ANALYSIS = Phases(False, True, True)
SIGNAL_EPILOGUE = Phases(False, True, False)
CODE_EPILOGUE = Phases(False, False, True)


class Plan(NamedTuple):
    packed: bytes
    partial_sums: Shape
    """The shape of the sums that the launch can leave: of the thresholds' gradients, or of `corr`."""


class Cut(NamedTuple):
    """How one axis of needles is cut into tiles."""

    length: int
    tiles: int
    halo_before: int
    halo_after: int

    def widest_halo(self, needles: int) -> int:
        """The most needles whose patches a block holds: at the first tile with a whole halo, or the one before."""
        first_whole = divide_up(self.halo_before, self.length)
        starts = [min(max(index, 0), self.tiles - 1) * self.length for index in (first_whole - 1, first_whole)]
        return max(
            min(start + self.length + self.halo_after, needles) - max(start - self.halo_before, 0) for start in starts
        )


class Tiling:
    """One way to run the step kernel: a block of `warps` for each `tile` of needles."""

    def __init__(self, g: Geometry, phases: Phases, precision: Precision, card: Card, tile: Pair, warps: int) -> None:
        self.geometry, self.phases, self.card = g, phases, card
        self.tile, self.warps, self.resident = tile, warps, precision.warps // warps
        self.cuts = [_cut(g, phases, axis, tile[axis]) for axis in (0, 1)]
        self.blocks = g.batch * self.cuts[0].tiles * self.cuts[1].tiles
        self.halo = self.cuts[0].widest_halo(g.code_size[0]), self.cuts[1].widest_halo(g.code_size[1])
        self.alignments = 4 // math.gcd(g.atoms, 4)
        self.positions = g.atoms + 4 - 4 // self.alignments
        self.tap_groups, self.tap_tiles = _split_taps(g, precision)

        self.weight_pitch = 8 * self.tap_groups * self.tap_tiles
        weight_words = self.weight_pitch + 2  # For each atom, with the skew of `Slab`.
        # This puts the 32 words of an operand of `mma` on 32 different banks.
        self.patch_pitch = g.patch + (4 // self.alignments - g.patch) % (8 // self.alignments)
        # The weights get up to half of the shared memory. A slab also holds the three atoms before it.
        fitting = card.shared_bytes // 2 // (_WORD * weight_words)
        self.slab = divide_up(self.positions, 32) * 32 if g.atoms <= fitting else max((fitting - 3) // 32, 1) * 32
        multiplies = phases.through_signal and (phases.from_code or phases.to_code)
        self.words = (
            multiplies * min(self.slab + 3, g.atoms) * weight_words,
            multiplies * math.prod(self.halo) * self.patch_pitch,
            phases.to_code * (g.atoms + 3 + 32),
            phases.to_code * warps * g.atoms,
        )
        self.shared_bytes = _WORD * sum(self.words)

    def is_possible(self) -> bool:
        g = self.geometry
        side = max((n + 4) * s + k for n, s, k in zip(self.tile, g.stride, g.kernel, strict=True))
        code_span = ((self.halo[0] - 1) * g.code_size[1] + self.halo[1]) * g.atoms
        # Smaller blocks are only worth having if enough of them fit side by side to fill the multiprocessor.
        room = (self.card.shared_bytes + _RESERVED_BYTES) // self.resident - _RESERVED_BYTES
        return self.shared_bytes <= room and g.channels * side <= _LONGEST_TILE_SIDE and code_span < MAX_INDEX

    def cycles(self) -> float:
        """A rough time for the launch, fitted to an H100 and good only for ranking tilings."""
        g = self.geometry
        queue = divide_up(self.blocks, self.card.multiprocessors)
        synthesis_jobs = self.phases.from_code * self._squads(self.halo) * self.tap_groups
        analysis_jobs = self.phases.to_code * self._squads(self.tile) * divide_up(self.positions, 32)
        # A block lasts as long as its busiest warp. Blocks that run together share only the way to memory.
        block = (
            5000
            + divide_up(synthesis_jobs, self.warps) * (1300 + 4 * self.positions * self.tap_tiles)
            + divide_up(analysis_jobs, self.warps) * (550 + 20 * g.patch)
            + (self.words[0] + self.words[1]) / self.warps
        )
        needles_moved = self.phases.from_code * math.prod(self.halo) + 2 * self.phases.to_code * math.prod(self.tile)
        # Of two blocks in different phases of a step, one computes while the other waits for memory.
        hidden = 0.12 if self.phases == STEP and self.resident == 2 and queue > 1 else 0
        return divide_up(queue, self.resident) * block + (1 - hidden) * queue * needles_moved * g.atoms / 4

    def _squads(self, needles: Pair) -> int:
        rows, run = (1, math.prod(needles)) if needles[1] == self.geometry.code_size[1] else needles
        return divide_up(rows * divide_up(run, self.alignments), WARP) * self.alignments

    def plan(self) -> Plan:
        choices = (*self.phases, *self.cuts[0], *self.cuts[1], self.alignments, self.positions, self.slab)
        layout = (self.tap_tiles, self.tap_groups, self.weight_pitch, self.patch_pitch, *self.words)
        packed = _pack(self.blocks, self.warps, self.shared_bytes, self.geometry, *choices, *layout)
        return Plan(packed, (self.blocks, self.geometry.atoms))


def tilings(g: Geometry, phases: Phases, precision: Precision, card: Card) -> Iterator[Tiling]:
    """The tilings that fit the card, less those with needlessly many blocks."""
    heights, widths = list(_even_cuts(g.code_size[0])), list(_even_cuts(g.code_size[1]))
    for warps, height in itertools.product(sorted({precision.warps, precision.warps // 2, 4}), heights):
        for width in reversed([width for width in widths if height * width <= _MOST_TILE_NEEDLES]):
            tiling = Tiling(g, phases, precision, card, (height, width), warps)
            if tiling.is_possible():
                yield tiling
                if tiling.blocks > 2 * tiling.resident * card.multiprocessors:
                    break


@functools.lru_cache(maxsize=4096)
def step_plan(g: Geometry, phases: Phases, precision: Precision, card: Card) -> Plan | None:
    """The best plan, or None if no sensible tile fits in shared memory."""
    # A search takes tens of milliseconds, so signals of nearly one size share one, and with it their count of tiles.
    rounded = _round_size(g.code_size[0]), _round_size(g.code_size[1])
    if (near := _best_tiling(g.with_code_size(rounded), phases, precision, card)) is not None:
        tile = divide_up(g.code_size[0], near.cuts[0].tiles), divide_up(g.code_size[1], near.cuts[1].tiles)
        if (tiling := Tiling(g, phases, precision, card, tile, near.warps)).is_possible():
            return tiling.plan()
    best = None if near is None and phases == STEP else _best_tiling(g, phases, precision, card)
    return best.plan() if best else None


@functools.lru_cache(maxsize=1024)
def _best_tiling(g: Geometry, phases: Phases, precision: Precision, card: Card) -> Tiling | None:
    sensible = (t for t in tilings(g, phases, precision, card) if math.prod(t.halo) <= _MOST_HALO * math.prod(t.tile))
    return min(sensible, key=Tiling.cycles, default=None)


def _round_size(needles: int) -> int:
    """Up to one of four sizes in each doubling. Short axes stay as they are, since every needle counts there."""
    unit = 1 if needles <= 32 else 1 << (needles.bit_length() - 3)
    return divide_up(needles, unit) * unit


@functools.lru_cache(maxsize=1024)
def corr_plan(g: Geometry, precision: Precision, card: Card) -> Plan:
    """Warps split the atoms first, which share their patches, then the taps, and last the needles."""
    tap_groups, tap_tiles = _split_taps(g, precision)
    atom_blocks, atom_warps = _split(divide_up(g.atoms, 32), precision.warps)
    words_per_warp = 2 * 8 * tap_tiles * (WARP + 4)  # Two buffers of patches. The exchange of sums needs less.
    buffers = card.shared_bytes // (_WORD * words_per_warp)
    tap_blocks, tap_warps = _split(tap_groups, min(precision.warps // atom_warps, buffers))
    needle_warps = min(precision.warps // (atom_warps * tap_warps), buffers // tap_warps, divide_up(g.needles, WARP))
    exchange = (needle_warps - 1) * atom_warps * tap_warps * WARP * 8 * tap_tiles
    shared_bytes = _WORD * max(tap_warps * needle_warps * words_per_warp, exchange)
    roles = atom_blocks * tap_blocks
    chunks = _TYPICAL_PAIRS * divide_up(g.needles, WARP * needle_warps)
    parts = min(max(card.multiprocessors // roles, 1), chunks)
    warps = atom_warps, tap_warps, needle_warps
    shares = *warps, atom_blocks, tap_blocks, parts
    packed = _pack(roles * parts, math.prod(warps), shared_bytes, g, tap_tiles, *shares)
    return Plan(packed, (parts, atom_blocks * atom_warps * 32, tap_blocks * tap_warps * tap_tiles * 8))


def _cut(g: Geometry, phases: Phases, axis: int, length: int) -> Cut:
    overlapping = phases.from_code * ((g.kernel[axis] - 1) // g.stride[axis])
    return Cut(length, divide_up(g.code_size[axis], length), overlapping, phases.to_code * overlapping)


def _pack(blocks: int, warps: int, shared_bytes: int, g: Geometry, *rest: int) -> bytes:
    y, x = zip(g.size, g.code_size, g.kernel, g.stride, g.padding, strict=True)
    sample_size = math.prod(g.signal_shape[1:])
    fields = (blocks, warps * WARP, shared_bytes, g.batch, g.channels, g.atoms, g.patch, *y, *x, sample_size, *rest)
    return struct.pack(f"{len(fields)}i", *fields)


def _even_cuts(length: int) -> Iterator[int]:
    """Rising tile lengths, each the shortest that gives its number of tiles. Long axes get only a sample."""
    tile = 1
    while tile < length:
        yield divide_up(length, divide_up(length, tile))
        tile = max(divide_up(length, divide_up(length, tile) - 1), tile + tile // 8)
    yield length


def _split_taps(g: Geometry, precision: Precision) -> Pair:
    return _split(divide_up(g.patch, 8), precision.tap_tiles)


def _split(count: int, most: int) -> Pair:
    """The fewest groups of at most `most` that hold `count`, and their size."""
    groups = divide_up(count, most)
    return groups, divide_up(count, groups)
