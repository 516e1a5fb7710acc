"""FISTA's fused iteration against the float64 one, and its runner on a GPU."""

import contextlib

import pytest
import torch

from equivalence import require
from lasso import normal, objectives, optima, unit_atoms
from lobcod_ops import solve, triton_support
from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.solvers.arguments import pose
from lobcod_ops.solvers.fista import driver, runners
from lobcod_ops.solvers.fista.dual_bound import compute_dual_bound
from lobcod_ops.solvers.fista.iteration import create_state, run_iterations
from lobcod_ops.solvers.precision import full_precision

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # On a CPU, Triton's interpreter runs.
# Positive atoms are correlated, so that the first steps are too long. The code of a sample spans several blocks.
X, WEIGHT = normal(3, 2, 23, 19) * torch.tensor([0, 1, 3]).view(3, 1, 1, 1), unit_atoms(7, 2, 3, 3).abs()
MASK = normal(3, 1, 23, 19)
# The signal, the weight, the stride, the padding, the mask and `nonnegative`.
CASES = {
    "thin": (X, WEIGHT, 1, 0, None, False),
    "thin_strided": (X, unit_atoms(37, 2, 5, 3).abs(), (2, 4), (3, 1), MASK, True),
    "thin_1d": (normal(2, 1, 200), unit_atoms(20, 1, 64).abs(), 1, 9, None, False),
    "wide": (X, unit_atoms(7, 2, 6, 6).abs(), 1, 2, None, False),
    "wide_masked": (X, unit_atoms(7, 2, 6, 6).abs(), 1, 0, MASK, True),
}


def create_problem(case, dtype, device):
    x, weight, stride, padding, mask, nonnegative = CASES[case]
    mask = None if mask is None else mask.to(device, dtype)
    problem, _ = pose(x.to(device, dtype), weight.to(device, dtype), 1.5, stride, padding, mask, nonnegative)
    return problem._replace(lam=problem.lam.to(device))


@pytest.mark.filterwarnings("ignore:invalid value")  # The interpreter's 0 / 0 for the all-zero sample.
@pytest.mark.parametrize("case", CASES)
def test_fused_iterations_and_bound_match_float64(case):
    require("triton")
    from lobcod_ops.solvers.fista import thin_layer
    from lobcod_ops.solvers.fista.fused_iteration import compute_fused_dual_bound, run_fused_iterations

    reference, problem = create_problem(case, torch.float64, "cpu"), create_problem(case, torch.float32, DEVICE)
    problem = problem._replace(kernels=PlainKernels(problem.geometry, torch.float32, DEVICE))
    assert thin_layer.is_supported(problem) == case.startswith("thin")
    options = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False, "check_device": False}
    with full_precision(DEVICE):
        expected, actual = create_state(reference, reference.zero_code()), create_state(problem, problem.zero_code())
        for count in (1, 2, 5):
            expected, actual = run_iterations(reference, expected, count), run_fused_iterations(problem, actual, count)
            torch.testing.assert_close(actual, expected, **options)
        bound = compute_dual_bound(reference, expected.residual, reference.lam, 2)
        torch.testing.assert_close(compute_fused_dual_bound(problem, actual.residual, problem.lam, 2), bound, **options)
    assert expected.code.any()
    assert bound[-1] > 0
    assert expected.steps_since_restart[-1] < 8  # A step was rejected, or the momentum restarted.


@pytest.fixture
def cuda_runner(monkeypatch):
    """Without a GPU, the runner takes CPU tensors. Like a graph, its replay reuses the first function of a key."""
    if DEVICE.type == "cuda":
        return
    require("triton")
    functions = {}

    def replay(key, work, arguments, device):
        copies = [None if tensor is None else tensor.clone() for tensor in arguments]
        return functions.setdefault(key, work)(copies)

    monkeypatch.setattr(driver, "create_runner", runners.CudaRunner)
    monkeypatch.setattr(runners, "replayed", replay)
    monkeypatch.setattr(runners, "can_run_triton", lambda device: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_wrong_fused_iteration_is_replaced_by_pytorch(cuda_runner, monkeypatch):
    from lobcod_ops.solvers.fista import fused_iteration

    monkeypatch.setattr(triton_support, "_check_outcomes", {})
    monkeypatch.setattr(fused_iteration, "run_fused_iterations", lambda problem, state, count: state)
    x, weight = normal(2, 1, 8, 8).float(), unit_atoms(3, 1, 2, 3).float()
    with pytest.warns(UserWarning, match="Triton iteration failed its trial"):
        assert solve(x.to(DEVICE), weight.to(DEVICE), 0.9, method="fista").converged


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_repeated_solves_use_their_own_arguments(dtype, cuda_runner):
    """Later solves replay the CUDA graphs of earlier ones."""
    for seed, lam in enumerate((0.9, 1.2, 0.3, 0.6)[: 4 if DEVICE.type == "cuda" else 2]):
        x, weight = normal(2, 1, 8, 8, seed=seed).to(dtype), unit_atoms(3, 1, 2, 3).roll(seed, -1).to(dtype)
        solution = solve(x.to(DEVICE), weight.to(DEVICE), lam, method="fista")
        actual, optimum = objectives(x, weight, lam, solution.code.cpu()), optima(x, weight, lam)
        assert solution.converged
        torch.testing.assert_close(solution.samples.objective, actual, rtol=1e-5, atol=0)
        assert (actual <= 1.001 * optimum).all()
        assert (solution.samples.bound <= (1 + 2e-6) * optimum).all()


@pytest.mark.gpu
def test_gpu_iterations_do_not_synchronize():
    problem, _ = pose(X.cuda(), WEIGHT.cuda(), 1.5, 1, 0, None, False)
    with full_precision(DEVICE):
        runner = runners.create_runner(problem, problem.zero_code())
        runner.run_iterations(10)
        first_objective = runner.compute_objective()
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.run_iterations(50)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert runner.compute_objective().sum() < first_objective.sum()
