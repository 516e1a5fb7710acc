"""Each implementation of the spectral norm against float64 SVDs, and the norm of a module whose weights changed."""

import copy
import io
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from calls import DEVICES
from equivalence import require
from lobcod_ops.nn import Dictionary, SparseCoding2d
from lobcod_ops.nn.frequencies import COARSE_OVERSAMPLING, FINE_OVERSAMPLING, NormSpec
from lobcod_ops.nn.norm import plan, reference, search
from lobcod_ops.nn.spectral_norm import SpectralNorm

TESTS = Path(__file__).parent
INSTRUCTION_SETS = ["avx512", "avx2", "portable"]
GPU = pytest.param("cuda", id="gpu", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def compute_svd_norm(weight, stride, oversampling=2 * FINE_OVERSAMPLING):
    """From the stride-1 spectrum, in which a stride makes frequencies aliases. It shares no code with the modules."""
    axes = len(stride)
    grid = [max(1, oversampling * (math.ceil(k / s) - 1)) for k, s in zip(weight.shape[-axes:], stride, strict=True)]
    spectrum = torch.fft.fftn(weight.double(), [n * s for n, s in zip(grid, stride, strict=True)])
    spectrum = spectrum.reshape(*weight.shape[:-axes], *[n for pair in zip(stride, grid, strict=True) for n in pair])
    spectrum = spectrum.movedim(list(range(1 - 2 * axes, 0, 2)), list(range(axes))).flatten(0, axes - 1)
    return torch.linalg.matrix_norm(spectrum.flatten(-1 - axes), 2).max(0).values / math.sqrt(math.prod(stride))


def compute_error(actual, expected):
    return float((actual.detach().cpu().flatten() - expected.detach().flatten()).norm() / expected.detach().norm())


@pytest.fixture
def find_peak(request, monkeypatch):
    name = request.param
    if name == "pytorch":
        monkeypatch.setattr(search, "_import_kernels", lambda name: None)
    elif name in INSTRUCTION_SETS:
        require("cpu")
        from lobcod_ops.backends import cpu

        if name not in cpu.INSTRUCTION_SETS:
            pytest.skip(f"this processor cannot run {name}")
        monkeypatch.setenv("LOBCOD_CPU_ISA", name)
    elif name == "interpreter" and torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU")
    if name != "pytorch":
        monkeypatch.setattr(reference, "find_frequency", None)  # A fallback would pass unnoticed.
    if name not in ("interpreter", "cuda"):
        return search.find_peak
    require("triton")

    def run_triton(weight, spec):
        monkeypatch.setattr(search, "_check_launcher", lambda *arguments: None)  # It would hide a wrong result.
        weight = weight.to("cuda" if name == "cuda" else "cpu")
        launcher = search._create_launcher(((weight.shape, weight.dtype, spec),), weight.device)
        return launcher.get_peak(launcher.run_forward([weight], reuse_counters=True)[1], 0)

    return run_triton


def check_peak(find_peak, shape, stride, oversampling):
    weight = torch.randn(shape, requires_grad=True)
    expected = compute_svd_norm(weight, stride, oversampling)
    peak = find_peak(weight.detach(), NormSpec(stride, oversampling))
    assert compute_error(peak.norm, expected) < 2e-6
    assert compute_error(peak.gradient, torch.autograd.grad(expected.sum(), weight)[0]) < 5e-5


@pytest.mark.parametrize("find_peak", ["pytorch", *INSTRUCTION_SETS, GPU], indirect=True)
@pytest.mark.parametrize(
    ("shape", "stride"),
    [
        ((3, 7, 1, 7, 5), (2, 2)), ((4, 1, 18), (1,)), ((3, 5, 5), (2,)), ((10, 3, 2, 3), (3, 2)), ((1, 1, 1), (1,)),
        ((19, 17, 3, 3), (1, 1)), ((70, 80, 1, 1), (1, 1)), ((5, 7, 1, 9), (1, 1)), ((130, 140, 2), (1,)),
    ],
    ids=str,
)  # fmt: skip
def test_peak_matches_svd(find_peak, shape, stride):
    check_peak(find_peak, shape, stride, FINE_OVERSAMPLING)


@pytest.mark.parametrize("find_peak", ["interpreter"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "stride", "oversampling"),
    [
        ((2, 5, 1, 3, 4), (2, 2), FINE_OVERSAMPLING), ((2, 3, 5), (2,), FINE_OVERSAMPLING),
        ((9, 11, 2), (1,), COARSE_OVERSAMPLING), ((17, 20, 1), (1,), FINE_OVERSAMPLING),
    ],
    ids=str,
)  # fmt: skip
def test_interpreted_peak_matches_svd(find_peak, shape, stride, oversampling, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_EXHAUSTIVE_COST", 0)  # So that small weights have neighbours to refine.
    monkeypatch.setattr("lobcod_ops.nn.norm.triton.schedule._MAX_RESIDENT_ORDER", 16)
    monkeypatch.setattr("lobcod_ops.nn.norm.triton.schedule._TILE_ELEMENTS", 512 if shape[0] > 16 else 4096)
    monkeypatch.setattr(search, "_get_plan", search._get_plan.__wrapped__)
    check_peak(find_peak, shape, stride, oversampling)


@pytest.mark.parametrize("find_peak", [*INSTRUCTION_SETS, GPU], indirect=True)
def test_gradient_is_accurate_for_every_weight_of_a_stack(find_peak):
    """In a tenth of them the iteration ends while rounding is adding a second copy of the eigenvalue."""
    weight = torch.randn(100, 9, 4, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(compute_svd_norm(weight, (1,), FINE_OVERSAMPLING).sum(), weight)
    actual = find_peak(weight.detach(), NormSpec((1,))).gradient.view(weight.shape)
    assert max(map(compute_error, actual, expected)) < 1e-5


def create_hard_weight(name):
    weight = nn.init.dirac_(torch.empty(24, 24, 3, 3))
    if name == "one_large_gain":  # A random vector is almost an eigenvector, and has almost no residual.
        weight[5, 5] *= 1.03
    elif name == "peak_between_frequencies":  # The worst case of the coarse grid, where it is 2% low on each axis.
        angles = torch.arange(3.0)[:, None] * math.pi / 16 + torch.arange(3.0) * math.pi / 16
        window = torch.tensor([1.0, 0.1, 1.0])[:, None] * torch.tensor([1.0, 0.1, 1.0])
        weight[:2, :2] = window * torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()]).view(
            2, 2, 3, 3
        )
    elif name == "zero_mean":
        weight = torch.randn(6, 1, 3, 3)
        weight -= weight.mean((2, 3), keepdim=True)
    elif name != "identity":
        weight = torch.randn(6, 3, 3, 3) * float(name)
    return weight


@pytest.mark.parametrize("find_peak", ["pytorch", *INSTRUCTION_SETS[1:], GPU], indirect=True)
@pytest.mark.parametrize(
    "name", ["identity", "one_large_gain", "peak_between_frequencies", "zero_mean", "1e-9", "1e12"]
)
def test_norm_of_hard_weight_is_within_half_a_percent(find_peak, name):
    weight = create_hard_weight(name)
    peak = find_peak(weight, NormSpec((1, 1)))
    assert 0.995 < float(peak.norm) / float(compute_svd_norm(weight, (1, 1), 16)) < 1.005
    assert float(peak.gradient.cpu().flatten() @ weight.flatten()) == pytest.approx(float(peak.norm), rel=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("find_peak", ["pytorch", "portable", "interpreter", GPU], indirect=True)
def test_non_finite_or_zero_weight_affects_only_its_own_norm(find_peak):
    weight = torch.randn(4, 3, 2, 2)
    weight[0, 0, 0, 0], weight[1, 0, 0, 0], weight[2] = torch.nan, torch.inf, 0
    peak = find_peak(weight, NormSpec((1,)))
    assert not peak.norm[:2].isfinite().any()
    assert peak.norm[2] > 0 and not peak.gradient.view(4, -1)[2].any()
    assert compute_error(peak.norm[3], compute_svd_norm(weight[3], (1,), FINE_OVERSAMPLING)) < 2e-6


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (4, 2, 0), (4, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_malformed_weight_raises_before_any_kernel(shape, dtype):
    with pytest.raises(ValueError, match="weight has shape"):
        SpectralNorm((1,)).normalize(torch.empty(shape, dtype=dtype))


def test_peak_is_independent_of_thread_count():
    threads, peaks = torch.get_num_threads(), []
    weights = [torch.randn(40, 32, 3, 3), torch.randn(8, 3, 5, 5), torch.randn(5, 16, 1, 5, 5)]
    for count in 1, 3:
        torch.set_num_threads(count)
        peaks.append([search.find_peak(weight, NormSpec((1, 1))) for weight in weights])
    torch.set_num_threads(threads)
    assert_close(*peaks, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "stride"), [((3, 2, 3, 2), (1, 1)), ((3, 2, 3, 5), (2, 3)), ((2, 3, 2, 5), (2,)), ((2, 1, 130), (1,))]
)
def test_normalize_has_exact_first_and_second_derivatives(shape, stride):
    weight, normalize = torch.randn(shape, dtype=torch.float64, requires_grad=True), SpectralNorm(stride).normalize
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(normalize, weight, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(normalize, weight, fast_mode=True)


def test_vmap_gives_each_weight_its_norm():
    weights = torch.randn(2, 3, 4, 2, 5)
    actual = torch.vmap(SpectralNorm((2,)), in_dims=1)(weights)
    assert compute_error(actual, compute_svd_norm(weights, (2,), FINE_OVERSAMPLING).T) < 2e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_operator_passes_opcheck(dtype):
    torch.library.opcheck(search.find_peak_op, (torch.randn(2, 4, 3, 3, 3, dtype=dtype), [2, 1], FINE_OVERSAMPLING))


def load_parameters(layer):
    parameters = {
        name: value + 0.8 * layer.weight.std() * torch.randn_like(value) for name, value in layer.named_parameters()
    }
    layer.load_state_dict(parameters, strict=False)
    return layer


def average_parameters(layer):
    average = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for _ in range(5):
        layer.weight.data.add_(torch.randn_like(layer.weight), alpha=0.02)
        average.update_parameters(layer)
    return average.module


def reinitialize(layer):
    nn.init.kaiming_normal_(layer.weight)
    return layer


def materialize(layer):
    parameters = copy.deepcopy(dict(layer.named_parameters()))
    layer.to("meta").to_empty(device=parameters["weight"].device).load_state_dict(parameters, strict=False)
    return layer


def maximize_energy(layer):
    """Rewards any gain that the norm does not see."""
    optimizer = torch.optim.Adam([layer.weight], 0.002)
    for _ in range(150):
        optimizer.zero_grad()
        (-layer.atoms().square().sum()).backward()
        optimizer.step()
    return layer


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", [load_parameters, average_parameters, reinitialize, materialize, maximize_energy])
def test_atoms_have_unit_norm_after_parameters_change(change, device):
    layer = SparseCoding2d(16, 32, 3, device=device).eval()
    layer.atoms()
    assert compute_svd_norm(change(layer).atoms().detach().cpu(), (1, 1), 32) == pytest.approx(1, abs=0.005)


def test_stored_state_keeps_coarse_grid_until_weight_is_replaced():
    stored = load_file(TESTS / "stored/modules/ml_ista_net/state_dict.safetensors")
    stored = {name.removeprefix("layers.0."): value for name, value in stored.items() if name.startswith("layers.0.")}
    layer, restored = Dictionary(2, 4, 4, 2), Dictionary(2, 4, 4, 2)
    layer.load_state_dict(stored)
    coarse = layer.atoms()
    assert compute_svd_norm(coarse.detach(), (2, 2), COARSE_OVERSAMPLING) == pytest.approx(1, abs=1e-5)
    restored.load_state_dict(layer.state_dict())
    restored.load_state_dict({"threshold": stored["threshold"]}, strict=False)
    assert torch.equal(restored.atoms(), coarse)

    layer.refit_norm()
    restored.load_state_dict({"weight": stored["weight"]}, strict=False)
    for module in layer, restored:
        assert compute_svd_norm(module.atoms().detach(), (2, 2)) == pytest.approx(1, abs=0.005)
        assert compute_error(module.atoms(), coarse) > 0.01


def test_module_with_coarse_grid_exports():
    layer, x = SparseCoding2d(2, 4, 3), torch.randn(1, 2, 6, 6)
    layer.norm.select_grid(is_coarse=True)
    torch.export.save(torch.export.export(layer, (x,)), file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), layer(x))


@pytest.mark.parametrize(("capability", "name"), [(80, "streamed"), (86, "scalar"), (90, "wide")])
def test_triton_kernel_compiles_without_spills(capability, name):
    """In a process of its own, since this one may have handed the kernels to the interpreter."""
    require("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(TESTS.parent)}
    command = [sys.executable, TESTS / "norm_kernel_report.py", str(capability), name]
    kernels = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    assert [(kernel["stack"], kernel["shared_memory"] <= 99 * 1024) for kernel in kernels] == [(0, True)] * 2
