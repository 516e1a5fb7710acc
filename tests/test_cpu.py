"""The CPU kernels beyond the equivalence suite: each algorithm, instruction set and number of threads."""

import math
import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import lobcod_ops
from cases import BATCHED_CASES, GEOMETRIES, RANDOM_CASES, STACK, single
from equivalence import check_case, check_nan_stays_in_its_sample, check_repeats, relative_error
from lobcod_ops import reference

pytest_plugins = ["cpu_fixtures"]

FORCED = ("direct", "sparse", "tiles", "unfolded", "strips")

# Each is larger than a block, so that sums cross the edges between blocks and between threads.
MANY_BLOCKS = [
    single("long_kernel", (1, 12, 23, 290), 21, (3, 12), 2, (0, 5)),
    single("square", (2, 9, 45, 43), 18, (3, 3), 1, 1),
    single("strided", (1, 8, 70, 61), 16, (4, 4), 2, 1),
    single("five_by_five", (1, 7, 41, 38), 10, (5, 5), 1, 2),
    single("small_samples", (37, 6, 12, 12), 17, (6, 6), 2),
    single("thin_many_atoms", (1, 1, 61, 67), 169, (7, 7), 2, 3),
    single("gaps_between_rows", (1, 5, 90, 77), 9, (2, 5), (3, 2), (4, 1)),
    single("tall_kernel", (2, 9, 40, 17), 12, (7, 1), 1, (3, 0)),
    single("few_needles", (3, 48, 5, 4), 131, (3, 4), (2, 1), 1),
    single("halo_above_block", (1, 2, 2100), 5, (700,), 1, 20),
    single("line", (1, 10, 3000), 12, (16,), 2, 7),
    single("strands_of_unequal_length", (2, 3, 49, 70), 35, (11, 4), (1, 3), (5, 1)),
    single("short_phases", (2, 19, 23, 25), 20, (5, 3), 2, 1),
    single("one_needle", (2, 37, 4, 5), 70, (4, 5), 1, 0),
]
# Rows of whole panels are added to the window in place, where these strides make vectors overlap by a part.
OVERLAPS = [single(f"overlap_at_{stride}", (1, 1, 64 + 12 * stride), 3, (64,), stride) for stride in (3, 13, 41, 62)]


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable", "emulated512"])
@pytest.mark.parametrize("case", [*GEOMETRIES, *MANY_BLOCKS, *OVERLAPS, STACK], ids=str)
def test_every_algorithm_on_every_instruction_set(force, case, instruction_set):
    for policy in FORCED:
        force(policy, 1, instruction_set)
        check_case(case, "cpu")


@pytest.mark.parametrize("case", RANDOM_CASES[:120] + MANY_BLOCKS, ids=str)
def test_every_algorithm_on_several_threads(force, case):
    draw = random.Random(case.name)
    for policy in FORCED:
        force(policy, draw.choice([2, 3, 4, 6]))
        check_case(case, "cpu")


@pytest.mark.parametrize("policy", FORCED)
@pytest.mark.parametrize("case", [*BATCHED_CASES, single("whole_vectors", (3, 16, 5, 6), 9, (3, 3), 1, 1)], ids=str)
def test_nan_stays_in_its_sample_and_results_repeat(force, case, policy):
    force(policy, 2)
    check_nan_stays_in_its_sample(case, "cpu")
    check_repeats(case, "cpu")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_accurate(function, *tensors, **settings):
    """Within 1e-5 of float64, or within twice PyTorch's own float32 error."""
    expected = getattr(reference, function)(*(t if t is None else t.double() for t in tensors), **settings)
    own = relative_error(getattr(reference, function)(*tensors, **settings), expected)
    found = getattr(lobcod_ops, function)(*tensors, **settings, backend="cpu")
    assert relative_error(found, expected) <= max(1e-5, 2 * own)


TILED_KERNELS = [((3, 3), 1), ((4, 4), 2), ((5, 5), 1), ((3, 12), 2), ((1, 3), 1)]


