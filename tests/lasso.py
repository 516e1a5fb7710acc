"""Small problems for the solvers' tests, and their optima by a method that shares nothing with the solvers."""

import pytest
import torch

from lobcod_ops import reference


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def unit_atoms(*shape):
    weight = normal(*shape, seed=1)
    return weight / weight.flatten(1).norm(dim=1).view(-1, *[1] * (len(shape) - 1))


def objectives(x, weight, lam, code, *, mask=None, **geometry):
    """Each sample's objective, in float64."""
    x, weight, code = x.double(), weight.double(), code.double()
    error = x - reference.synthesize(code, weight, x.shape[2:], **geometry)
    error = error if mask is None else mask * error
    return error.flatten(1).square().sum(1) / 2 + lam * code.flatten(1).abs().sum(1)


def optima(x, weight, lam, *, mask=None, nonnegative=False, stride=1, padding=0):
    """Each sample's least objective, by L-BFGS-B on the positive and negative parts of the code."""
    x, weight, geometry = x.double(), weight.double(), {"stride": stride, "padding": padding}
    shape = reference.step(x, None, weight, 0.0, **geometry).shape
    importance = 1.0 if mask is None else mask.double() ** 2

    def code_of(parts):
        positive, negative = torch.from_numpy(parts).view(2, *shape)
        return positive if nonnegative else positive - negative

    def value_and_gradient(parts):
        error = x - reference.synthesize(code_of(parts), weight, x.shape[2:], **geometry)
        pull = reference.step(importance * error, None, weight, 0.0, shrink="none", **geometry).flatten()
        gradient = lam + torch.cat([-pull, 0 * pull if nonnegative else pull])
        return float((importance * error**2).sum()) / 2 + lam * parts.sum(), gradient.numpy()

    start, options = torch.zeros(2 * shape.numel()).double().numpy(), {"ftol": 1e-13, "gtol": 1e-9}
    optimize = pytest.importorskip("scipy.optimize")  # A machine that only checks the GPU kernels may lack it.
    bounds = optimize.Bounds(0)
    found = optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return objectives(x, weight, lam, code_of(found.x), mask=mask, **geometry)
