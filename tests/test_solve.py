"""`solve` and `ml_solve`, by both methods."""

import functools
import math

import numpy as np
import pytest
import torch

import lobcod_ops
from equivalence import require
from lasso import normal, objectives, optima, unit_atoms
from lobcod_ops import ml_solve, reference, solve
from lobcod_ops.solvers import lobcod

X, WEIGHT, LAM = normal(3, 2, 11, 9), unit_atoms(5, 2, 3, 3), 0.4
UNEVEN = torch.tensor([0, 0.05, 1, 4, 1]).view(5, 1, 1, 1)
CASES = {
    "image": (X, WEIGHT, LAM, {}),
    "small_lam": (X[:1], WEIGHT, 0.02, {"padding": 2}),
    "line": (normal(2, 3, 61), unit_atoms(7, 3, 9), LAM, {"stride": 2, "padding": 4}),
    "strided": (X, WEIGHT, LAM, {"stride": (2, 3), "padding": (1, 0)}),
    "gaps_between_needles": (X, WEIGHT, LAM, {"stride": 5}),
    "padding_beyond_the_kernel": (X[:1], WEIGHT, LAM, {"padding": 4}),
    "one_needle": (normal(4, 3, 4, 5), unit_atoms(37, 3, 4, 5), LAM, {}),
    "nonnegative": (X, WEIGHT, LAM, {"nonnegative": True}),
    "holes": (X, WEIGHT, LAM, {"mask": normal(3, 1, 11, 9) > 0, "padding": 1}),
    "graded_mask": (X, WEIGHT, LAM, {"mask": normal(11, 9), "nonnegative": True}),
    "uneven_and_zero_atoms": (X[:1], UNEVEN * WEIGHT, LAM, {}),
    "offset_and_smooth_atoms": (X[:1] + 5, WEIGHT.abs(), LAM, {}),
    "least_squares": (X, WEIGHT, 0.0, {"stride": 2}),
    "nonnegative_least_squares": (X, WEIGHT, 0.0, {"stride": 2, "nonnegative": True}),
}


@pytest.fixture(params=["lobcod", "fista"])
def method(request):
    if request.param == "lobcod":
        require("cpu")
    return request.param


@functools.cache
def optima_of(case):
    x, weight, lam, options = CASES[case]
    return optima(x, weight, lam, **options)


def check_optimal(solution, case, tolerance=1e-3):
    x, weight, lam, options = CASES[case]
    options = {name: value for name, value in options.items() if name != "nonnegative"}
    found, least = objectives(x, weight, lam, solution.code.cpu(), **options), optima_of(case)
    assert solution.converged is True
    assert (found <= least * (1 + tolerance)).all()
    assert (solution.samples.bound <= least * (1 + 2e-6)).all()
    assert solution.samples.objective.tolist() == pytest.approx(found.tolist(), rel=1e-5)
    assert solution.objective == pytest.approx(float(found.sum()), rel=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_objective_is_within_the_tolerance_and_the_bound_is_true(case, method):
    x, weight, lam, options = CASES[case]
    solution = solve(x, weight, lam, method=method, **options)
    check_optimal(solution, case)
    assert solution.code.movedim(1, -1).is_contiguous()
    assert (solution.code.min() >= 0) == ("nonnegative" in options)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case):
    x, weight, lam, options = CASES[case]
    options = {name: value.cuda() if name == "mask" else value for name, value in options.items()}
    before = torch.backends.cudnn.conv.fp32_precision
    check_optimal(solve(x.cuda(), weight.cuda(), lam, **options), case)
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_against_sporco(method):
    cbpdn = pytest.importorskip("sporco.pgm.cbpdn")
    x, weight = normal(1, 1, 20, 24).double(), unit_atoms(6, 1, 5, 5).double()
    options = cbpdn.ConvBPDN.Options({"NoBndryCross": True, "MaxMainIter": 600, "RelStopTol": 0, "L": 25.0})
    theirs = cbpdn.ConvBPDN(weight[:, 0].permute(1, 2, 0).numpy(), x[0, 0].numpy(), LAM, options).solve()
    code = torch.from_numpy(np.squeeze(theirs)[:-4, :-4]).permute(2, 0, 1)[None]
    ours = solve(x, weight, LAM, method=method, tolerance=1e-6)
    assert ours.objective == pytest.approx(float(objectives(x, weight, LAM, code)), rel=2e-6)
    assert (ours.code - code).norm() < 1e-2 * code.norm()


