"""Checks that a back end computes what the float64 reference does. `cases` has the cases to run them on.

The error of an output or a gradient is `‖error‖₂ / ‖reference‖₂`, leaving out entries at a kink of the shrink. It
must be within the bound, or within twice PyTorch's own error at the same precision where that is larger.
"""

import contextlib
import math
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import Tensor

import lobcod_ops
from lobcod_ops import backends, program, reference
from lobcod_ops.backends.base import Kernels
from problems import problem_for


def require(backend):
    """Skip the test if a back end is not installed. In CI, fail it, unless only nvcc is missing."""
    if backend not in ("auto", "reference") and isinstance(reason := backends._load(backend), str):
        is_optional = backend == "cuda" and "cuda" not in os.environ.get("LOBCOD_REQUIRE", "").split(",")
        end_test = pytest.fail if os.environ.get("CI") == "true" and not is_optional else pytest.skip
        end_test(f"the {backend} back end: {reason}")


def check_case(case, backend, device="cpu", dtype=torch.float32, bound=None, tf32=False):
    """Check a case's outputs and every gradient. Returns their errors by name."""
    problem, bound = prepare(case, dtype, bound, tf32)
    errors = errors_of(problem, run(problem, backend, device, dtype, tf32))
    bounds = dict.fromkeys(errors, bound)
    if problem.meets_kinks:
        # A share of about `bound` of the slopes flips, each by its whole size.
        bounds |= {name: math.sqrt(bound) for name in errors if not name.startswith("output")}
    if not all(errors[name] <= bounds[name] for name in errors):
        with convolution_precision(tf32):
            own = errors_of(problem, problem.results(*problem.forward(reference, device, dtype)))
        failures = [
            f"{name}: error {error:.2e}, bound {bounds[name]:.1e}, PyTorch's own {own[name]:.2e}"
            for name, error in errors.items()
            if not (error <= bounds[name] or error <= 2 * own[name] < math.inf)
        ]
        assert not failures, "\n".join([f"{backend} differs from the reference on {case!r}", *failures])
    return errors


def check_nan_stays_in_its_sample(case, backend, device="cpu", dtype=torch.float32, bound=None):
    """A NaN in one sample's signal or code shows in that sample's outputs, and changes no other sample."""
    clean, bound = prepare(case, dtype, bound, False)
    others = [sample for sample in range(case.signal[0]) if sample != 1]
    for source in sorted({"x", "code"} & set(clean.arguments)):
        poisoned = clean.arguments[source].clone()
        poisoned[1, 0].view(-1)[[0, -1]] = math.nan  # Next to both neighbours.
        problem = replace(clean, arguments=clean.arguments | {source: poisoned})
        results = run(problem, backend, device, dtype)
        for j, expected in enumerate(problem.forward(reference, "cpu", torch.float64)[1]):
            assert expected.isnan().any()
            assert results[f"output {j}"].cpu()[expected.isnan()].isnan().all(), f"output {j} lost a NaN in {source}"
        for name, result in results.items():
            if name in ("x", "code") or name.startswith("output"):
                error = relative_error(result[others], clean.expected[name][others])
                assert error <= bound, f"a NaN in {source} changed {name} of another sample"


def check_repeats(case, backend, device="cpu", dtype=torch.float32, repeats=3):
    """The same call gives the same bits, which a race or a sum in no fixed order would not."""
    problem, _ = prepare(case, dtype, None, False)
    first = run(problem, backend, device, dtype)
    for _ in range(repeats - 1):
        for name, result in run(problem, backend, device, dtype).items():
            assert torch.equal(result, first[name]), f"{name} differs from one run to the next"


def prepare(case, dtype, bound, tf32):
    """A case's problem, and the bound on its errors."""
    if dtype in (torch.float32, torch.float64) and not tf32:
        return problem_for(case, dtype, 1e-5), bound or (1e-5 if dtype == torch.float32 else 1e-12)
    epsilon = torch.finfo(torch.float16 if tf32 else dtype).eps  # TF32 has as many digits as float16.
    return problem_for(case, dtype, 4 * epsilon), bound or 2 * epsilon


def run(problem, backend, device, dtype, tf32=False):
    """A back end's outputs and gradients by name, once it is seen to have kept its side of the interface."""
    require(backend)
    with convolution_precision(tf32), nan_in_new_tensors():
        given, outputs = problem.forward(lobcod_ops, device, dtype, backend=backend)
        results = problem.results(given, outputs)
        if backend == "cpu" and problem.case.signal[0] < 8:  # The first pass walked, and the second is recorded.
            again = problem.results(*problem.forward(lobcod_ops, device, dtype, backend=backend))
            torch.testing.assert_close(again, results, rtol=0, atol=0, equal_nan=True)
    for output in outputs:
        assert (output.dtype, output.device.type) == (dtype, torch.device(device).type)
        assert output.movedim(1, -1).is_contiguous(), "an output is not channels-last"
    for name, tensor in given.items():
        if isinstance(tensor, Tensor) and problem.case.layout != "expanded":
            original = problem.arguments[name].to(tensor)
            assert torch.allclose(tensor, original, rtol=0, atol=0, equal_nan=True), f"{name} was written to"
    return results


def errors_of(problem, results):
    assert results.keys() == problem.expected.keys()
    return {
        name: relative_error(result, problem.expected[name], problem.left_out if name == "output 0" else None)
        for name, result in results.items()
    }


def relative_error(result, expected, left_out=None):
    """NaN if the result holds one, even at a kink. Where the reference is all zeros, so must the result be."""
    assert result.shape == expected.shape
    difference = result.detach().cpu().double() - expected
    error = (difference if left_out is None else difference * ~left_out).norm()
    return 0.0 if error == 0 else (error / expected.norm()).item()


@contextlib.contextmanager
def nan_in_new_tensors():
    """So that an element which a kernel leaves unwritten fails the test."""

    def poisoned(kernels):
        empty = kernels.empty
        return mock.patch.object(kernels, "empty", lambda self, shape: empty(self, shape).fill_(math.nan))

    program._remembered.cache_clear()  # Or passes that were recorded without it would be replayed.
    with contextlib.ExitStack() as stack:
        for kernels in {Kernels, backends._load("cpu")}:
            if not isinstance(kernels, str):
                stack.enter_context(poisoned(kernels))
        yield


@contextlib.contextmanager
def convolution_precision(tf32):
    settings = torch.backends.cudnn.conv
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
