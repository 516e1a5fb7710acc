"""The reference against the definitions, written out as loops with no convolution in them."""

import itertools

import numpy as np
import pytest
import torch

import lobcod_ops
from lobcod_ops import reference

# Signal size, kernel, stride and padding.
GEOMETRIES = [
    ((6, 7), (3, 2), (1, 1), (0, 0)),
    ((7, 9), (2, 4), (2, 3), (1, 2)),
    ((8, 5), (1, 2), (3, 4), (2, 3)),
    ((11,), (4,), (3,), (1,)),
]
each_geometry = pytest.mark.parametrize(("size", "kernel", "stride", "padding"), GEOMETRIES)


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [0.5 * torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def dictionary(weight, size, stride, padding):
    """The matrix whose rows are each atom at each position, cut off at the signal's edge, and the code's shape."""
    atoms, channels, *kernel = weight.shape
    corners = [range(-p, n + p - k + 1, s) for n, k, s, p in zip(size, kernel, stride, padding, strict=True)]
    rows = []
    for atom, corner in itertools.product(weight, itertools.product(*corners)):
        placed = torch.zeros(channels, *size, dtype=weight.dtype)
        for tap in np.ndindex(*kernel):
            at = tuple(c + t for c, t in zip(corner, tap, strict=True))
            if all(0 <= i < n for i, n in zip(at, size, strict=True)):
                placed[:, *at] = atom[:, *tap]
        rows.append(placed.flatten())
    return torch.stack(rows), (atoms, *map(len, corners))


def shrunk(kind, values, thresholds):
    def one(v, t):
        above, below = max(v - t, 0), max(-v - t, 0)
        return {"none": v, "relu": above, "soft_split": above - below, "soft": above * (v > 0) - below * (v < 0)}[kind]

    return torch.from_numpy(np.vectorize(one, otypes=[float])(values.numpy(), thresholds))


@each_geometry
@pytest.mark.parametrize("shrink", reference.SHRINKS)
def test_step(size, kernel, stride, padding, shrink):
    x, mask, weight, synthesis, threshold = normal(*[(2, 2, *size)] * 2, *[(3, 2, *kernel)] * 2, (3,))
    analyse, shape = dictionary(weight, size, stride, padding)
    place, _ = dictionary(synthesis, size, stride, padding)
    code, base = normal(*[(2, *shape)] * 2)

    residual = mask.flatten(1) * (x.flatten(1) - code.flatten(1) @ place)
    value = base + 0.7 * (residual @ analyse.T).view_as(code)
    expected = shrunk(shrink, value, threshold.numpy().reshape(3, *[1] * len(size)))
    options = {"stride": stride, "padding": padding, "shrink": shrink, "synthesis": synthesis, "mask": mask}
    torch.testing.assert_close(reference.step(x, code, weight, threshold, 0.7, base=base, **options), expected)


@each_geometry
def test_synthesize(size, kernel, stride, padding):
    (weight,) = normal((3, 2, *kernel))
    place, shape = dictionary(weight, size, stride, padding)
    (code,) = normal((2, *shape))
    signal = reference.synthesize(code, weight, size, stride=stride, padding=padding)
    torch.testing.assert_close(signal, (code.flatten(1) @ place).view(2, 2, *size))


@pytest.mark.parametrize("ops", [reference, lobcod_ops], ids=["reference", "kernels"])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 0), (4, 3, 1), (2, 5, 0), (1, 3, 5), (2, 4, 3)])
def test_the_default_size_is_the_smallest_that_fits(ops, kernel, stride, padding):
    sizes = [n for n in range(1, 40) if n + 2 * padding >= kernel]
    needles = {n: (n + 2 * padding - kernel) // stride + 1 for n in sizes}
    for count in set(needles.values()):
        signal = ops.synthesize(torch.ones(1, 1, count), torch.ones(1, 1, kernel), stride=stride, padding=padding)
        assert signal.shape[2] == min(n for n in sizes if needles[n] == count)


@each_geometry
def test_what_is_left_out_of_a_step_takes_its_default(size, kernel, stride, padding):
    x, weight = normal((2, 2, *size), (3, 2, *kernel))
    (code,) = normal((2, *dictionary(weight, size, stride, padding)[1]))

    def step(x, code, **options):
        return reference.step(x, code, weight, 0.1, stride=stride, padding=padding, **options)

    spelled_out = {"step_size": 1.0, "shrink": "soft", "synthesis": weight, "mask": torch.ones_like(x), "base": code}
    torch.testing.assert_close(step(x, code), step(x, code, **spelled_out))
    torch.testing.assert_close(step(x, None), step(x, 0 * code))
    torch.testing.assert_close(step(None, code, size=size), step(0 * x, code))


def test_a_negative_threshold_leaves_zero_at_zero():
    values = torch.tensor([-3.0, -0.5, 0.0, 0.5, 3.0])
    assert reference.SHRINKS["soft"](values, -1.0).tolist() == [-4, -1.5, 0, 1.5, 4]
    assert reference.SHRINKS["soft_split"](values, -1.0).tolist() == [-4, -1, 0, 1, 4]


def test_encode_converges_to_the_optimum_of_the_lasso():
    size, stride, padding, lam = (12,), (2,), (1,), 0.1
    x, weight = normal((1, 1, *size), (3, 1, 4))
    place, _ = dictionary(weight, size, stride, padding)
    step_size = 1 / torch.linalg.matrix_norm(place, 2).item() ** 2
    code = reference.encode(x, weight, lam * step_size, step_size, iterations=5000, stride=stride, padding=padding)

    code = code.flatten()
    correlations = place @ (x.flatten() - code @ place)
    assert 0 < code.count_nonzero() < len(code)
    torch.testing.assert_close(correlations[code != 0], lam * code[code != 0].sign())
    assert correlations[code == 0].abs().max() <= lam


@pytest.mark.parametrize(("beta", "iterations"), [(0.0, 0), (0.3, 0), (0.0, 2), (0.3, 2), (1.0, 1)])
def test_ml_lobcod(beta, iterations):
    x, *weights = normal((2, 1, 9, 10), (3, 1, 3, 2), (4, 3, 2, 2), (2, 4, 1, 3))
    strides, paddings = [(2, 1), (1, 2), (1, 1)], [(1, 0), (0, 1), (0, 1)]
    thresholds, step_sizes = [0.05, -0.02, 0.01], [0.4, 0.3, 0.5]
    matrices, shape = [], x.shape[1:]
    for weight, stride, padding in zip(weights, strides, paddings, strict=True):
        matrix, shape = dictionary(weight, shape[1:], stride, padding)
        matrices.append(matrix)

    def advance(j, signal, code):
        return shrunk("relu", code + step_sizes[j] * (signal - code @ matrices[j]) @ matrices[j].T, thresholds[j])

    first = advance(0, x.flatten(1), x.new_zeros(2, len(matrices[0])))
    second = advance(1, first, x.new_zeros(2, len(matrices[1])))
    third = advance(2, second, x.new_zeros(2, len(matrices[2])))
    second = (1 - beta) * second + beta * third @ matrices[2]
    first = (1 - beta) * first + beta * second @ matrices[1]
    for _ in range(iterations):
        first = advance(0, x.flatten(1), first)
        second = advance(1, first, second)
        third = advance(2, second, third)

    codes = reference.ml_lobcod(
        x, weights, thresholds, step_sizes, strides=strides, paddings=paddings, iterations=iterations, beta=beta
    )
    assert third.any()
    torch.testing.assert_close([code.flatten(1) for code in codes], [first, second, third])
