"""The persistent loop kernel against the float64 reference: on the emulated GPU, and on a real one if there is one."""

import contextlib
import math
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lobcod_ops
from equivalence import convolution_precision, relative_error
from lobcod_ops import loop_selection, program, reference
from lobcod_ops.backends.persistent import loop, plan, regions, runtime
from lobcod_ops.geometry import Stack

each_device = pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
BOUND = 2e-3
PER_STEP = ("weight", "synthesis", "threshold", "step_size")


@dataclass(frozen=True)
class LoopCase:
    signal: tuple = (3, 1, 17, 22)
    atoms: int = 19
    kernel: tuple = (5, 4)
    stride: tuple = (2, 2)
    padding: tuple = (2, 1)
    tile: tuple | None = (4, 5)
    """None leaves the choice to the planner."""
    row_tiles: int = 1
    region_counts: tuple = (1, 1)
    steps_per_pass: int | None = None
    iterations: int = 3
    shrink: str = "soft"
    momentum: bool = False
    optional: tuple = ()
    """Any of "synthesis", "code" and "mask"."""
    per_step: tuple = ()
    as_list: bool = False
    threshold_shape: tuple | None = None
    has_negative_thresholds: bool = False
    needs: tuple = ("x", "code", *PER_STEP)


BASE = LoopCase()
CASES = {
    "shared": BASE,
    "inference": replace(BASE, needs=()),
    "one_tile": replace(BASE, signal=(8, 1, 9, 8), tile=(5, 4)),
    "planned": replace(BASE, tile=None),
    "parameters_only": replace(BASE, needs=PER_STEP, optional=("synthesis",)),
    "x_only": replace(BASE, needs=("x",)),
    "warm_start": replace(BASE, optional=("code", "synthesis")),
    "warm_start_of_two_steps": replace(BASE, optional=("code",), iterations=1, needs=("weight",)),
    "stacks": replace(BASE, optional=("synthesis",), per_step=PER_STEP),
    "lists": replace(BASE, optional=("synthesis",), per_step=PER_STEP, as_list=True),
    "step_sizes_only_per_step": replace(BASE, per_step=("step_size",)),
    "synthesis_only_per_step": replace(BASE, optional=("synthesis", "code"), per_step=("synthesis",), as_list=True),
    "thresholds_by_sample": replace(BASE, threshold_shape=(3, 19, 1, 1), per_step=("threshold",)),
    "scalar_threshold": replace(BASE, threshold_shape=()),
    "negative_soft": replace(BASE, has_negative_thresholds=True, shrink="soft", iterations=1),
    "negative_split": replace(BASE, has_negative_thresholds=True, shrink="soft_split"),
    "masked_relu_fista": LoopCase(shrink="relu", optional=("mask", "code"), momentum=True, iterations=5, row_tiles=2),
    "linear": replace(BASE, shrink="none"),
    "color_stride_1": LoopCase((2, 3, 13, 15), 40, (7, 7), (1, 1), (3, 3), (7, 8), iterations=2),
    "many_planes": LoopCase((2, 1, 45, 37), 75, (11, 11), (8, 8), (0, 0), (3, 2), iterations=2, row_tiles=2),
    "stride_above_kernel": LoopCase((2, 2, 14, 15), 6, (2, 3), (3, 2), (3, 5), (3, 4), iterations=2),
    "regions": LoopCase(
        (2, 1, 45, 38), tile=(8, 8), region_counts=(2, 3), iterations=2, needs=PER_STEP, optional=("synthesis", "code"),
        threshold_shape=(2, 19, 1, 1), per_step=("weight",),
    ),
    "regions_in_passes": LoopCase(
        (1, 1, 45, 38), tile=(8, 8), region_counts=(3, 2), steps_per_pass=2, iterations=4, needs=(),
        per_step=("weight", "threshold"),
    ),
    "planned_regions": LoopCase((1, 1, 18000), 40, (5,), (3,), (2,), None, shrink="none", needs=("weight",)),
    "line": LoopCase((7, 1, 300), 4, (18,), (1,), (0,), (1, 150), row_tiles=4, momentum=True, iterations=4),
}  # fmt: skip


