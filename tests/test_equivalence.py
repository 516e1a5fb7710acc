"""Every back end against the float64 reference. Select one with `-k cpu`, `-k triton`, `-k cuda` or `-k auto`."""

import pytest
import torch

from cases import BATCHED_CASES, CASES, FULL_SIZE_CASES, LOW_PRECISION_CASES, RANDOM_CASES
from equivalence import check_case, check_nan_stays_in_its_sample, check_repeats

HAS_GPU = torch.cuda.is_available()

# Each target is a back end and a device. Without a GPU, Triton's kernels run in its interpreter.
CPU = {"cpu": ("cpu", "cpu")}
TRITON = {"triton": ("triton", "cuda" if HAS_GPU else "cpu")}
CUDA = {"cuda": ("cuda", "cuda")} if HAS_GPU else {}
AUTO = {"auto_gpu": ("auto", "cuda")} if HAS_GPU else {}
ON_GPU = TRITON | CUDA | AUTO if HAS_GPU else {}


def over(targets, cases):
    """Run a test for each case on each target. The CUDA back end takes only thin layers."""
    rows = [
        pytest.param(case, backend, device, id=f"{label}-{case}", marks=[pytest.mark.gpu] * (device == "cuda"))
        for case in cases
        for label, (backend, device) in targets.items()
        if backend != "cuda" or case.is_thin
    ]
    return pytest.mark.parametrize(("case", "backend", "device"), rows)


@over(CPU | TRITON | CUDA | AUTO, CASES)
def test_float32(case, backend, device):
    check_case(case, backend, device)


@over(CPU, RANDOM_CASES)
def test_random_geometry(case, backend, device):
    check_case(case, backend, device)


@over(CPU | ON_GPU, FULL_SIZE_CASES)
def test_full_size(case, backend, device):
    check_case(case, backend, device)


@over({"auto": ("auto", "cpu")}, CASES + RANDOM_CASES[:100])
def test_float64(case, backend, device):
    check_case(case, backend, device, torch.float64)


@over({"auto": ("auto", "cpu")} | TRITON | AUTO, LOW_PRECISION_CASES)
def test_float16(case, backend, device):
    check_case(case, backend, device, torch.float16)


@over({"auto": ("auto", "cpu")} | (TRITON if HAS_GPU else {}) | AUTO, LOW_PRECISION_CASES)  # The interpreter lacks it.
def test_bfloat16(case, backend, device):
    check_case(case, backend, device, torch.bfloat16)


@over(ON_GPU, LOW_PRECISION_CASES + FULL_SIZE_CASES)
def test_tf32(case, backend, device):
    check_case(case, backend, device, tf32=True)


@over(CPU | TRITON | CUDA | AUTO, BATCHED_CASES)
def test_nan_stays_in_its_sample(case, backend, device):
    check_nan_stays_in_its_sample(case, backend, device)


@over(CPU | (TRITON | CUDA if HAS_GPU else {}), BATCHED_CASES)  # The interpreter runs one program at a time.
def test_repeats_bit_for_bit(case, backend, device):
    check_repeats(case, backend, device, repeats=10)