@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_too_few_iterations_are_not_called_converged(method, iterations):
    solution = solve(X, WEIGHT, LAM, method=method, max_iterations=iterations)
    assert (solution.converged, solution.iterations) == (False, iterations)
    assert solution.objective == pytest.approx(float(objectives(X, WEIGHT, LAM, solution.code).sum()), rel=1e-5)


def test_each_sample_stops_by_itself(method):
    x = torch.stack([0 * X[0], 1e-3 * X[0], X[1], 30 * X[2]])
    samples = solve(x, WEIGHT, LAM, method=method, max_iterations=60).samples
    assert samples.converged.tolist() == [True, True, True, False]
    assert samples.iterations[:2].tolist() == [0, 0]
    assert 0 < samples.iterations[2] < samples.iterations[3] == 60
    assert samples.objective[2] == pytest.approx(float(optima_of("image")[1]), rel=1e-3)


def test_a_warm_start_saves_iterations_and_is_left_unchanged(method):
    cold = solve(X, WEIGHT, LAM, method=method, tolerance=1e-5)
    start = cold.code.clone()
    warm = solve(X, WEIGHT, LAM, method=method, code=start)
    check_optimal(warm, "image")
    assert warm.iterations < cold.iterations / 4
    assert torch.equal(start, cold.code)
    assert warm.code.data_ptr() != start.data_ptr()


@pytest.mark.parametrize("scale", [0.01, 1e30])
@pytest.mark.parametrize("case", ["nonnegative", "uneven_and_zero_atoms", "padding_beyond_the_kernel"])
def test_any_warm_start_reaches_the_optimum(method, case, scale):
    x, weight, lam, options = CASES[case]
    rough = solve(x, weight, lam, max_iterations=3, **options).code
    solution = solve(x, weight, lam, method=method, code=rough + scale * normal(*rough.shape), **options)
    check_optimal(solution, case)
    assert case != "nonnegative" or solution.code.min() == 0


@pytest.mark.parametrize("case", ["image", "line"])
def test_an_unbatched_signal(method, case):
    x, weight, lam, options = CASES[case]
    batched, alone = (solve(signal, weight, lam, method=method, **options) for signal in (x[:1], x[0]))
    assert torch.equal(alone.code, batched.code[0])
    assert solve(x[0], weight, lam, method=method, code=alone.code, **options).objective <= alone.objective * 1.0001


@pytest.mark.parametrize(
    ("x_unit", "weight_unit", "mask_unit"), [(1e25, 1, 1), (1e-25, 1e-20, 1), (1, 1e25, 1e-25), (300, 1e-3, 1e22)]
)
def test_scales_whose_squares_leave_float32(method, x_unit, weight_unit, mask_unit):
    lam, mask = LAM * x_unit * weight_unit * mask_unit**2, torch.tensor(float(mask_unit))
    solution = solve(x_unit * X, weight_unit * WEIGHT, lam, mask=mask, method=method)
    unit = (x_unit * mask_unit) ** 2
    samples = solution.samples._replace(
        objective=solution.samples.objective / unit, bound=solution.samples.bound / unit
    )
    code = solution.code.double() * weight_unit / x_unit
    check_optimal(solution._replace(code=code, objective=solution.objective / unit, samples=samples), "image")


def test_a_code_that_its_dtype_cannot_hold_is_not_called_converged(method):
    assert not solve(1e30 * X, 1e-30 * WEIGHT, LAM, method=method).converged
    assert not solve((1e3 * X).half(), (1e-3 * WEIGHT).half(), LAM, method=method).converged


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(method, dtype):
    x, weight = X.to(dtype), WEIGHT.to(dtype)
    solution = solve(x, weight, LAM, method=method)
    found = float(objectives(x, weight, LAM, solution.code).sum())
    assert (solution.converged, solution.code.dtype) == (True, dtype)
    assert solution.objective == pytest.approx(found, rel=1e-6)
    assert found <= 1.001 * solve(x.double(), weight.double(), LAM, tolerance=1e-6).objective