def draw_operands(case, seed=0):
    """In float64, with values that float32 holds exactly."""
    generator = torch.Generator().manual_seed(seed)

    def draw(name, shape, sample=torch.randn):
        return sample((case.iterations + 1,) * (name in case.per_step) + shape, generator=generator)

    weight_shape = (case.atoms, case.signal[1], *case.kernel)
    overlap = math.prod(math.ceil(kernel / stride) for kernel, stride in zip(case.kernel, case.stride, strict=True))
    atoms = draw("", weight_shape) / (math.sqrt(math.prod(weight_shape[1:])) + math.sqrt(overlap * case.atoms))
    x = draw("x", case.signal)
    update = reference.step(x, None, atoms, 0.0, stride=case.stride, padding=case.padding, shrink="none")
    threshold_shape = (case.atoms,) if case.threshold_shape is None else case.threshold_shape
    operands = {
        "x": x,
        "weight": atoms * (1 + 0.3 * draw("weight", weight_shape)),
        "threshold": update.std()
        * (draw("threshold", threshold_shape, torch.rand) - 0.4 * case.has_negative_thresholds)
        / 2,
        "step_size": 0.5 + 0.3 * draw("step_size", (), torch.rand),
    }
    optional = {
        "synthesis": atoms * (1 + 0.3 * draw("synthesis", weight_shape)),
        "code": update.std() * draw("code", update.shape).relu(),
        "mask": draw("mask", (case.signal[0], 1, *case.signal[2:]), torch.rand),
    }
    return {
        name: tensor.double() for name, tensor in (operands | {name: optional[name] for name in case.optional}).items()
    }


def run_encode(encode, case, operands, device="cpu", dtype=torch.float64, grad=None):
    """The code and the gradients by name."""
    leaves = {
        name: tensor.to(device, dtype).detach().requires_grad_(name in case.needs) for name, tensor in operands.items()
    }
    arguments = leaves | {name: list(leaves[name]) if case.as_list else Stack(leaves[name]) for name in case.per_step}
    options = {"stride": case.stride, "padding": case.padding, "shrink": case.shrink, "momentum": case.momentum}
    code = encode(**arguments, iterations=case.iterations, **options)
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    grad = code.detach() if grad is None else grad.to(code)
    grads = torch.autograd.grad(code, list(leaves.values()), grad, materialize_grads=True) if leaves else ()
    return {"output": code.detach(), **dict(zip(leaves, grads, strict=True))}


@contextlib.contextmanager
def force_loop(case, device, order="shuffled"):
    """Runs loops on the case's tiling, and checks that the loop kernel ran. Yields the device of the tensors."""

    def plan_loop(spec, step_count, is_training, properties):
        g, sizes, steps_per_pass = spec.geometry, plan.LayerSizes(spec.geometry), case.steps_per_pass or step_count
        axes = []
        for length, count, halo in zip(g.code_size, case.region_counts, sizes.halo, strict=True):
            margin = steps_per_pass * halo * (count > 1)
            axes.append(regions.AxisRegions(count, math.ceil((length - 2 * margin) / count) + 2 * margin, margin))
        region = g._replace(batch=g.batch * math.prod(case.region_counts), code_size=(axes[0].length, axes[1].length))
        configs = [plan.BlockConfig(4, blocks_per_sm, case.row_tiles) for blocks_per_sm in (2, 1)]
        tilings = [
            plan.Tiling(spec._replace(geometry=region), sizes, properties, config, case.tile) for config in configs
        ]
        return regions.LoopPlan(next(tiling for tiling in tilings if tiling.is_valid()), tuple(axes), steps_per_pass)

    program._remembered.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(convolution_precision(True))
        stack.enter_context(mock.patch.object(loop_selection, "_passes_trial", lambda loop: True))
        if case.tile:
            stack.enter_context(mock.patch.object(loop, "plan_loop", plan_loop))
        if device == "emulated":
            from cuda_host.persistent import emulate_loops

            stack.enter_context(emulate_loops(order))
        launch = stack.enter_context(mock.patch.object(runtime, "launch_kernel", wraps=runtime.launch_kernel))
        yield "cpu" if device == "emulated" else device
    program._remembered.cache_clear()
    assert "loop" in [call.args[0].specialization.name for call in launch.call_args_list]


