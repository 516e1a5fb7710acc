"""Casts a layer's analysis, synthesis and weight gradient as matrix products. No tensor is touched here."""

import enum
import functools
from typing import NamedTuple

from triton import cdiv

from lobcod_ops.backends.triton import tiles
from lobcod_ops.backends.triton.kernels.convolve import Cell
from lobcod_ops.backends.triton.kernels.fold import Patch
from lobcod_ops.backends.triton.kernels.pack import Packing
from lobcod_ops.backends.triton.kernels.window import Positions, Window, reciprocal
from lobcod_ops.backends.triton.launch import Card
from lobcod_ops.backends.triton.tiles import Tile
from lobcod_ops.geometry import Geometry, Pair, Shape

MAX_ELEMENTS = 2**31 - 2**20
"""Offsets are 32-bit, with room for the overhang of the last tile."""


class Method(enum.IntEnum):
    """How a product reads its operands. A method that does not suit a size gives way to `COPIES`."""

    DIRECT = 0
    """The tensors themselves."""
    COPIES = 1
    """Scaled float16 copies of float32 tensors, as the other methods do too."""
    STRIPS = 2
    """Several adjacent windows share their loads."""
    TMA = 3


class Configuration(NamedTuple):
    """The choices that `tuning` makes for a layer. Both methods are `DIRECT`, or neither is."""

    analysis: Method = Method.DIRECT
    synthesis: Method = Method.DIRECT
    correlates_strips: bool = False


class Product(NamedTuple):
    """A launch of `convolve`."""

    window: Window
    positions: Positions
    cell: Cell
    origin: Pair
    packing: Packing
    tile: Tile


class Fold(NamedTuple):
    """A launch of `fold`."""

    patch: Patch
    pixels: Positions
    tile: Tile


@functools.lru_cache(maxsize=1024)
def analysis(g: Geometry, precision: int, card: Card, is_gated: bool, method: Method = Method.DIRECT) -> Product:
    window, positions = signal_windows(g)
    return _product(g, window, positions, Cell(1, 1, g.atoms, 1), (0, 0), None, precision, card, method, is_gated)


