"""The largest eigenvalue of each Gram matrix and its eigenvector, by Lanczos iteration from a fixed start.

Vectors are (order, frequencies), as a real and an imaginary part. The matrices are divided by their mean trace.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from lobcod_ops.nn.norm.triton.kernels.gram import compute_sine

TINY = tl.constexpr(1e-30)
MIN_PIVOT = tl.constexpr(1e-15)


@triton.jit
def load_trace(workspace: tl.tensor, entry: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The Gram matrices' mean trace, which is the weight's sum of squares."""
    index = tl.arange(0, W.order_block)
    matrix = workspace + W.correlation + (W.lag_count // 2 * W.stack + entry) * (W.order * W.order)
    trace = tl.sum(tl.load(matrix + index * (W.order + 1), index < W.order, 0.0))
    return tl.where(trace < TINY, TINY, trace)  # Unlike `maximum`, this keeps a NaN.


@triton.jit
def _load_rows(
    grams: tl.tensor, row: tl.tensor, is_active: tl.tensor, scale: tl.tensor, W: tl.constexpr, E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """These rows of the matrices, as (rows, order, frequencies)."""
    rows, columns = row[:, None, None], tl.arange(0, W.order_block)[None, :, None]
    is_inside = (rows < W.order) & (columns < W.order) & is_active[None, None, :]
    packed = tl.load(grams[None, None, :] + (rows * W.order + columns) * E.column_stride, is_inside, 0.0)
    transposed = tl.load(grams[None, None, :] + (columns * W.order + rows) * E.column_stride, is_inside, 0.0)
    return (packed + transposed) * (0.5 * scale), (packed - transposed) * (0.5 * scale)


@triton.jit
def _multiply_rows(
    matrix_real: tl.tensor, matrix_imag: tl.tensor, real: tl.tensor, imag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The terms of a matrix-vector product, to be summed over the rows. A column is the conjugate of its row."""
    real, imag = real[:, None, :], imag[:, None, :]
    return matrix_real * real + matrix_imag * imag, matrix_real * imag - matrix_imag * real


@triton.jit
def _normalize(real: tl.tensor, imag: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    length = tl.sqrt(tl.sum(real * real + imag * imag, 0))
    scale = tl.where(length > MIN_PIVOT, 1 / tl.maximum(length, MIN_PIVOT), 0.0)[None, :]
    return real * scale, imag * scale, length


@triton.jit
def solve_eigenvalues(program: tl.tensor, workspace: tl.tensor, W: tl.constexpr, E: tl.constexpr) -> None:
    entry, slot = program // E.block_count, program % E.block_count * E.block + tl.arange(0, E.block)
    index, is_active = tl.arange(0, W.order_block), slot < E.count
    grams = workspace + E.gram + entry * (W.order * W.order * E.column_stride) + slot * E.frequency_stride
    tridiagonal = workspace + E.tridiagonal + entry * (2 * E.iterations * E.count) + slot
    basis = workspace + E.basis + ((entry * E.count + slot) * (2 * E.iterations * W.order))[None, :]
    is_inside = (index < W.order)[:, None] & is_active[None, :]
    scale = 1 / load_trace(workspace, entry, W)
    if E.is_resident:
        matrix_real, matrix_imag = _load_rows(grams, index, is_active, scale, W, E)

    # Two incommensurate chirps, to which no structured weight's singular vector is orthogonal.
    square = ((index + 1) * (index + 1) % 1021).to(tl.float32)[:, None]
    real, imag, beta = _normalize(
        tl.where(is_inside, compute_sine(square * 0.6180340), 0.0),
        tl.where(is_inside, compute_sine(square * 0.4142136), 0.0),
    )
    previous_real, previous_imag, upper = tl.zeros_like(real), tl.zeros_like(real), tl.zeros_like(beta)
    beta = tl.zeros_like(beta)
    for step in range(E.iterations):
        vector = basis + step * (2 * W.order)
        if E.keeps_basis:
            tl.store(vector + index[:, None], real, is_inside)
            tl.store(vector + W.order + index[:, None], imag, is_inside)
        if E.is_resident:
            terms_real, terms_imag = _multiply_rows(matrix_real, matrix_imag, real, imag)
        else:
            tl.debug_barrier()
            terms_real = tl.zeros((E.row_block, W.order_block, 1), tl.float32)
            terms_imag = tl.zeros_like(terms_real)
            for start in range(0, W.order, E.row_block):
                row = start + tl.arange(0, E.row_block)
                rows_real, rows_imag = _load_rows(grams, row, is_active, scale, W, E)
                part_real = tl.load(vector + row[:, None], row[:, None] < W.order, 0.0)
                part_imag = tl.load(vector + W.order + row[:, None], row[:, None] < W.order, 0.0)
                part_real, part_imag = _multiply_rows(rows_real, rows_imag, part_real, part_imag)
                terms_real += part_real
                terms_imag += part_imag
        next_real = tl.sum(terms_real, 0) - beta[None, :] * previous_real
        next_imag = tl.sum(terms_imag, 0) - beta[None, :] * previous_imag
        alpha = tl.sum(real * next_real + imag * next_imag, 0)
        previous_real, previous_imag, previous_beta = real, imag, beta
        real, imag, beta = _normalize(next_real - alpha[None, :] * real, next_imag - alpha[None, :] * imag)
        upper = tl.maximum(upper, alpha + previous_beta + beta)  # Gershgorin's bound.
        tl.store(tridiagonal + 2 * step * E.count, alpha, is_active)
        tl.store(tridiagonal + (2 * step + 1) * E.count, beta, is_active)
    tl.debug_barrier()
    eigenvalue = _search_eigenvalue(tridiagonal, upper, is_active, E)
    tl.store(workspace + E.eigenvalues + entry * E.count + slot, eigenvalue, is_active)


@triton.jit
def _search_eigenvalue(tridiagonal: tl.tensor, upper: tl.tensor, is_active: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The least shift at which `shift − tridiagonal` has only positive pivots, by multisection of `[0, upper]`."""
    width = upper
    for _ in range(E.search_rounds):
        width *= 1 / E.shift_count
        shift = upper[None, :] - width[None, :] * tl.arange(0, E.shift_count).to(tl.float32)[:, None]
        pivot = tl.full(shift.shape, 1e30, tl.float32)
        min_pivot = pivot
        for step in range(E.iterations - 1, -1, -1):
            alpha = tl.load(tridiagonal + 2 * step * E.count, is_active, 0.0)[None, :]
            beta = tl.load(tridiagonal + (2 * step + 1) * E.count, is_active, 0.0)[None, :]
            pivot = shift - alpha - beta * beta / tl.maximum(pivot, MIN_PIVOT)
            min_pivot = tl.minimum(min_pivot, pivot)
        upper = tl.min(tl.where(min_pivot > 0, shift, upper[None, :]), 0)
    return upper


@triton.jit
def _select_last_step(tridiagonal: tl.tensor, shift: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The step at which the eigenvector's residual is least. After it, rounding adds a copy of the eigenvalue to the
    tridiagonal matrix, and the residual grows again."""
    last = tl.arange(0, E.iteration_block)
    pivot = tl.full(last.shape, 1.0, tl.float32)
    squared_length, tail = pivot, pivot
    for step in range(E.iterations - 1, -1, -1):
        beta = tl.load(tridiagonal + (2 * step + 1) * E.count)
        factor = tl.where(step < last, beta / tl.maximum(pivot, MIN_PIVOT), 0.0)
        pivot = shift - tl.load(tridiagonal + 2 * step * E.count) - beta * factor
        squared_length = 1 + factor * factor * squared_length
        tail = tl.where(step < last, tail * factor, beta)
    residual = (pivot * pivot + tail * tail) / squared_length
    return tl.argmin(tl.where((last < E.iterations) & (residual < 1e30), residual, 1e30), 0)


@triton.jit
def compute_eigenvector(
    workspace: tl.tensor, entry: tl.tensor, slot: tl.tensor, eigenvalue: tl.tensor, W: tl.constexpr, E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`(eigenvalue − gram)⁻² · start` as (order, 1), normalised. The square is the derivative of the inverse."""
    index = tl.arange(0, W.order_block)[:, None]
    tridiagonal = workspace + E.tridiagonal + entry * (2 * E.iterations * E.count) + slot
    basis = workspace + E.basis + (entry * E.count + slot) * (2 * E.iterations * W.order) + index
    real, imag = tl.zeros((W.order_block, 1), tl.float32), tl.zeros((W.order_block, 1), tl.float32)
    real_slope, imag_slope = tl.zeros_like(real), tl.zeros_like(imag)
    pivot, pivot_slope = tl.full((), 1e30, tl.float32), tl.full((), 0.0, tl.float32)
    shift = eigenvalue * (1 + 2.0**-22)
    last_step = _select_last_step(tridiagonal, shift, E)
    for step in range(E.iterations - 1, -1, -1):
        beta, pivot = tl.load(tridiagonal + (2 * step + 1) * E.count), tl.maximum(pivot, MIN_PIVOT)
        factor = tl.where(step < last_step, beta / pivot, 0.0)
        factor_slope = -factor * pivot_slope / pivot
        real_slope, imag_slope = factor * real_slope + factor_slope * real, factor * imag_slope + factor_slope * imag
        real = tl.load(basis + 2 * step * W.order, index < W.order, 0.0) + factor * real
        imag = tl.load(basis + (2 * step + 1) * W.order, index < W.order, 0.0) + factor * imag
        pivot = shift - tl.load(tridiagonal + 2 * step * E.count) - beta * factor
        pivot_slope = 1 - beta * factor_slope
    real, imag, _ = _normalize(real - pivot / pivot_slope * real_slope, imag - pivot / pivot_slope * imag_slope)
    return real, imag