def run_loop(case, operands, device, order="shuffled", grad=None, encode=lobcod_ops.encode):
    with force_loop(case, device, order) as tensor_device:
        return run_encode(encode, case, operands, tensor_device, torch.float32, grad)


def run_reference_with_slopes_of_loop(case, operands, device, grad=None):
    """The float64 results, with each shrink's slopes taken from the kernel's own codes.

    Rounding moves some entries across a kink. With those slopes, the gradients are held to the bound of the codes.
    """
    if case.shrink == "none":
        return run_encode(reference.encode, case, operands, grad=grad)
    codes = []
    for iterations in range(case.iterations + 1):
        # One step would not run as a loop. A second one with a step size and a threshold of 0 changes nothing.
        steps = max(iterations, 1) + 1
        prefix = {
            name: (tensor if name in case.per_step else tensor.expand(steps, *tensor.shape))[:steps].clone()
            for name, tensor in operands.items()
            if name in PER_STEP
        }
        prefix["step_size"][iterations + 1 :] = prefix["threshold"][iterations + 1 :] = 0
        prefix_case = replace(case, iterations=steps - 1, per_step=tuple(prefix), needs=())
        codes.append(run_loop(prefix_case, operands | prefix, device)["output"].cpu())
    shrink, remaining = reference.SHRINKS[case.shrink], iter(codes)

    def shrink_with_slopes(value, threshold):
        code = next(remaining)
        is_doubled = (code.abs() < -2 * threshold) & (case.shrink == "soft_split")
        linear = torch.where(is_doubled, 2 * value, (code != 0) * (value - code.sign() * threshold))
        return shrink(value, threshold).detach() + linear - linear.detach()

    with mock.patch.dict(reference.SHRINKS, {case.shrink: shrink_with_slopes}):
        return run_encode(reference.encode, case, operands, grad=grad)


def assert_close(actual, expected):
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert all(error <= BOUND for error in errors.values()), errors


@each_device
@pytest.mark.parametrize("name", CASES)
def test_loop_matches_reference(name, device):
    case = CASES[name]
    operands = draw_operands(case)
    assert_close(run_loop(case, operands, device), run_reference_with_slopes_of_loop(case, operands, device))


@each_device
@pytest.mark.parametrize(
    ("x_scale", "weight_scale", "grad_scale"), [(1e-25, 1, 1e20), (1e25, 1, 1e-30), (1, 1e-12, 1), (1, 1e12, 1)]
)
def test_accuracy_is_independent_of_scale(x_scale, weight_scale, grad_scale, device):
    operands = draw_operands(BASE)
    factors = {"x": x_scale, "weight": weight_scale, "threshold": x_scale / weight_scale, "step_size": weight_scale**-2}
    grad = grad_scale * run_encode(reference.encode, BASE, operands)["output"]
    operands = {name: (tensor * factors[name]).float().double() for name, tensor in operands.items()}
    assert_close(
        run_loop(BASE, operands, device, grad=grad), run_reference_with_slopes_of_loop(BASE, operands, device, grad)
    )


@each_device
@pytest.mark.parametrize("value", [1e20, math.inf, math.nan])
def test_outlier_changes_only_its_receptive_field(value, device):
    case = replace(BASE, iterations=1)
    operands = draw_operands(case)
    clean = run_loop(case, operands, device)["output"].cpu()
    operands["x"][1, 0, 0, 0] = math.nan
    is_reached = run_encode(reference.encode, case, operands)["output"].isnan()
    operands["x"][1, 0, 0, 0] = value
    actual = run_loop(case, operands, device)["output"].cpu()
    assert torch.equal(actual[~is_reached], clean[~is_reached])
    assert actual[is_reached].isfinite().eq(math.isfinite(value)).all()


