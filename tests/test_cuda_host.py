"""The CUDA back end on an emulated GPU, which checks bounds, races and barriers as it goes. See cuda_host/."""

import ctypes
import itertools
import re
import struct
from dataclasses import replace

import pytest
import torch
from cuda_host import H100, HERE, ORDERS, RTX_4090, Machine, back_end, compile_with_machine, emulated

import lobcod_ops
from cases import BATCHED_CASES, CASES, FULL_SIZE_CASES, GEOMETRIES, LOW_PRECISION_CASES, RANDOM_CASES, THIN, single
from equivalence import check_case, check_nan_stays_in_its_sample, convolution_precision, prepare, run
from lobcod_ops import reference
from lobcod_ops.backends import cuda_plan
from lobcod_ops.backends.cuda_plan import Card
from lobcod_ops.geometry import fit, per_axis

# The cases are small. Few multiprocessors give them the large tiles that real layers get, and many give small ones.
ONE_TILE = H100._replace(multiprocessors=1)
SOME_TILES = RTX_4090._replace(multiprocessors=5)
MANY_TILES = H100._replace(multiprocessors=24)


def over_thin(cases):
    return pytest.mark.parametrize("case", [case for case in cases if case.is_thin], ids=str)


@over_thin(CASES)
def test_float32(case):
    with emulated("shuffled", SOME_TILES):
        check_case(case, "cuda")


@over_thin(GEOMETRIES)
@pytest.mark.parametrize(("order", "card"), [("forward", ONE_TILE), ("backward", MANY_TILES)], ids=["large", "small"])
def test_other_orders_and_tiles(case, order, card):
    with emulated(order, card, scalars_on_device=True):
        check_case(case, "cuda")


@over_thin(RANDOM_CASES[:100])
def test_random_geometry(case):
    with emulated("shuffled", SOME_TILES, scalars_on_device=True):
        check_case(case, "cuda")