@pytest.mark.parametrize("tolerance", [1e-3, 1e-9])
def test_float64(method, tolerance):
    solution = solve(X.double(), WEIGHT.double(), LAM, method=method, tolerance=tolerance)
    assert solution.code.dtype == torch.float64
    check_optimal(solution, "image", tolerance)


@pytest.mark.parametrize(
    ("x", "weight", "lam"),
    [(X, WEIGHT, 1e3), (X, WEIGHT, math.inf), (X, 0 * WEIGHT, LAM), (X, 0 * WEIGHT, 0), (0 * X, WEIGHT, 0)],
)
@pytest.mark.parametrize("start", [None, normal(3, 5, 9, 7)])
def test_a_zero_code_where_nothing_pays(method, x, weight, lam, start):
    solution = solve(x, weight, lam, method=method, code=start)
    assert solution.converged
    assert not solution.code.any()
    assert solution.objective == pytest.approx(float(x.square().sum()) / 2)


def test_an_exact_fit_with_no_penalty(method):
    solution = solve(X, WEIGHT, 0, padding=2, method=method)
    assert solution.converged
    assert objectives(X, WEIGHT, 0, solution.code, padding=2).sum() < 1e-9 * X.square().sum()


@pytest.mark.parametrize("lam", [0, 1e-36])
def test_a_faint_atom_is_not_taken_for_a_zero_one(method, lam):
    weight = torch.tensor([[[1, 1]], [[1e-25, -1e-25]]])  # The two fit any signal.
    solution = solve(normal(1, 1, 8), weight, lam, stride=2, method=method, max_iterations=50)
    assert solution.converged == (solution.objective < 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("difference", [1e-6, 0.3])
@pytest.mark.parametrize(("stride", "padding"), [(4, 0), (3, 0), (4, 1)])
def test_zero_lam_verdict_is_proven(method, dtype, difference, stride, padding):
    """With two nearly equal atoms, the gradient vanishes far from the optimum."""
    x, atom = normal(1, 1, 10, 14).to(dtype), normal(1, 1, 4, 4).to(dtype)
    weight, geometry = (
        torch.cat([atom, atom + difference * normal(1, 1, 4, 4, seed=1)]),
        {"stride": stride, "padding": padding},
    )
    solution = solve(x, weight, 0, method=method, max_iterations=200, **geometry)
    basis = torch.eye(solution.code.numel()).double().view(-1, *solution.code.shape[1:])
    matrix = reference.synthesize(basis, weight.double(), x.shape[2:], **geometry).flatten(1).T
    fit = matrix @ torch.linalg.lstsq(matrix, x.double().flatten(), driver="gelsd").solution
    optimum = float((fit - x.flatten()).square().sum() / 2)
    assert solution.samples.bound <= optimum * (1 + 1e-9)
    assert solution.converged == (difference == 0.3 and padding == 0)
    assert not solution.converged or solution.objective <= 1.001 * optimum


def test_a_stride_beyond_the_signal_leaves_one_needle(method):
    found, expected = (solve(X, WEIGHT, LAM, stride=n, method=method) for n in (8192, 11))
    assert found.code.any()
    assert torch.equal(found.code, expected.code)


def test_an_empty_batch(method):
    solution = solve(X[:0], WEIGHT, LAM, mask=X[:0], code=torch.zeros(0, 5, 9, 7), method=method)
    assert solution.code.shape == (0, 5, 9, 7)
    assert solution[1:4] == (0, 0, True)


def test_masked_pixels_may_be_nan(method):
    mask = (normal(3, 1, 11, 9) > 0) & torch.tensor([True, True, False]).view(3, 1, 1, 1)
    clean, holed = (solve(x, WEIGHT, LAM, mask=mask, method=method) for x in (X, X.where(mask, math.nan)))
    assert holed.converged
    assert torch.equal(clean.code, holed.code)


def test_autograd_autocast_and_strides_change_nothing(method):
    expected = solve(X, WEIGHT, LAM, method=method).code
    x, weight = (tensor.mT.contiguous().mT.requires_grad_() for tensor in (X, WEIGHT))
    with torch.autocast("cpu"):
        code = solve(x, weight, torch.tensor(LAM, dtype=torch.float64, requires_grad=True), method=method).code
    assert not code.requires_grad
    assert torch.equal(code, expected)
    with torch.inference_mode():
        assert torch.equal(solve(X, WEIGHT, LAM, method=method).code, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X.where(X < 2, math.nan)}, ValueError, "x holds a NaN"),
        ({"x": X.where(X < 2, -math.inf)}, ValueError, "x holds a NaN or an infinity"),
        ({"weight": WEIGHT / 0}, ValueError, "weight holds a NaN"),
        ({"mask": X / 0}, ValueError, "mask holds a NaN"),
        ({"code": torch.full((3, 5, 9, 7), math.nan)}, ValueError, "code holds a NaN"),
        ({"code": torch.zeros(3, 5, 9, 8)}, ValueError, r"code has shape .* expected \(3, 5, 9, 7\)"),
        ({"mask": torch.ones(4)}, ValueError, "mask has shape"),
        ({"x": X[:, :1]}, ValueError, "x has shape"),
        ({"x": X[..., :2]}, ValueError, "to hold the"),
        ({"x": X.numpy()}, TypeError, "x is a ndarray"),
        ({"x": X.byte()}, TypeError, "x has dtype torch.uint8"),
        ({"lam": -1}, ValueError, "lam is -1"),
        ({"lam": math.nan}, ValueError, "lam is nan"),
        ({"lam": torch.ones(5)}, TypeError, "expected one number"),
        ({"stride": 0}, ValueError, "stride is"),
        ({"stride": 8192, "padding": 2**31}, ValueError, "padding adds"),
        ({"tolerance": -1}, ValueError, "tolerance is"),
        ({"max_iterations": 1.5}, TypeError, "max_iterations is"),
        ({"method": "admm"}, ValueError, "method is 'admm'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        solve(**{"x": X, "weight": WEIGHT, "lam": LAM} | change)


def test_without_the_kernels_fista_serves(monkeypatch):
    def load(name):
        raise ImportError("no compiler")

    monkeypatch.setattr(lobcod.native, "load", load)
    monkeypatch.setattr(lobcod, "refusal", lobcod.refusal.__wrapped__)
    check_optimal(solve(X, WEIGHT, LAM), "image")
    with pytest.raises(RuntimeError, match="no compiler"):
        solve(X, WEIGHT, LAM, method="lobcod")


def test_the_layers_end_where_the_unfolded_sweeps_do(method):
    weights, lams = [WEIGHT.double(), unit_atoms(4, 5, 3, 3).double()], [LAM, 0.1]
    geometry, x = {"strides": [2, 1], "paddings": 1}, X[:1].double()
    solutions = ml_solve(x, weights, lams, nonnegative=True, method=method, tolerance=1e-9, **geometry)
    swept = reference.ml_lobcod(x, weights, [0.2 * lam for lam in lams], 0.2, iterations=1000, **geometry)
    for solution, code in zip(solutions, swept, strict=True):
        assert solution.converged
        assert (solution.code - code).norm() < 1e-3 * code.norm()
    again = ml_solve(x, weights, lams, nonnegative=True, codes=[s.code for s in solutions], method=method, **geometry)
    assert [solution.iterations for solution in again] == [0, 0]


def test_a_layer_converges_only_with_those_before_it(method):
    x, weights = torch.stack([0 * X[0], X[1]]), [WEIGHT, unit_atoms(4, 5, 3, 3)]
    last = ml_solve(x, weights, [LAM, 1e3], method=method, max_iterations=1)[-1]
    assert last.iterations == 0
    assert (last.converged, last.samples.converged.tolist()) == (False, [True, False])


def test_a_layers_error_names_the_layer():
    with pytest.raises(ValueError, match=r"weights\[1\]"):
        lobcod_ops.ml_solve(X, [WEIGHT, WEIGHT], LAM)