@each_device
def test_weight_gradient_keeps_samples_of_opposite_scales(device):
    case = replace(CASES["linear"], needs=("weight",))
    operands, scales = draw_operands(case), torch.tensor([2.0**-60, 2.0**60, 1]).view(3, 1, 1, 1)
    grad = run_encode(reference.encode, case, operands)["output"] / scales
    operands["x"] *= scales
    assert_close(run_loop(case, operands, device, grad=grad), run_encode(reference.encode, case, operands, grad=grad))


@each_device
@pytest.mark.parametrize("name", ["stacks", "line"])
def test_results_are_independent_of_thread_order(name, device):
    operands = draw_operands(CASES[name])
    first, *others = [run_loop(CASES[name], operands, device, order) for order in ("forward", "backward", "shuffled")]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@each_device
def test_checkpointing_gives_same_gradients(device):
    def encode_with_checkpoint(**arguments):
        return checkpoint(lobcod_ops.encode, **arguments, use_reentrant=False)

    operands = draw_operands(BASE)
    actual = run_loop(BASE, operands, device, encode=encode_with_checkpoint)
    torch.testing.assert_close(actual, run_loop(BASE, operands, device), rtol=0, atol=0)


@each_device
def test_strided_unbatched_operands_match_dense_ones(device):
    case = replace(CASES["masked_relu_fista"], signal=(1, *BASE.signal[1:]))

    def encode_strided(**arguments):
        for name in ("x", "weight", "threshold", "code", "mask"):
            strided = torch.stack([arguments[name], torch.full_like(arguments[name], math.nan)], -1)[..., 0]
            arguments[name] = strided[0] if name in ("x", "code", "mask") else strided
        return lobcod_ops.encode(**arguments)[None]

    operands = draw_operands(case)
    torch.testing.assert_close(
        run_loop(case, operands, device, encode=encode_strided), run_loop(case, operands, device)
    )


@each_device
def test_second_derivative_matches_reference(device):
    def compute_second_derivative(encode, x, weight):
        weight.requires_grad_()
        code = encode(x=x, weight=weight, threshold=0.0, iterations=2, stride=2, shrink="none")
        (grad,) = torch.autograd.grad(code.square().sum(), weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)[0]

    x, weight = (draw_operands(BASE)[name] for name in ("x", "weight"))
    with force_loop(BASE, device) as target:
        actual = compute_second_derivative(lobcod_ops.encode, x.float().to(target), weight.float().to(target))
    assert relative_error(actual, compute_second_derivative(reference.encode, x, weight)) < 2 * BOUND


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        LoopCase((10, 1, 128, 128), 169, (7, 7), (2, 2), (3, 3), None, optional=("synthesis",), per_step=PER_STEP),
        LoopCase((9, 1, 147, 147), 175, (11, 11), (8, 8), (0, 0), None),
        LoopCase((16, 1, 8000), 128, (64,), (8,), (28,), None, momentum=True),
        LoopCase((1, 1, 321, 481), 169, (7, 7), (2, 2), (3, 3), None, iterations=11, needs=()),
    ],
    ids=["cdlnet", "cscnet", "audio", "large_image"],
)
def test_full_size_loop_matches_reference(case):
    case = replace(case, shrink="none")
    operands = draw_operands(case)
    expected = run_encode(reference.encode, case, operands, "cuda")
    assert_close(run_loop(case, operands, "cuda"), {name: tensor.cpu() for name, tensor in expected.items()})


@pytest.mark.gpu
def test_captured_loop_follows_its_inputs():
    operands, graph = draw_operands(BASE), torch.cuda.CUDAGraph()
    operands = {name: tensor.float().cuda() for name, tensor in operands.items()}
    with force_loop(BASE, "cuda"):
        run_encode(lobcod_ops.encode, BASE, operands, "cuda", torch.float32)
        with torch.cuda.graph(graph):
            captured = run_encode(lobcod_ops.encode, BASE, operands, "cuda", torch.float32)
        for _ in range(2):
            operands["x"].mul_(0.9)
            graph.replay()
            expected = run_encode(lobcod_ops.encode, BASE, operands, "cuda", torch.float32)
            torch.testing.assert_close(captured, expected, rtol=0, atol=0)