@pytest.mark.parametrize("policy", ["direct", "tiles", "strips"])
@pytest.mark.parametrize(("kernel", "stride"), TILED_KERNELS)
def test_large_offsets_and_wide_ranges(force, kernel, stride, policy):
    force(policy)
    x, code, weight = normal(1, 32, 20, 400), normal(1, 64, 10, 1000), normal(64, 32, *kernel)
    balanced = weight - weight.mean((2, 3), keepdim=True)  # An offset cancels, and leaves its rounding errors.
    for signal, atoms in ((x + 1e4, weight), (x + 100, balanced), (x * (3 * x.flip(3)).exp(), weight)):
        assert_accurate("step", signal, None, atoms, torch.zeros(()), stride=stride, shrink="none")
    for values, atoms in ((code + 1e4, weight), (code + 100, balanced), (code * (3 * code.flip(3)).exp(), weight)):
        assert_accurate("synthesize", values, atoms, stride=stride)


@pytest.mark.parametrize("policy", FORCED)
@pytest.mark.parametrize(("channels", "kernel", "stride"), [(1, 5, 1), (3, 7, 2), (128, 3, 1)])
def test_zero_sum_atoms_on_a_drifting_offset(force, channels, kernel, stride, policy):
    force(policy)
    weight = normal(16, channels, kernel, kernel)
    x = normal(2, channels, 21, 40) + torch.linspace(300, 301, 40) * normal(2, channels, 1, 1)
    balanced = weight - weight.mean((2, 3), keepdim=True)
    assert_accurate("step", x, None, balanced, torch.zeros(()), stride=stride, shrink="none")


