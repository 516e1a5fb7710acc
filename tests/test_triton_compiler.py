"""What the compiler makes of the Triton kernels for each kind of card. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from equivalence import require

TESTS = Path(__file__).parent
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module", params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request):
    """In a process of its own, since this one may have handed the kernels to the interpreter."""
    require("triton")
    capability = request.param
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": f"{TESTS.parent}{os.pathsep}{TESTS}"}
    command = [sys.executable, TESTS / "triton_report.py", str(capability), str(SHARED_MEMORY[capability])]
    kernels = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    assert {kernel["name"] for kernel in kernels} >= {"pack", "convolve", "fold", "correlate"}
    return capability, kernels


def test_fits_shared_memory(compiled):
    capability, kernels = compiled
    assert [kernel for kernel in kernels if kernel["shared_memory"] > SHARED_MEMORY[capability]] == []


def test_spills_no_registers(compiled):
    assert [kernel for kernel in compiled[1] if kernel["stack"]] == []


def test_products_run_on_tensor_cores(compiled):
    capability, kernels = compiled
    for kernel in kernels:
        if kernel["name"] in ("convolve", "correlate"):
            whole_warp_groups = capability == 90 and kernel["rows"] >= 64
            assert kernel["matrix_instructions"] == ["HGMMA" if whole_warp_groups else "HMMA"], kernel


def test_aligned_products_load_16_bytes_at_a_time(compiled):
    aligned = [kernel for kernel in compiled[1] if kernel["name"] in ("convolve", "correlate") and kernel["is_aligned"]]
    assert aligned
    assert [kernel for kernel in aligned if kernel["has_narrow_copies"]] == []


def test_hopper_products_use_float16_and_tma(compiled):
    capability, kernels = compiled
    readers = [kernel for kernel in kernels if kernel["reads_copy"]]
    assert [kernel["uses_tma"] for kernel in readers] == ([False, False, True, True] if capability == 90 else [])
    assert all(kernel["multiplies_float16"] for kernel in readers)
