"""FISTA's and the detector's Triton kernels compile with the arguments that their launchers pass. This needs no GPU."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from equivalence import require

SHARED_MEMORY = {86: 99 * 1024, 90: 227 * 1024}


def run_launchers():
    from lobcod_ops.backends.plain import PlainKernels
    from lobcod_ops.solvers.arguments import pose
    from lobcod_ops.solvers.fista.fused_iteration import compute_fused_dual_bound, run_fused_iterations
    from lobcod_ops.solvers.fista.iteration import create_state
    from sed.models.gru import BidirectionalGRU

    for signal, weight in [((1, 1, 40, 40), (84, 1, 8, 8)), ((1, 2, 99), (8, 2, 5)), ((2, 3, 9, 9), (4, 3, 8, 8))]:
        problem, _ = pose(torch.ones(signal), torch.ones(weight), 1.0, 1, 0, None, False)
        problem = problem._replace(kernels=PlainKernels(problem.geometry, torch.float32, problem.x.device))
        state = run_fused_iterations(problem, create_state(problem, problem.zero_code()), 1)
        compute_fused_dual_bound(problem, state.residual, problem.lam, 1)
    BidirectionalGRU(8, 64, 1).run_with_triton(torch.ones(2, 3, 8)).sum().backward()


def compile_kernels(capability):
    """Each launch compiles for the given GPU, and runs nothing."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver, run, reports = mock.Mock(), triton.JITFunction.run, {}
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)

    def compile_kernel(kernel, *arguments, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        report = {"name": binary.name, "registers": registers, "stack": stack, "shared": binary.metadata.shared}
        reports[binary.hash] = report | {"uses_tensor_cores": "mma" in binary.asm["ptx"]}

    card = mock.Mock(shared_memory=SHARED_MEMORY[capability])
    with (
        mock.patch.object(triton.JITFunction, "run", compile_kernel),
        mock.patch("lobcod_ops.solvers.fista.thin_layer.card_of", return_value=card),
    ):
        run_launchers()
    return list(reports.values())


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_compile_without_spills(capability):
    """In a subprocess, since this process may have handed the kernels to the interpreter."""
    require("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(__file__).parents[1])}
    kernels = json.loads(subprocess.check_output([sys.executable, __file__, str(capability)], env=environment))
    assert len({kernel["name"] for kernel in kernels}) == 9
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["shared"] > SHARED_MEMORY[capability]] == []
    assert {kernel["name"] for kernel in kernels if kernel["uses_tensor_cores"]} == {"shrink_and_synthesize"}


if __name__ == "__main__":
    print(json.dumps(compile_kernels(int(sys.argv[1]))))
