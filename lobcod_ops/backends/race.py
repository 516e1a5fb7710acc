"""How "auto" chooses on a GPU: the first call for a class of shapes checks each back end against PyTorch's
operators and times it. So the default is right, and no slower than PyTorch, on cards that were never measured.
"""

import functools
import json
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops.backends import disk_cache
from lobcod_ops.backends.base import Choice, Epilogue, Gate, Kernels, Shrink, must_be_deterministic, tf32_allowed
from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.geometry import Geometry, Shape

MAX_TRIAL_ELEMENTS = 1 << 24
"""A trial is cut to about this many elements, which fill any GPU and take little of its memory."""
_ROUNDS = 5
_HEAD_START = 4_000_000
"""GPU cycles in which the host queues a trial, so that the clock sees the kernels and not their launches."""

_verdicts: dict[Hashable, "Verdict"] = {}
_one_at_a_time = threading.RLock()  # The trial of a loop runs those of its steps.


class Lap(NamedTuple):
    """Microseconds for one step."""

    forward: float
    backward: float


class Verdict(NamedTuple):
    name: str
    reason: str
    has_failure: bool = False
    """A failure may be transient, so the next process tries again."""


def winner(able: Sequence[type[Kernels]], geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Choice:
    """The fastest of `able`, which are in order of preference, or PyTorch's operators."""

    def run_trial() -> Verdict:
        trial = Trial(geometry, dtype, device)
        return first_sound(able, trial) if must_be_deterministic() else race(able, trial, measure_microseconds)

    candidates = {backend.name: backend for backend in able} | {PlainKernels.name: PlainKernels}
    if (verdict := get_verdict((*candidates, classify_shape(geometry), dtype), device, run_trial)) is None:
        return Choice(able[0], "it comes first in the fixed order, for a graph capture or for lack of memory")
    return Choice(candidates[verdict.name], verdict.reason, True)


def classify_shape(g: Geometry) -> Hashable:
    return g.channels, g.atoms, g.kernel, g.stride, g.padding, g.needles.bit_length(), min(g.code_size).bit_length()


def get_verdict(key: Hashable, device: torch.device, run_trial: Callable[[], Verdict]) -> Verdict | None:
    """The result of a trial, from this process or an earlier one. None if it is unknown and cannot be run now."""
    key = key, tf32_allowed(), must_be_deterministic()
    if (key, device) not in _verdicts:
        with _one_at_a_time, torch.cuda.device(device), torch.no_grad(), torch.autocast("cuda", enabled=False):
            disk_key = key, _describe_environment(device)
            if stored := disk_cache.read_entry("trials", disk_key):
                return _verdicts.setdefault((key, device), Verdict(*json.loads(stored)))
            if (key, device) not in _verdicts:
                if torch.cuda.is_current_stream_capturing():  # A trial would wait for the GPU.
                    return None
                try:
                    _verdicts[key, device] = verdict = run_trial()
                except torch.OutOfMemoryError:
                    return None
                if not verdict.has_failure:
                    disk_cache.write_entry("trials", disk_key, json.dumps(verdict).encode())
    return _verdicts[key, device]


@functools.cache
def _describe_environment(device: torch.device) -> Hashable:
    """The GPU, and the versions of all code that a trial runs. Each release of torch pins cuDNN and Triton."""
    package = Path(__file__).parents[1]
    files = [*package.glob("_cuda*"), *package.glob("backends/**/*.py"), *package.glob("backends/**/*.cuh")]
    properties = torch.cuda.get_device_properties(device)
    return (
        properties.name,
        properties.multi_processor_count,
        torch.__version__,
        max(path.stat().st_mtime for path in files),
    )


class Trial:
    """One step and its backward, on random tensors."""

    def __init__(self, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> None:
        self.geometry = g = _limit_problem_size(geometry)
        generator = torch.Generator(device).manual_seed(0)  # The user's random numbers stay as they were.

        def draw(shape: Shape) -> Tensor:
            values = torch.randn(shape, dtype=dtype, device=device, generator=generator)
            return values.contiguous(memory_format=torch.channels_last)

        self.x, self.code, self.grad = draw(g.signal_shape), draw(g.code_shape).relu_(), draw(g.code_shape)
        self.weight = draw(g.weight_shape) / math.sqrt(g.patch + g.atoms)
        self.shrink = Shrink("relu", torch.full((1, g.atoms, 1, 1), 0.1, dtype=torch.float32, device=device))
        rounds_operands = dtype != torch.float32 or (device.type == "cuda" and tf32_allowed())
        self.tolerance = 5e-2 if dtype == torch.bfloat16 else 1e-2 if rounds_operands else 1e-3

    def bind(self, backend: type[Kernels]) -> Kernels:
        return backend(self.geometry, self.x.dtype, self.x.device)

    def results(self, backend: type[Kernels]) -> list[Tensor]:
        kernels = self.bind(backend)
        return self.forward(kernels) + self.backward(kernels)

    def forward(self, kernels: Kernels) -> list[Tensor]:
        to_residual = Epilogue(-1.0, terms=((1.0, self.x),))
        to_code = Epilogue(terms=((1.0, self.code),), shrink=self.shrink)
        return [kernels.step(self.code, self.weight, to_residual, self.weight, to_code, False)[0]]

    def backward(self, kernels: Kernels) -> list[Tensor]:
        threshold_grads: list[Tensor] = []
        to_code = Epilogue(-1.0, terms=((1.0, self.grad),), gate=Gate(self.shrink, self.code, threshold_grads))
        code_grad, u = kernels.step(self.grad, self.weight, Epilogue(), self.weight, to_code, True)
        assert u is not None
        correlation = kernels.correlation()
        correlation.add(self.x, self.grad, 1.0)
        correlation.add(u, self.code, -1.0)
        return [code_grad, u, correlation.total(), threshold_grads[0].sum(0)]


def race(able: Sequence[type[Kernels]], trial: Trial, clock: Callable[[Callable[[], object]], float]) -> Verdict:
    """The back end with the fastest training step, among those that are right and whose forward beats PyTorch's."""

    def lap(kernels: Kernels) -> Lap:
        return Lap(clock(lambda: trial.forward(kernels)), clock(lambda: trial.backward(kernels)))

    faults: list[str] = []
    field: list[type[Kernels]] = [PlainKernels, *_sound(able, trial, faults)]
    laps = {backend: lap(trial.bind(backend)) for backend in field}
    best = min((k for k in laps if laps[k].forward <= laps[PlainKernels].forward), key=lambda k: sum(laps[k]))
    times = ", ".join(f"{k.name} {lap.forward:.0f} + {lap.backward:.0f}" for k, lap in laps.items())
    return Verdict(
        best.name, "; ".join([f"it won a race (µs for a step and its backward: {times})", *faults]), bool(faults)
    )


def first_sound(able: Sequence[type[Kernels]], trial: Trial) -> Verdict:
    """A choice that no clock has a say in."""
    faults: list[str] = []
    first = next(_sound(able, trial, faults), PlainKernels)
    return Verdict(
        first.name, "; ".join(["it comes first in the fixed order of deterministic mode", *faults]), bool(faults)
    )


def _sound(able: Sequence[type[Kernels]], trial: Trial, faults: list[str]) -> Iterator[type[Kernels]]:
    """The back ends that agree with PyTorch's operators. What is wrong with the others goes into `faults`."""
    expected = trial.results(PlainKernels)
    for backend in able:
        try:
            check_results(trial.results(backend), expected, trial.tolerance)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever a compiler or a driver raises, PyTorch's operators can still serve.
            faults.append(f"the {backend.name} back end failed its trial: {error}")
            warnings.warn(f"lobcod_ops: {faults[-1]}. This layer will do without it.", stacklevel=2)
        else:
            yield backend


def _limit_problem_size(g: Geometry) -> Geometry:
    """Fewer samples, and if one is still too large, a smaller one."""
    sample = max(math.prod(g.signal_shape[1:]), math.prod(g.code_shape[1:]))
    g = g._replace(batch=min(g.batch, max(MAX_TRIAL_ELEMENTS // sample, 1)))
    if sample <= MAX_TRIAL_ELEMENTS:
        return g
    height, width = g.code_size
    smaller = g.with_code_size((height, math.ceil(width / 2)) if width > height else (math.ceil(height / 2), width))
    return _limit_problem_size(smaller) if smaller.needles < g.needles else g


def check_results(results: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    for result, value in zip(results, expected, strict=True):
        # The floor of 1 is for a sum that happens to cancel.
        error = float((result.float() - value.float()).norm() / value.float().norm().clamp(min=1))
        if not error <= tolerance:
            raise ArithmeticError(f"its result differs from PyTorch's by {error:.1e}")


def measure_microseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return min(times)