@pytest.mark.parametrize("length", [length * 2**n for length in range(5, 10) for n in (1, 2, 3)])
def test_fourier_tiles_of_each_size(force, length):
    """A signal of one tile's length is likely to get that tile."""
    force("tiles")
    weight = normal(9, 11, length // 2)
    assert_accurate("step", normal(70, 11, length), normal(70, 9, length // 2 + 1), weight, torch.ones(()))


@pytest.mark.parametrize("policy", FORCED)
@pytest.mark.parametrize(("kernel", "stride"), TILED_KERNELS)
def test_silence_gives_exact_zeros(force, kernel, stride, policy):
    force(policy, 2)
    x, weight = normal(1, 8, 41, 75), normal(16, 8, *kernel)
    x[..., 9:30, 13:58] = 0
    settings = {"stride": stride, "shrink": "none"}
    expected = reference.step(x.double(), None, weight.double(), 0.0, **settings)
    code = lobcod_ops.step(x, None, weight, 0.0, **settings, backend="cpu")
    assert (expected == 0).any() and not code[expected == 0].any()

    expected = reference.synthesize(expected, weight.double(), x.shape[2:], stride=stride)
    signal = lobcod_ops.synthesize(code, weight, x.shape[2:], stride=stride, backend="cpu")
    assert (expected == 0).any() and not signal[expected == 0].any()


@pytest.mark.parametrize("policy", ["tiles", "strips"])
def test_a_negative_soft_threshold_keeps_zeros_that_come_from_the_atoms(force, policy):
    force(policy)
    weight = torch.zeros(8, 8, 3, 3)
    weight[range(8), range(8), 1, 1] = 1
    x = normal(1, 8, 16, 16) * (normal(1, 8, 16, 16, seed=1) > 0)
    code = lobcod_ops.step(x, x / 2, weight, -0.5, padding=1, backend="cpu")
    assert torch.equal(code == 0, x == 0)


@pytest.mark.parametrize("policy", FORCED)
def test_a_long_sum_stays_accurate(force, policy):
    """With terms of one sign, a plain float32 sum would drift."""
    force(policy)
    x, weight = normal(2, 1, 600_000).abs() + 1, normal(2, 1, 3).abs()

    def gradients(module, dtype, **backend):
        leaves = [weight.to(dtype).requires_grad_(), torch.zeros(2, dtype=dtype, requires_grad=True)]
        code = module.step(x.to(dtype), None, *leaves, shrink="relu", **backend)
        return torch.autograd.grad(code, leaves, torch.full_like(code, 0.1))

    found = gradients(lobcod_ops, torch.float32, backend="cpu")
    for ours, expected in zip(found, gradients(reference, torch.float64), strict=True):
        assert relative_error(ours, expected) < 1e-5


def encode_and_differentiate(seed):
    weight = (normal(24, 16, 3, 3, seed=seed) / 30).requires_grad_()
    code = lobcod_ops.encode(normal(4, 16, 24, 24), weight, 0.2, iterations=2, padding=1, backend="cpu")
    return code.detach().numpy().tobytes(), torch.autograd.grad(code, weight, code.detach())[0].numpy().tobytes()


def test_python_threads_get_the_same_bits(force):
    force(threads=2)
    seeds = [0, 1, 2, 3] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode_and_differentiate, seeds)) == [encode_and_differentiate(seed) for seed in seeds]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_gets_the_same_bits(force):
    force(threads=2)
    expected = encode_and_differentiate(0)  # Starts the threads that the worker will lack.
    # torch's own operators get one thread, as in a DataLoader, while the kernels are still told of two.
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        assert pool.apply_async(encode_and_differentiate, (0,)).get(timeout=60) == expected


FIRST_CALL_AFTER_FORK = """
import os, signal, torch, lobcod_ops
torch.set_num_threads(2)
x, weight = torch.randn(8, 4, 96, 96), torch.randn(32, 4, 3, 3)
x = x.contiguous(memory_format=torch.channels_last)  # Starts torch's threads, and leaves it no work in the child.
if os.fork() == 0:
    signal.alarm(30)
    lobcod_ops.step(x, None, weight, 0.1, backend="cpu")
    os._exit(0)
print(os.wait()[1])
"""


def test_first_call_in_a_forked_child_returns(cpu):
    command = [sys.executable, "-c", FIRST_CALL_AFTER_FORK]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.stdout == "0\n", result.stderr


@pytest.mark.parametrize("shrink", ["none", "soft"])
def test_a_gradient_with_no_memory(cpu, shrink):
    weight = normal(1, 1, 3, 3).requires_grad_()
    lobcod_ops.step(normal(2, 1, 9, 9), None, weight, 0.1, shrink=shrink, backend="cpu").sgn().sum().backward()
    assert not weight.grad.any()


def test_an_unknown_instruction_set_is_an_error(cpu, monkeypatch):
    monkeypatch.setenv("LOBCOD_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"LOBCOD_CPU_ISA is 'mmx'; expected .*portable"):
        lobcod_ops.step(normal(1, 1, 8), None, normal(2, 1, 3), 0.1, backend="cpu")


def test_a_huge_stride_goes_to_pytorch(cpu):
    x, weight = normal(1, 9, 5, 5), normal(3, 9, 2, 2)
    assert lobcod_ops.which_backend(x, weight, stride=8192).name == "reference"
    with pytest.raises(RuntimeError, match="stride"):
        lobcod_ops.step(x, None, weight, 0.1, stride=8192, backend="cpu")


@pytest.mark.skipif(not os.environ.get("LOBCOD_TEST_HUGE"), reason="needs 10 GB; set LOBCOD_TEST_HUGE=1")
def test_a_code_with_more_than_2_to_the_31_elements(cpu):
    atoms, length = 256, 2**23 + 1000
    x, weight = normal(1, 1, length), normal(atoms, 1, 3) / math.sqrt(3 * atoms)
    code = lobcod_ops.step(x, None, weight, 0.05, backend="cpu")
    signal = lobcod_ops.synthesize(code, weight, backend="cpu")
    tail = reference.step(x[..., -500:].double(), None, weight.double(), 0.05)
    assert relative_error(code[..., -498:], tail) < 1e-5
    assert relative_error(signal[..., -400:], reference.synthesize(tail, weight.double())[..., -400:]) < 1e-5
