"""An output of the CPU kernels depends only on its receptive field: in its rounding error, and in NaN and infinity."""

import math
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from test_cpu import FORCED, normal

import lobcod_ops

pytest_plugins = ["cpu_fixtures"]

MAX_LOCAL_ERROR = 1e-4

# (policy, signal shape, atoms, kernel, stride, padding)
TRANSFORM_CASES = [
    ("tiles", (2, 64, 21, 22), 64, (3, 3), (1, 1), (1, 1)),
    ("tiles", (5, 32, 12, 12), 24, (6, 6), (2, 2), (0, 0)),
    ("tiles", (1, 19, 45, 47), 20, (5, 3), (2, 2), (1, 1)),
    ("tiles", (1, 16, 30, 31), 16, (7, 7), (1, 1), (3, 3)),
    ("tiles", (1, 24, 9, 290), 21, (3, 12), (2, 2), (0, 5)),
    ("tiles", (2, 10, 1, 900), 12, (1, 40), (1, 1), (0, 7)),
    ("tiles", (1, 5, 40, 47), 9, (2, 5), (3, 2), (4, 1)),
    ("strips", (1, 1, 61, 67), 169, (7, 7), (2, 2), (3, 3)),
    ("strips", (7, 3, 26, 19), 32, (5, 5), (1, 1), (2, 2)),
    ("strips", (2, 2, 49, 70), 35, (11, 4), (1, 3), (5, 1)),
    ("strips", (1, 4, 50, 300), 48, (3, 3), (1, 1), (1, 1)),
    ("strips", (2, 9, 40, 17), 40, (8, 1), (2, 1), (3, 0)),
]
parametrize_transforms = pytest.mark.parametrize("case", TRANSFORM_CASES, ids=lambda case: str(case).replace(" ", ""))


@contextmanager
def count_work(cpu):
    """Yield a Counter that, on exit, holds the increase of each (primitive, algorithm) counter."""
    before, increase = Counter(cpu._cpu.get_counters()), Counter()
    yield increase
    increase.update(Counter(cpu._cpu.get_counters()) - before)


class Convolution:
    """A case's random operands, and its primitives on the CPU kernels and in float64."""

    def __init__(self, case):
        self.policy, signal_shape, atoms, kernel, stride, padding = case
        self.settings = {"stride": stride, "padding": padding}
        self.signal, self.weight = normal(*signal_shape), normal(atoms, signal_shape[1], *kernel, seed=1)
        self.code = normal(*F.conv2d(self.signal, self.weight, **self.settings).shape, seed=2)

    def run_analysis(self, signal, weight):
        return lobcod_ops.step(signal, None, weight, 0.0, shrink="none", **self.settings, backend="cpu")

    def run_synthesis(self, code, weight):
        return lobcod_ops.synthesize(code, weight, self.signal.shape[2:], **self.settings, backend="cpu")

    def compute_analysis(self, signal, weight):
        return F.conv2d(signal.double(), weight.double(), **self.settings)

    def compute_synthesis(self, code, weight):
        return lobcod_ops.reference.synthesize(code.double(), weight.double(), self.signal.shape[2:], **self.settings)

    def compute_correlation(self, signal, code):
        return torch.nn.grad.conv2d_weight(signal.double(), self.weight.shape, code.double(), **self.settings)


def compute_gradient(function, argument, output_grad):
    leaf = argument.clone().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf, output_grad)[0]


def compute_local_error(actual, compute_expected, values, weight):
    """The largest error, relative to the L2 norm of the output's receptive field times the RMS of `weight`."""
    ones = torch.ones_like(weight)
    scale = compute_expected(values.double().square(), ones).sqrt() * weight.square().mean().sqrt()
    error = (actual - compute_expected(values, weight)).abs()
    return float(torch.where(error == 0, 0, error / scale).max())