@over_thin(LOW_PRECISION_CASES + [single(f"{n}_taps", (1, 1, 53), 21, (n,), 1, n // 2) for n in range(7, 72, 8)])
def test_tf32(case):
    with emulated("shuffled", ONE_TILE):
        check_case(case, "cuda", tf32=True)


def test_tf32_operands_are_rounded():
    """Cutting them short would make every product of positive numbers too small, by about 7e-4."""
    generator = torch.Generator().manual_seed(0)
    code, weight = torch.rand(1, 64, 6, 6, generator=generator), torch.rand(64, 1, 3, 3, generator=generator)
    with emulated("forward", ONE_TILE), convolution_precision(True):
        result = lobcod_ops.step(None, code, weight, 0.0, shrink="none", backend="cuda")
    expected = reference.step(None, code.double(), weight.double(), 0.0, shrink="none")
    assert 0 < (result / expected - 1).mean().abs() < 1e-4


@over_thin(FULL_SIZE_CASES)
@pytest.mark.parametrize("tf32", [False, True], ids=["float32", "tf32"])
def test_the_workloads_layers(case, tf32):
    """On one small sample. With 99 KB of shared memory, the weights of cscnet come in slabs."""
    size = [min(n, 5 * case.layers[0].stride + k) for n, k in zip(case.signal[2:], case.layers[0].kernel, strict=True)]
    with emulated("shuffled", RTX_4090._replace(multiprocessors=2)):
        check_case(replace(case, signal=(1, case.signal[1], *size)), "cuda", tf32=tf32)


@pytest.mark.parametrize("atoms", [125, 126, 128])
@pytest.mark.parametrize("untied", [False, True])
def test_weights_in_slabs(atoms, untied):
    case = single("slabs", (1, 2, 7, 9), atoms, (4, 4), 2, 1).but("encode", function="encode", synthesis=untied)
    with emulated("backward", Card(1, 16 * 1024)):
        check_case(replace(case, iterations=1), "cuda")


@pytest.mark.parametrize(
    "case", [single("many_atoms", (2, 1, 9), 421, (3,)), single("many_taps", (1, 4, 12, 13), 70, (11, 11))], ids=str
)
def test_a_weight_gradient_beyond_one_block(case):
    with emulated("shuffled", ONE_TILE._replace(multiprocessors=4)):
        check_case(case, "cuda")


def test_the_longest_tile():
    """Its indices are the largest that the kernels divide by a multiplication."""
    with emulated("shuffled", ONE_TILE):
        check_case(single("longest", (1, 4, 16300), 2, (2,), 8), "cuda")


def test_more_pairs_than_one_launch_takes():
    with emulated("forward", ONE_TILE) as module:
        case = single("long", (1, 1, 19), 5, (3,)).but("encode", function="encode", shrink="none")
        check_case(replace(case, iterations=module.MAX_PAIRS + 1), "cuda")


@over_thin(BATCHED_CASES)
def test_nan_stays_in_its_sample(case):
    with emulated("shuffled", SOME_TILES):
        check_nan_stays_in_its_sample(case, "cuda")


@over_thin(BATCHED_CASES)
def test_every_order_gives_the_same_bits(case):
    problem, _ = prepare(case, torch.float32, None, False)
    results = []
    for order in ORDERS:
        with emulated(order, MANY_TILES):
            results.append(run(problem, "cuda", "cpu", torch.float32, tf32=True))
    for name, first in results[0].items():
        assert all(torch.equal(first, other[name]) for other in results[1:]), name


def test_a_step_is_one_launch():
    with emulated("forward", SOME_TILES) as module:
        check_case(THIN.but("inference", needs=(), synthesis=True, mask="full", base="full"), "cuda")
    assert module.launches == 1


@pytest.mark.parametrize(
    ("signal", "weight", "dtype", "reason"),
    [
        ((1, 5, 8, 8), (4, 5, 3, 3), torch.float32, "at most 4 channels"),
        ((1, 1, 8, 8), (4, 1, 3, 3), torch.float16, "float32"),
        ((1, 1, 1, 9000), (4, 1, 1, 512), torch.float32, "shared memory"),
        ((1 << 20, 1, 64, 64), (4, 1, 3, 3), torch.float32, "32-bit"),
    ],
)
def test_refusals(signal, weight, dtype, reason):
    geometry = fit(signal, weight, (1, 1), (0, 0), "x", "weight")
    with emulated():
        assert reason in back_end().CudaKernels.refusal(geometry, dtype, torch.device("cpu"))


@over_thin(FULL_SIZE_CASES)
def test_the_workloads_fit_large_and_small_cards(case):
    layer = case.layers[0]
    stride, padding = (per_axis(value, 2, "") for value in (layer.stride, layer.padding))
    geometry = fit(case.signal, (layer.atoms, case.signal[1], *layer.kernel), stride, padding, "x", "weight")
    for card, precision in itertools.product([H100, RTX_4090], [cuda_plan.EXACT, cuda_plan.TF32]):
        for plan in (
            cuda_plan.step_plan(geometry, cuda_plan.STEP, precision, card),
            cuda_plan.corr_plan(geometry, precision, card),
        ):
            blocks, threads, shared_bytes = struct.unpack_from("3i", plan.packed)
            assert blocks >= card.multiprocessors * 3 // 4
            assert threads <= 32 * precision.warps
            assert shared_bytes <= card.shared_bytes


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("none", "^$"),
        ("shared bounds", "shared memory is out of bounds"),
        ("global bounds", "global memory is out of bounds"),
        ("no wait", "before its copy has arrived"),
        ("no barrier", "races"),
        ("early reuse", "races"),
        ("early exit", "ended while others wait"),
        ("divergence", "wait for different things"),
        ("deadlock", "no resident block sends"),
        ("unwritten", "never written"),
        ("two writers", "written twice"),
    ],
)
def test_the_emulated_gpu_notices(fault, complaint):
    machine = Machine(compile_with_machine("faults", [HERE / "faults.cpp"]))
    kernel = machine.controls.run_with_fault
    kernel.argtypes, kernel.restype = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p], ctypes.c_char_p
    source, result = torch.arange(65.0)[:64], torch.zeros(64)
    for order in ORDERS:
        machine.set_order(order)
        machine.allow(1024, [source, result], {result.data_ptr()})
        assert re.search(complaint, kernel(fault.encode(), source.data_ptr(), result.data_ptr()).decode())
    assert fault != "none" or torch.equal(result, source.flip(0))
