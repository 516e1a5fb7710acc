"""Checks the contenders on one workload, then times them in turn."""

import contextlib
import gc
import math
import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

import lobcod_ops
from benchmarks.contenders import EAGER, GRAPHED, OURS, RIVALS, Contender, contender, graphed
from benchmarks.workloads import Inputs, density

DTYPES = {"float32": torch.float32, "tf32": torch.float32, "bfloat16": torch.bfloat16}
# Bounds on the error of the codes and of the gradients of a whole network, in which rounding flips some slopes of the
# shrink. They show that what is timed is the right computation; the tests hold each step to a tighter bound.
BOUNDS = {"float32": (1e-5, 1e-3), "tf32": (5e-3, 2e-2), "bfloat16": (5e-2, 1e-1)}
SHORTEST_SAMPLE = 0.01
"""In seconds. A quicker call is repeated within each sample."""


@dataclass(frozen=True)
class Settings:
    device: torch.device
    precision: str
    backend: str = "auto"
    rivals: Sequence[str] = RIVALS

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def reference_dtype(self) -> torch.dtype:
        """A CPU would spend longer on a float64 reference than on all of the timing."""
        return torch.float64 if self.on_gpu else torch.float32

    @property
    def default_rounds(self) -> int:
        return 21 if self.on_gpu else 7


@dataclass
class Result:
    """One workload in one mode. The dicts are by contender."""

    workload: str
    mode: str
    target: float
    densities: list[float] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    median_ms: dict[str, float] = field(default_factory=dict)
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The worst relative error of a code, and of a gradient."""
    failures: dict[str, str] = field(default_factory=dict)

    def fastest(self, ours: bool) -> str | None:
        names = [name for name in self.median_ms if name.startswith(OURS) == ours and name not in self.failures]
        return min(names, key=self.median_ms.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest rival's median time over ours."""
        rival, ours = self.fastest(ours=False), self.fastest(ours=True)
        return self.median_ms[rival] / self.median_ms[ours] if rival and ours else None

    @property
    def ours_failed(self) -> bool:
        return any(name.startswith(OURS) for name in self.failures)


def measure(name: str, inputs: Inputs, mode: str, settings: Settings, rounds: int | None = None) -> Result:
    """Warm up, check and time every contender. One that fails is recorded, and the others go on."""
    workload = inputs.workload
    result = Result(name, mode, workload.gpu_target if settings.on_gpu else workload.cpu_target)
    with environment(settings):
        contenders = warm_contenders(inputs, mode, settings, result.failures)
        if settings.on_gpu:
            contenders |= capture_graphs(contenders, result.failures)
        _check(contenders, inputs, settings, result)
        result.median_ms = time_in_turn(contenders, settings, rounds or settings.default_rounds)
        with _recording("which_backend", result.failures):
            _describe_layers(inputs, settings, result)
    return result


def compare(
    inputs: Inputs, interface: str, mode: str, settings: Settings, rounds: int, ours: str = OURS
) -> dict[str, float]:
    """A quicker `measure`, of plain calls: the median times in ms by contender, and their "ratio"."""
    if not set(settings.rivals) <= set(EAGER):
        torch.compiler.reset()
    with environment(settings):
        runs = {name: contender(name, inputs, mode, interface=interface) for name in settings.rivals}
        runs[OURS] = contender(ours, inputs, mode, settings.backend, interface)
        for _ in range(4 if settings.on_gpu else 1):
            codes = {name: run()[0] for name, run in runs.items()}
            wait(settings)
        if (error := relative_error(codes[OURS], codes[settings.rivals[0]])) > BOUNDS[settings.precision][0]:
            raise ArithmeticError(f"{interface} on {inputs.workload} differs from PyTorch by {error:.1e}")
        times = time_in_turn(runs, settings, rounds)
    return times | {"ratio": min(times[name] for name in settings.rivals) / times[OURS]}


def warm_contenders(inputs: Inputs, mode: str, settings: Settings, failures: dict[str, str]) -> dict[str, Contender]:
    names = (*settings.rivals, OURS)
    return warm_up(lambda name: contender(name, inputs, mode, settings.backend), names, settings, failures)