def select_pixels(values, probability, seed=3):
    """A random mask over the samples, rows and columns of `values`."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(values[:, :1].shape, generator=generator) < probability


def generate_wide_ranges(values):
    """Yield (name, a copy of `values` with a wide dynamic range)."""
    is_spike, first_channel = select_pixels(values, 0.01), torch.arange(values.shape[1]).view(-1, 1, 1) == 0
    is_spike[0, 0, 0, :2] = False  # Here a spike would make a code count as constant, and select the direct synthesis.
    for gain in 10, 30, 100, 300, 1e3, 1e6:
        yield f"spikes of {gain}", torch.where(is_spike, gain * values, values)
        yield f"spikes of {gain} in one channel", torch.where(is_spike & first_channel, gain * values, values)
    yield "log-normal gains", values * (3 * normal(*values[:, :1].shape, seed=4)).exp()
    for axis in 2, 3:
        position = torch.arange(values.shape[axis]).view(-1, *[1] * (3 - axis))
        yield f"decay along axis {axis}", values * 0.3 ** (position % 23)
        yield f"steps along axis {axis}", torch.where(position % 29 < 14, 1e-5 * values, values)
    yield "mostly zeros", values * select_pixels(values, 0.03)
    for scale in 1e-30, 1e-17, 1e11, 1e25:  # The squares underflow or overflow float32.
        yield f"spikes at scale {scale}", scale * torch.where(is_spike, 1e6 * values, values)


def set_pixels(values, value):
    """Return a copy with `value` in the last channel of a few pixels, among them two corners."""
    result = values.clone()
    is_selected = select_pixels(values, 0.004)[:, 0]
    is_selected[0, 0, 0] = is_selected[-1, -1, -1] = True
    result[:, -1][is_selected] = value
    return result


def assert_same_values(actual, expected):
    """NaN and each infinity must be at the same indices."""
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4 * scale, equal_nan=True)


@pytest.mark.parametrize(("instruction_set", "threads"), [(None, 3), ("portable", 1), ("emulated512", 1)])
@parametrize_transforms
def test_transform_error_is_relative_to_receptive_field(cpu, force, case, instruction_set, threads):
    conv = Convolution(case)
    force(conv.policy, threads, instruction_set)
    for primitive, run, compute, operand in (
        ("analysis", conv.run_analysis, conv.compute_analysis, conv.signal),
        ("synthesis", conv.run_synthesis, conv.compute_synthesis, conv.code),
    ):
        with count_work(cpu) as counts:
            for name, values in generate_wide_ranges(operand):
                error = compute_local_error(run(values, conv.weight), compute, values, conv.weight)
                assert error <= MAX_LOCAL_ERROR, f"{primitive} of {name}"
        assert set(counts) == {(primitive, conv.policy), (primitive, "fallback")}


@parametrize_transforms
def test_fallback_recomputes_only_near_transients(cpu, force, case):
    conv = Convolution(case)
    force(conv.policy)
    with count_work(cpu) as counts:
        conv.run_analysis(conv.signal, conv.weight)
        conv.run_synthesis(conv.code, conv.weight)
    assert counts == {("analysis", conv.policy): 1, ("synthesis", conv.policy): 1}

    for values in conv.signal, conv.code:
        values[0, :, values.shape[2] // 2, values.shape[3] // 2] *= 1e6
    with count_work(cpu) as counts:
        conv.run_analysis(conv.signal, conv.weight)
        conv.run_synthesis(conv.code, conv.weight)
    for primitive in "analysis", "synthesis":
        assert 0 < counts[primitive, "fallback"] < conv.code[:, 0].numel() / 2


@parametrize_transforms
def test_input_gradient_error_is_relative_to_receptive_field(cpu, force, case):
    conv = Convolution(case)
    force(conv.policy, 2)
    for primitive, run, compute, argument, output in (
        ("synthesis", conv.run_analysis, conv.compute_synthesis, conv.signal, conv.code),
        ("analysis", conv.run_synthesis, conv.compute_analysis, conv.code, conv.signal),
    ):
        output_grad = torch.where(select_pixels(output, 0.01), 1e6 * output, output)
        with count_work(cpu) as counts:
            actual = compute_gradient(lambda leaf, run=run: run(leaf, conv.weight), argument, output_grad)
        assert counts[primitive, conv.policy] == 1 and counts[primitive, "fallback"]
        assert compute_local_error(actual, compute, output_grad, conv.weight) <= MAX_LOCAL_ERROR


@parametrize_transforms
def test_weight_gradient_ignores_transient_under_zero_gradient(cpu, force, case):
    conv = Convolution(case)
    force(conv.policy, 2)
    is_spike = torch.zeros_like(conv.signal, dtype=torch.bool)
    is_spike[0, :, is_spike.shape[2] // 2, is_spike.shape[3] // 2] = True
    signal = torch.where(is_spike, 1e6 * conv.signal, conv.signal)
    output_grad = conv.code * (conv.compute_analysis(is_spike, conv.weight) == 0)
    with count_work(cpu) as counts:
        actual = compute_gradient(lambda leaf: conv.run_analysis(signal, leaf), conv.weight, output_grad)
    assert counts["correlation", conv.policy] == 1 and counts["correlation", "fallback"]
    assert_same_values(actual, conv.compute_correlation(signal, output_grad))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@parametrize_transforms
def test_nonfinite_value_stays_in_receptive_field(cpu, force, case, value):
    conv = Convolution(case)
    signal, code = set_pixels(conv.signal, value), set_pixels(conv.code, value)
    sparse_code = conv.code * (conv.code > 1)
    expected_code = conv.compute_analysis(signal, conv.weight)
    expected_signal = conv.compute_synthesis(code, conv.weight)
    expected_grad = conv.compute_correlation(signal, sparse_code)
    for policy in conv.policy, "direct", "sparse", "unfolded":
        force(policy, 2)
        with count_work(cpu) as counts:
            assert_same_values(conv.run_analysis(signal, conv.weight), expected_code)
            assert_same_values(conv.run_synthesis(code, conv.weight), expected_signal)
            actual = compute_gradient(lambda leaf: conv.run_analysis(signal, leaf), conv.weight, sparse_code)
            assert_same_values(actual, expected_grad)
        assert counts["synthesis", policy] and counts["correlation", policy]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_gated_analysis_keeps_nonfinite_gradient_in_receptive_field(cpu, force, value):
    force("sparse")
    x, weight = normal(2, 3, 20, 21), normal(16, 3, 3, 3, seed=1) / 20
    output_grad = set_pixels(normal(2, 16, 20, 21, seed=2), value)

    def compute_threshold_grad(module, dtype, **backend):
        def encode(threshold):
            thresholds = [threshold, torch.zeros((), dtype=dtype)]
            return module.encode(
                x.to(dtype), weight.to(dtype), thresholds, iterations=1, padding=1, shrink="relu", **backend
            )

        return compute_gradient(encode, torch.full(output_grad.shape, 0.1, dtype=dtype), output_grad.to(dtype))

    with count_work(cpu) as counts:
        actual = compute_threshold_grad(lobcod_ops, torch.float32, backend="cpu")
    assert counts["analysis", "sparse"] and counts["analysis", "fallback"]
    assert_same_values(actual, compute_threshold_grad(lobcod_ops.reference, torch.float64))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("density", [0, 0.01, 0.9])
@pytest.mark.parametrize("policy", ["auto", *FORCED])
def test_nonfinite_weight_propagates_at_any_density(cpu, force, policy, density, value):
    force(policy, 2)
    conv = Convolution((policy, (2, 3, 21, 23), 64, (5, 5), (2, 2), (0, 0)))
    signal, code = (values * select_pixels(values, density) for values in (conv.signal, conv.code))
    code[:, 7] = 0
    with count_work(cpu) as counts:
        conv.run_synthesis(code, conv.weight)
    assert policy == "auto" or counts["synthesis", policy] == 1  # As long as the weight is finite.

    weight = conv.weight.clone()
    weight[7, 1, 2, 3] = weight[-1, -1, -1, -1] = value
    expected_code, expected_signal = conv.compute_analysis(signal, weight), conv.compute_synthesis(code, weight)
    assert expected_code.isnan().any() or density == 0.9
    assert expected_signal.isnan().any()
    assert_same_values(conv.run_analysis(signal, weight), expected_code)
    assert_same_values(conv.run_synthesis(code, weight), expected_signal)
    assert_same_values(compute_gradient(lambda leaf: conv.run_analysis(leaf, weight), signal, code), expected_signal)
    assert_same_values(compute_gradient(lambda leaf: conv.run_synthesis(leaf, weight), code, signal), expected_code)
    actual = compute_gradient(lambda leaf: conv.run_synthesis(code, leaf), weight, expected_signal.float())
    assert_same_values(actual, conv.compute_correlation(expected_signal, code))
