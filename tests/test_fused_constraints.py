"""Modules whose norms and step sizes come from one Triton launch: on a GPU, or else in Triton's interpreter."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from equivalence import require
from lobcod_ops.nn import LayeredBPNet, MLFISTANet, MLISTANet, MLLISTANet, MLLoBCoDNet, SparseCoding1d, SparseCoding2d
from lobcod_ops.nn.frequencies import NormSpec
from lobcod_ops.nn.norm import fused, search

pytestmark = pytest.mark.usefixtures("without_tf32")
on_gpu = pytest.mark.gpu
NETWORK = {"in_channels": 1, "atoms": [3, 2], "kernel_sizes": 2, "axes": 1, "threshold": 0.01}
MODULES = {
    "untied": lambda: SparseCoding1d(1, 3, 4, 2, iterations=1, shared=False, tied=False, step_size=[0.9, 1.1]),
    "network": lambda: MLLoBCoDNet(**NETWORK, beta=0.4),
    "fista": lambda: SparseCoding2d(3, 20, 5, 2, 2, momentum=True),
    **{kind.__name__: functools.partial(kind, **NETWORK) for kind in (LayeredBPNet, MLISTANet, MLFISTANet, MLLISTANet)},
}


@pytest.fixture(params=[pytest.param("cpu", id="interpreter"), pytest.param("cuda", id="gpu", marks=on_gpu)])
def device(request, monkeypatch):
    require("triton")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU")
    monkeypatch.setattr(fused, "_DEVICE_TYPE", request.param)
    return request.param


def create_module(name, device):
    torch.manual_seed(0)
    module = MODULES[name]()
    for parameter in module.parameters():
        parameter.data.mul_(1 + 0.3 * torch.randn_like(parameter))
    return module.to(device), torch.randn((2, 3, 12, 12) if name == "fista" else (2, 1, 12)).to(device)


def create_reference(module, x):
    reference = copy.deepcopy(module).cpu().double()
    reference.backend = "reference"
    return reference, x.cpu().double()


def run_step(module, x):
    output = module(x)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [output, *torch.autograd.grad(output.sin().sum(), parameters)]


def assert_near(actual, expected, tolerance=1e-4):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False)


@pytest.mark.parametrize("name", ["untied", "network"])
def test_step_takes_one_launch_each_way_and_matches_float64(name, device):
    from lobcod_ops.nn.norm.triton import launcher

    module, x = create_module(name, device)
    assert_near(run_step(module, x), run_step(*create_reference(module, x)))
    with mock.patch.object(launcher, "launch", wraps=launcher.launch) as launch:
        run_step(module, x)
    assert launch.call_count == 2


def test_double_backward_and_batched_grads_match_float64(device):
    def compute_grads(module, x):
        output, parameters = module(x), list(module.parameters())
        seeds = torch.stack([output.detach(), output.detach().cos()])
        batched = torch.autograd.grad(output, parameters, seeds, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(output.sin().sum(), parameters, create_graph=True)
        return batched, torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)

    module, x = create_module("untied", device)
    assert_near(compute_grads(module, x), compute_grads(*create_reference(module, x)), 1e-3)


def test_frozen_and_unused_parameters_get_no_gradient(device):
    module, _ = create_module("untied", device)
    module.step_logit.requires_grad_(False)
    operands = [module.weight, module.step_logit, module.synthesis]
    atoms, step_size, _ = fused.try_constrain(operands, [module.norm.spec, 1.8, module.norm.spec])
    atoms.sum().backward()
    assert not step_size.requires_grad
    assert [operand.grad is not None for operand in operands] == [True, False, False]


def test_float16_and_strided_weights_match_float64(device):
    weight = torch.randn(2, 3, 4, device=device).half().permute(1, 0, 2).requires_grad_()
    exact, norm = weight.detach().cpu().double().requires_grad_(), SparseCoding1d(2, 3, 4, 2).norm
    (actual,), expected = fused.try_constrain([weight], [norm.spec]), norm.normalize(exact)
    assert actual.dtype == torch.float16
    assert_near(actual, expected, 2e-3)
    assert_near(torch.autograd.grad(actual.sum(), weight), torch.autograd.grad(expected.sum(), exact), 2e-3)


def test_overridden_atoms_are_used():
    class NonNegativeCoding(SparseCoding1d):
        def atoms(self):
            return super().atoms().abs()

    layer, x = NonNegativeCoding(1, 3, 4, iterations=0, shrink="none"), torch.randn(2, 1, 9)
    assert_close(layer(x), torch.conv1d(x, layer.atoms()))


@pytest.mark.parametrize("fault", ["no C compiler", "errors of its result"])
def test_kernel_that_fails_its_trial_falls_back_with_warning(fault, device, monkeypatch):
    def launch_wrongly(variant, device, grid, operands, grads, results, *buffers):
        if fault == "no C compiler":
            raise RuntimeError(fault)
        for result in results:
            result.fill_(1)

    monkeypatch.setattr("lobcod_ops.nn.norm.triton.launcher.launch", launch_wrongly)
    monkeypatch.setattr(search, "_launchers", {})
    module, x = create_module("untied", device)
    with pytest.warns(UserWarning, match=fault):
        assert_near(run_step(module, x), run_step(*create_reference(module, x)))


SMALL_SPECS = ((torch.Size([2, 1, 2]), torch.float32, NormSpec((1,))),)


def test_trial_rejects_backward_that_returns_zeros(device, monkeypatch):
    monkeypatch.setattr(
        "lobcod_ops.nn.norm.triton.launcher.Launcher.run_backward",
        lambda self, operands, *arguments, **options: [torch.zeros_like(operand) for operand in operands],
    )
    with pytest.warns(UserWarning, match="failed its trial"):
        assert search._create_launcher(SMALL_SPECS, torch.empty(0, device=device).device) is None


def test_capture_uses_kernel_only_after_its_trial(device, monkeypatch):
    monkeypatch.setattr(search, "_launchers", {})
    monkeypatch.setattr(search, "_is_capturing", is_capturing := mock.Mock(return_value=True))
    monkeypatch.setattr(search, "_check_launcher", check := mock.Mock())
    get_launcher = functools.partial(search.get_launcher, SMALL_SPECS, torch.empty(0, device=device).device)
    assert get_launcher() is None
    is_capturing.return_value = False
    launcher = get_launcher()
    is_capturing.return_value = True
    assert launcher is not None and get_launcher() is launcher
    check.assert_called_once()


@on_gpu
@pytest.mark.parametrize("name", MODULES)
def test_gpu_step_matches_float64_and_never_waits(name):
    module, x = create_module(name, "cuda")
    expected = run_step(*create_reference(module, x))
    for _ in range(3):
        assert_near(run_step(module, x), expected)
    torch.cuda.set_sync_debug_mode("error")
    try:
        module.beta = 0.4
        actual = run_step(module, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(actual, expected)


@on_gpu
@pytest.mark.parametrize("name", ["untied", "network"])
def test_cuda_graph_follows_changed_weights(name):
    module, x = create_module(name, "cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step(module, x)
    with torch.cuda.graph(graph, stream=stream):
        actual = run_step(module, x)
    for _ in range(2):
        for parameter in module.parameters():
            parameter.data.mul_(1 + 0.3 * torch.randn_like(parameter))
        graph.replay()
        assert_near(actual, run_step(*create_reference(module, x)))


@on_gpu
def test_concurrent_streams_give_identical_atoms():
    layer = SparseCoding2d(1, 32, 7, 2, iterations=9, shared=False, device="cuda")
    layer.weight.data.normal_()
    expected, streams, results = layer.atoms(), [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 30:
        with torch.cuda.stream(stream):
            results.append(layer.atoms())
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@on_gpu
@pytest.mark.parametrize("mode", ["compile", "checkpoint", "autocast"])
def test_gpu_mode_matches_float64(mode):
    module, x = create_module("untied", "cuda")
    expected = run_step(*create_reference(module, x))
    module.forward = {
        "compile": torch.compile(module.forward, fullgraph=True, backend="aot_eager"),
        "checkpoint": functools.partial(checkpoint, module.forward, use_reentrant=False),
        "autocast": torch.autocast("cuda", torch.float16)(module.forward),
    }[mode]
    assert_near(run_step(module, x), expected, 2e-2 if mode == "autocast" else 1e-4)