def warm_up(
    create: Callable[[str], Contender], names: Iterable[str], settings: Settings, failures: dict[str, str]
) -> dict[str, Contender]:
    """Create each contender and call it until it has compiled and tuned."""
    torch.compiler.reset()  # Or it would count every workload against one limit on recompiling.
    contenders = {}
    for name in names:
        with _recording(name, failures):
            run = create(name)
            for _ in range(5 if settings.on_gpu else 2):
                run()
                wait(settings)
            contenders[name] = run
    return contenders


def capture_graphs(contenders: dict[str, Contender], failures: dict[str, str]) -> dict[str, Contender]:
    graphs = {}
    for name, run in contenders.items():
        with _recording(name + GRAPHED, failures):
            graphs[name + GRAPHED] = graphed(run)
    return graphs


@contextlib.contextmanager
def environment(settings: Settings) -> Iterator[None]:
    """On a GPU: cuDNN's search and the precision, and one side stream for all, since a capture needs one."""
    if not settings.on_gpu:
        yield
        return
    flags = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=settings.precision == "tf32")
    with flags, torch.cuda.device(settings.device):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()


def wait(settings: Settings) -> None:
    if settings.on_gpu:
        torch.cuda.synchronize(settings.device)


def _check(contenders: dict[str, Contender], inputs: Inputs, settings: Settings, result: Result) -> None:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        expected = contender("eager", inputs.map(lambda tensor: tensor.to(settings.reference_dtype)), result.mode)()
    for name, run in contenders.items():
        result.errors[name] = compute_errors(run(), expected, 1 if result.mode == "train" else len(expected))
    check_errors(result, settings)


def compute_errors(actual: Sequence[Tensor], expected: Sequence[Tensor], output_count: int) -> tuple[float, float]:
    """The worst relative error of the first `output_count` tensors, and of the gradients that follow them."""
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    return max(errors[:output_count]), max(errors[output_count:], default=0.0)


def check_errors(result: Result, settings: Settings) -> None:
    """Record a failure unless our errors are within `BOUNDS`, or within twice eager PyTorch's own."""
    own = result.errors.get("eager", (0.0, 0.0))
    bounds = [max(bound, 2 * error) for bound, error in zip(BOUNDS[settings.precision], own, strict=True)]
    for name, found in result.errors.items():
        if name.startswith(OURS) and (found[0] > bounds[0] or found[1] > bounds[1]):
            result.failures[name] = f"the errors of its codes and gradients are {found}, above {tuple(bounds)}"


def relative_error(found: Tensor, expected: Tensor) -> float:
    distance = (found.double() - expected).norm()
    error = float(distance / expected.double().norm()) if distance else 0.0  # A tiny code may be all zeros.
    return math.inf if math.isnan(error) else error


def time_in_turn(contenders: dict[str, Contender], settings: Settings, rounds: int) -> dict[str, float]:
    """Median times in ms. Each round times everyone, in a new order, so that a drift in speed favours no one."""

    def sample(name: str, calls: int) -> float:
        run = contenders[name]
        wait(settings)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait(settings)
        return (time.perf_counter() - start) / calls

    def calls_in_a_sample(name: str) -> int:
        first = sample(name, 1)
        return 1 if first > 3 * SHORTEST_SAMPLE else math.ceil(SHORTEST_SAMPLE / min(first, sample(name, 1)))

    gc.collect()  # Compiling leaves much garbage, which is not to be collected on anyone's time.
    calls = {name: calls_in_a_sample(name) for name in contenders}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(sample(name, calls[name]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def _describe_layers(inputs: Inputs, settings: Settings, result: Result) -> None:
    codes = inputs.codes()
    result.densities = [round(density(code), 3) for code in codes]
    for signal, weight, layer in zip([inputs.x, *codes], inputs.weights, inputs.workload.layers, strict=False):
        choice = lobcod_ops.which_backend(signal, weight, stride=layer.stride, padding=layer.padding)
        result.backends.append(choice.name if settings.backend == "auto" else settings.backend)


@contextlib.contextmanager
def _recording(name: str, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures[name] = f"{type(error).__name__}: {error}"[:500]
