"""The TF32 path of Hopper's wide layers, which multiplies scaled float16 copies, against the float64 reference."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import lobcod_ops
from cases import Case, Layer
from equivalence import check_case, relative_error
from lobcod_ops import reference
from lobcod_ops.backends.base import Epilogue
from lobcod_ops.backends.triton import half_copies, plans, primitives, tiles
from lobcod_ops.backends.triton.kernels.arithmetic import TF32
from lobcod_ops.backends.triton.launch import Card
from lobcod_ops.backends.triton.plans import Configuration, Method
from lobcod_ops.geometry import fit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CARD = Card(90, 1, 227 << 10)  # One processor, so that small inputs get the tiles of large ones.
BOUND = 2 * torch.finfo(torch.float16).eps
SQUARE = Case("square", (3, 16, 2, 5), (Layer(16, (2, 3), 1, 1),), "encode", iterations=1)
STRIDED = Case("strided", (2, 32, 2, 30), (Layer(32, (1, 6), (1, 2), (0, 2)),), "encode", "relu", iterations=1)

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, on overflows in the interpreter.
    pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"),
]


def configure(configuration):
    return mock.patch.object(primitives, "select_configuration", lambda *_: configuration)


@pytest.fixture(autouse=True)
def copy_spy(monkeypatch):
    """Plans float16 copies under TF32, and records the operands of each launch that has a copy to read."""
    operands, bind = [], half_copies.HalfCopies.bind

    def bind_and_record(*arguments):
        half_source, copies = bind(*arguments)
        operands.extend([copies] * (half_source is not None))
        return half_source, copies

    monkeypatch.setattr(half_copies.HalfCopies, "bind", bind_and_record)
    monkeypatch.setattr(primitives, "select_precision", lambda *_: TF32.value)
    monkeypatch.setattr(primitives, "card_of", lambda _: CARD)
    with configure(Configuration(Method.COPIES, Method.COPIES)):
        yield operands


def plan_tiles(case, method):
    layer = case.layers[0]
    stride, padding = ((n, n) if isinstance(n, int) else n for n in (layer.stride, layer.padding))
    g = fit(case.signal, (layer.atoms, case.signal[1], *layer.kernel), stride, padding, "x", "weight")
    analysis, (synthesis, _) = (
        plans.analysis(g, TF32.value, CARD, False, method),
        plans.synthesis(g, TF32.value, CARD, method),
    )
    return analysis.tile, synthesis.tile, tiles.select_correlation_strip_tile(g)


def list_accepted_copies(operands):
    return [bool(each.ranges[each.source_index] * each.weight_range[1] < 2**14) for each in operands]


def draw_inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, 16, 4, 5, generator=generator), torch.randn(16, 16, 3, 2, generator=generator) / 20


def encode_both(x, weight, threshold, **options):
    """The Triton backend's code, and the float64 reference's."""
    options = {"iterations": 2, "padding": 1} | options
    threshold = torch.as_tensor(threshold)
    actual = lobcod_ops.encode(x.to(DEVICE), weight.to(DEVICE), threshold.to(DEVICE), backend="triton", **options)
    return actual.cpu(), reference.encode(x.double(), weight.double(), threshold.double(), **options)


@pytest.mark.parametrize(
    "case",
    [
        SQUARE.but("fista", momentum=True, iterations=2, threshold="sample_atom"),
        SQUARE.but("untied_masked", synthesis=True, mask="pixel"),
        replace(SQUARE, function="ml_lobcod", layers=(*SQUARE.layers, Layer(24, (2, 2), 2, 1))).but("stack"),
    ],
    ids=str,
)
def test_outputs_and_gradients_match_reference(case, copy_spy):
    check_case(case, "triton", DEVICE, tf32=True)
    assert copy_spy and all(list_accepted_copies(copy_spy))


@pytest.mark.parametrize("width", [30, 32], ids=["partial_strips", "whole_strips"])
def test_strips_match_reference(width, copy_spy):
    case = replace(STRIDED, signal=(2, 32, 2, width))
    analysis, synthesis, correlation = plan_tiles(case, Method.STRIPS)
    assert analysis.strip > 1 and synthesis.strip > 1 and (correlation is not None) == (width == 32)
    with configure(Configuration(Method.STRIPS, Method.STRIPS, correlates_strips=True)):
        check_case(case, "triton", DEVICE, tf32=True)
    assert copy_spy and all(list_accepted_copies(copy_spy))


@pytest.mark.parametrize(
    ("signal", "kernel"),
    [((3, 48, 2, 4), (3, 1)), ((2, 48, 4, 64), (3, 1)), ((1, 48, 1, 256), (1, 3))],
    ids=["samples", "lines", "part_of_line"],
)
def test_tma_boxes_match_reference(signal, kernel, copy_spy):
    case = Case(
        "boxes", signal, (Layer(48, kernel, 1, (kernel[0] // 2, kernel[1] // 2)),), "encode", iterations=1, needs=()
    )
    assert all(tile.box_width for tile in plan_tiles(case, Method.TMA)[:2])
    with configure(Configuration(Method.TMA, Method.TMA)):
        check_case(case, "triton", DEVICE, tf32=True)
    assert list_accepted_copies(copy_spy) == [True] * 2


@pytest.mark.parametrize(
    ("scales", "uses_float16"), [((1e-12, 1.0, 1e12), True), ((1e-30, 1.0, 1.0), False), ((1.0, 1e30, 1.0), False)]
)
def test_each_sample_is_accurate_at_its_own_scale(scales, uses_float16, copy_spy):
    x, weight = draw_inputs()
    scales = torch.tensor(scales).view(3, 1, 1, 1)
    for actual, expected in zip(*encode_both(x * scales, weight, 0.2 * scales), strict=True):
        assert relative_error(actual, expected) < BOUND
    assert list_accepted_copies(copy_spy) == [uses_float16] * 4


@pytest.mark.parametrize("scale", [1e-15, 1e-3, 1e6, 1e15])
def test_weights_of_any_scale_are_accurate(scale):
    x, weight = draw_inputs()
    assert relative_error(*encode_both(x, weight * scale, 0.2 / scale, step_size=scale**-2)) < BOUND


@pytest.mark.parametrize("ratio", [1e3, 1e10])
def test_small_channels_that_meet_large_weights_are_accurate(ratio):
    x, weight = draw_inputs()
    scales = torch.tensor([1.0, ratio]).repeat(8).view(1, 16, 1, 1)
    actual = lobcod_ops.encode(
        (x / scales).to(DEVICE), (weight * scales).to(DEVICE), 0.2, synthesis=(weight / scales).to(DEVICE),
        iterations=2, padding=1, backend="triton",
    )  # fmt: skip
    assert relative_error(actual, reference.encode(x.double(), weight.double(), 0.2, iterations=2, padding=1)) < BOUND


def test_quiet_region_of_a_loud_sample_is_accurate():
    x, weight = draw_inputs()
    x = x[:1].repeat(1, 1, 4, 1)
    x[:, :, 0] *= 1e12
    actual, expected = encode_both(x, weight, 0.2)
    assert relative_error(actual[:, :, 8:], expected[:, :, 8:]) < BOUND


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_value_stays_in_its_sample(value):
    x, weight = draw_inputs()
    x[1, 0, [0, -1], [0, -1]] = value
    actual, expected = encode_both(x, weight, 0.2, iterations=1)
    assert not actual[expected.isnan()].isfinite().any()
    assert relative_error(actual[::2], expected[::2]) < BOUND


def test_long_loop_estimates_its_scales_again(copy_spy):
    x, weight = draw_inputs()
    assert relative_error(*encode_both(x[:1], weight[:, :, :1, :1], 0.02, iterations=33, padding=0)) < BOUND
    assert len({id(copies.scales) for copies in copy_spy}) == 2


@pytest.mark.parametrize(
    ("scale", "is_step", "reads_copy"), [(1.0, True, True), (1e30, True, False), (1.0, False, False)]
)
def test_copy_is_read_only_by_a_step_and_when_its_range_fits(scale, is_step, reads_copy):
    code, weight = (tensor.to(DEVICE) for tensor in draw_inputs())
    code = (scale * code).contiguous(memory_format=torch.channels_last)
    geometry = fit((3, 16, 6, 6), weight.shape, (1, 1), (0, 0), "x", "weight")
    kernels = primitives.TritonKernels(geometry, torch.float32, code.device)
    source = kernels.pointwise(Epilogue(terms=((1.0, code),)), geometry.code_shape)
    source.neg_()  # Its float16 copy keeps the sign.
    expected = reference.synthesize(code.double(), weight.double()).cpu() * (1 if reads_copy else -1)
    if is_step:
        _, actual = kernels.step(source, weight, Epilogue(), weight, Epilogue(), True)
    else:
        actual = kernels.synthesis(source, weight, Epilogue())
    assert relative_error(actual, expected) < BOUND