@functools.lru_cache(maxsize=1024)
def synthesis(g: Geometry, precision: int, card: Card, method: Method = Method.DIRECT) -> tuple[Product, Fold | None]:
    """By stride phases, or by patches and a fold where that moves less data."""
    # Along an axis with one needle the stride is free. As large as the kernel, it makes the window a single tap.
    stride = [max(s, k) if n == 1 else s for s, k, n in zip(g.stride, g.kernel, g.code_size, strict=True)]
    taps = [cdiv(k, s) for k, s in zip(g.kernel, stride, strict=True)]
    if _patches_pay(g, taps[0] * taps[1], stride[0] * stride[1] * g.channels):
        return _by_patches(g, precision, card)

    first = [p // s for p, s in zip(g.padding, stride, strict=True)]
    cells = [(g.size[i] - 1 + g.padding[i]) // stride[i] - first[i] + 1 for i in range(2)]
    window = Window(g.atoms, g.atoms, taps[0], taps[1], 1, 1)
    positions = _positions(g.batch, (cells[0], cells[1]), g.code_size, (first[0] + 1 - taps[0], first[1] + 1 - taps[1]))
    cell = Cell(stride[0], stride[1], g.channels, g.kernel[0])
    origin = (-(g.padding[0] % stride[0]), -(g.padding[1] % stride[1]))
    return _product(g, window, positions, cell, origin, (stride[0], stride[1]), precision, card, method), None


@functools.lru_cache(maxsize=1024)
def pointwise(shape: Shape) -> Fold:
    batch, channels, height, width = shape
    return _fold(Patch(0, 0, channels, 0, 1, 1), _positions(batch, (height, width), (0, 0), (0, 0)))


@functools.lru_cache(maxsize=1024)
def signal_windows(g: Geometry, strip: int = 1) -> tuple[Window, Positions]:
    """The patch of the signal under each needle."""
    positions = _positions(g.batch, g.code_size, g.size, (-g.padding[0], -g.padding[1]))
    return Window(g.channels, g.channels, *g.kernel, *g.stride), _group_into_strips(positions, strip)


def _patches_pay(g: Geometry, taps: int, columns: int) -> bool:
    """Phases read each needle once for each tap. Patches read it once, but are then written and read themselves."""
    # They are also a tensor of their own, which must not dwarf the code.
    is_modest = g.patch <= 4 * g.atoms and g.needles * (g.patch + 3) < MAX_ELEMENTS
    return is_modest and taps > 1 and g.atoms + 3 * g.patch < taps * g.atoms * cdiv(columns, 128)


def _by_patches(g: Geometry, precision: int, card: Card) -> tuple[Product, Fold]:
    pitch = _round_up(g.patch, 4)  # For 16-byte stores.
    window, needles = Window(g.atoms, g.atoms, 1, 1, 1, 1), _positions(g.batch, g.code_size, g.code_size, (0, 0))
    product = _product(g, window, needles, Cell(1, 1, pitch, 1), (0, 0), g.kernel, precision, card, Method.DIRECT)
    pixels = _positions(g.batch, g.size, g.code_size, (-g.padding[0], -g.padding[1]))
    return product, _fold(Patch(*g.kernel, g.channels, pitch, *g.stride), pixels)


def _product(
    g: Geometry,
    window: Window,
    positions: Positions,
    cell: Cell,
    origin: Pair,
    phases: Pair | None,
    precision: int,
    card: Card,
    method: Method,
    is_gated: bool = False,
) -> Product:
    """`phases` is None in an analysis."""
    columns, taps = cell.height * cell.width * cell.channels, window.height * window.width
    is_aligned = tiles.is_aligned(precision, window.depth, cell.channels)
    is_lean = phases is None and not is_gated
    tile = tiles.convolution_tile(positions.total, columns, taps * window.depth, is_aligned, is_lean, precision, card)
    if method != Method.DIRECT:
        tile = _select_copy_tile(tile, window, positions, columns, method, card)
    depth = tile.depth * tile.half_depth_factor
    if taps == 1 or _is_padding_small(window.depth, depth):
        window = window._replace(pitch=_round_up(window.depth, depth))
    matrix = _round_up(columns, tile.columns), _round_up(taps * window.pitch, depth)
    packing = Packing(phases is not None, g.atoms, g.channels, *g.kernel, *(phases or (1, 1)), *matrix)
    return Product(window, _group_into_strips(positions, tile.strip), cell, origin, packing, tile)


def _select_copy_tile(
    tile: Tile, window: Window, positions: Positions, columns: int, method: Method, card: Card
) -> Tile:
    tile = tiles.adapt_to_copies(tile, window.height * window.width * window.depth)
    candidate = None
    if method == Method.TMA and window.step_down == window.step_across == 1:
        candidate = tiles.adapt_to_boxes(tile, positions.height, positions.width)
    elif method == Method.STRIPS and window.width % window.step_across == 0 and window.width >= 3 * window.step_across:
        lines, taps = positions.total // positions.width, window.width // window.step_across
        candidate = tiles.select_strip_tile(lines, positions.width, columns, taps, card)
    # Both need blocks that lie within one tap.
    return candidate if candidate and _is_padding_small(window.depth, 2 * candidate.depth) else tile


def _is_padding_small(channels: int, depth: int) -> bool:
    """A block within one tap has one address and one bounds check a row. That is worth some padding."""
    return 3 * _round_up(channels, depth) <= 4 * channels


def _group_into_strips(positions: Positions, strip: int) -> Positions:
    width = cdiv(positions.width, strip)
    return positions._replace(total=positions.total // positions.width * width, width=width, by_width=reciprocal(width))


def _fold(patch: Patch, pixels: Positions) -> Fold:
    return Fold(patch, pixels, tiles.pointwise_tile(patch.channels))


def _positions(batch: int, size: Pair, source: Pair, corner: Pair) -> Positions:
    return Positions(batch * size[0] * size[1], *size, reciprocal(size[0]), reciprocal(size[1]), *source, *corner)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
