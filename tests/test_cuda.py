"""The built CUDA module: what its machine code shows, and what only a GPU can. test_equivalence.py has the values."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lobcod_ops
from equivalence import convolution_precision, relative_error, require
from lobcod_ops import reference
from lobcod_ops.backends import cuda_plan, native
from lobcod_ops.geometry import fit

KERNELS = [(name, precision) for name in ("step", "corr") for precision in (cuda_plan.TF32, cuda_plan.EXACT)]


@pytest.fixture(autouse=True)
def built():
    require("cuda")


@functools.cache
def cuobjdump(*options):
    triton = importlib.util.find_spec("triton")
    folders = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    path = os.pathsep.join([os.environ["PATH"], *folders])
    if (program := shutil.which("cuobjdump", path=path)) is None:
        pytest.skip("needs cuobjdump")
    command = [program, *options, native.load("cuda").__file__]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True).stdout


def about_kernel(report, name, precision):
    (part,) = [
        part for part in report.split("Function ") if f"{name}_kernelILb{precision.exact:d}" in part.split("\n")[0]
    ]
    return part


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("name", "precision"), KERNELS, ids=lambda value: getattr(value, "exact", value))
class TestMachineCode:
    def test_nothing_spills_and_the_plans_warps_fit(self, architecture, name, precision):
        usage = about_kernel(cuobjdump("-res-usage", "-arch", architecture), name, precision)
        assert "STACK:0 " in usage
        assert int(re.search(r"REG:(\d+)", usage)[1]) * 32 * precision.warps <= 1 << 16

    def test_it_uses_tensor_cores_and_no_atomics(self, architecture, name, precision):
        code = about_kernel(cuobjdump("-sass", "-arch", architecture), name, precision)
        assert "HMMA.1688.F32.TF32" in code
        assert not re.search(r"\b(ATOM[GS]?|REDG?)\.", code)


def test_later_cards_get_ptx():
    assert "sm_90.ptx" in cuobjdump("-lptx")


def test_it_imports_without_a_device_and_a_failed_launch_raises():
    geometry = fit((1, 1, 4, 4), (4, 1, 2, 2), (1, 1), (0, 0), "x", "weight")
    plan = cuda_plan.corr_plan(geometry, cuda_plan.TF32, cuda_plan.Card(1, 1 << 16)).packed
    path = str(Path(native.load("cuda").__file__).parent)
    script = f"import sys; sys.path.append({path!r}); import _cuda; _cuda.corr({plan!r}, [], 0, False, False, 0)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "RuntimeError: a CUDA kernel could not be launched" in result.stderr


def test_a_plan_from_another_build_is_an_error():
    with pytest.raises(ValueError, match="does not match"):
        native.load("cuda").step(b"1234", 0, 0, None, 0, None, False, 0)


def test_it_refuses_cpu_tensors():
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        lobcod_ops.step(torch.ones(1, 1, 8), None, torch.ones(2, 1, 3), 0.1, backend="cuda")


@pytest.mark.gpu
def test_a_captured_training_step_follows_its_inputs():
    torch.manual_seed(0)
    x, weight = torch.randn(3, 1, 40, 40, device="cuda"), torch.randn(21, 1, 5, 5, device="cuda") / 30
    parameters = [weight, torch.full((21,), 0.05, device="cuda"), torch.ones((), device="cuda")]

    def train():
        leaves = [parameter.detach().requires_grad_() for parameter in parameters]
        code = lobcod_ops.encode(x, *leaves, iterations=2, stride=2, backend="cuda")
        return code.detach(), *torch.autograd.grad(code.square().sum(), leaves)

    train()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = train()
    for tensor in (x, *parameters):
        tensor.mul_(0.9)
    graph.replay()
    assert all(torch.equal(replayed, eager) for replayed, eager in zip(captured, train(), strict=True))


@pytest.mark.gpu
def test_a_code_beyond_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 64 << 30:
        pytest.skip("needs 64 GB of free GPU memory")
    torch.manual_seed(0)
    x, weight = torch.randn(3200, 1, 128, 128, device="cuda"), torch.randn(169, 1, 7, 7, device="cuda") / 100

    def last_sample(module, x, weight, **backend):
        weight = weight.detach().requires_grad_()
        code = module.encode(x, weight, 0.0, iterations=1, stride=2, padding=3, shrink="none", **backend)
        return code[-1].detach().cpu(), torch.autograd.grad(code[-1].square().sum(), weight)[0].cpu()

    with convolution_precision(False):
        results = last_sample(lobcod_ops, x, weight, backend="cuda")
    for result, expected in zip(results, last_sample(reference, x[-1:].double(), weight.double()), strict=True):
        assert relative_error(result, expected) < 1e-5
