"""Selects a layer's `Configuration` on the GPU at hand.

A configuration other than the default runs only after it has matched float64 and been faster there.
"""

import json
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.backends import race
from lobcod_ops.backends.base import Epilogue, Gate, Kernels, must_be_deterministic
from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.backends.triton import plans, tiles
from lobcod_ops.backends.triton.kernels.arithmetic import HALF, TF32
from lobcod_ops.backends.triton.launch import Card, card_of
from lobcod_ops.backends.triton.plans import Configuration, Method
from lobcod_ops.geometry import Geometry

DEFAULT = Configuration()
_MIN_MULTIPLY_COUNT = 1 << 26
"""Of one product. A smaller one takes no longer than its launch."""
_MIN_MULTIPLY_COUNT_FOR_METHODS = 1 << 29
"""Each further method costs seconds of compiling, and a smaller product is bound by latency whatever its method."""
_MIN_SPEEDUP = 1.03
_TOLERANCE = 2 * torch.finfo(torch.float16).eps
_STEP_COUNT = 3

Backend = Callable[[Geometry, torch.dtype, torch.device, Configuration], Kernels]
Clock = Callable[[Callable[[], object]], float]
Workload = Callable[[Kernels, race.Trial], list[Tensor]]


def select_configuration(backend: Backend, geometry: Geometry, precision: int, device: torch.device) -> Configuration:
    card = card_of(device)
    if precision != TF32.value or must_be_deterministic() or not is_tunable(geometry, card):
        return DEFAULT

    def run_trial() -> race.Verdict:
        return Tuner(backend, race.Trial(geometry, torch.float32, device), card, race.measure_microseconds).run_search()

    verdict = race.get_verdict(("triton configuration", race.classify_shape(geometry)), device, run_trial)
    return DEFAULT if verdict is None else parse_configuration(verdict.name)


def is_tunable(g: Geometry, card: Card) -> bool:
    """Whether a TF32 layer is wide, aligned and large enough for float16 copies, on Hopper."""
    if card.capability != 90 or g.needles * g.patch * g.atoms < _MIN_MULTIPLY_COUNT:
        return False
    is_wide = min(g.channels, g.atoms) >= 16 and g.patch >= 128 and tiles.is_aligned(HALF.value, g.channels, g.atoms)
    # `pack` reduces the peaks of all atoms and channels in registers. Its padding must leave the offsets 32-bit.
    fits = g.atoms + g.channels <= 4096 and g.atoms * g.patch <= plans.MAX_ELEMENTS // 64
    return is_wide and fits and plans.synthesis(g, TF32.value, card)[1] is None


def parse_configuration(text: str) -> Configuration:
    analysis, synthesis, correlates_strips = json.loads(text)
    return Configuration(Method(analysis), Method(synthesis), correlates_strips)


class Tuner:
    """A greedy search, which changes one choice at a time."""

    def __init__(self, backend: Backend, trial: race.Trial, card: Card, clock: Clock) -> None:
        self.backend, self.trial, self.card, self.clock = backend, trial, card, clock
        self.microseconds: dict[tuple[Workload, Configuration], float] = {}
        self.expected: dict[Workload, list[Tensor]] = {}
        self.has_failure = False
        g = trial.geometry  # A spectral norm of about 1 keeps a chain of steps in the range of float16.
        norm = math.sqrt(g.patch) + math.sqrt(g.atoms * max(math.prod(g.kernel) / math.prod(g.stride), 1))
        trial.weight /= norm * trial.weight.std()

    def run_search(self) -> race.Verdict:
        best = Configuration(Method.COPIES, Method.COPIES)
        for change in self._list_method_changes():
            if self._is_faster(best._replace(**change), best, run_forward):
                best = best._replace(**change)
        is_faster = self._is_faster(best, DEFAULT, run_forward) and self._is_faster(best, DEFAULT, run_backward)
        if not is_faster or self._measure(best, run_backward_out_of_range) == math.inf:
            best = DEFAULT
        has_strips = tiles.select_correlation_strip_tile(self.trial.geometry) is not None
        if has_strips and self._is_faster(Configuration(correlates_strips=True), DEFAULT, run_correlation):
            best = best._replace(correlates_strips=True)
        times = [f"{run.__name__} {json.dumps(key)} {time:.1f} µs" for (run, key), time in self.microseconds.items()]
        return race.Verdict(json.dumps(best), ", ".join(times), self.has_failure)

    def _list_method_changes(self) -> list[dict[str, Any]]:
        g = self.trial.geometry
        if g.needles * g.patch * g.atoms < _MIN_MULTIPLY_COUNT_FOR_METHODS:
            return []
        planners: dict[str, Callable[[Method], object]] = {
            "analysis": lambda method: plans.analysis(g, TF32.value, self.card, False, method),
            "synthesis": lambda method: plans.synthesis(g, TF32.value, self.card, method),
        }
        return [
            {name: method}
            for name, plan in planners.items()
            for method in (Method.STRIPS, Method.TMA)
            if plan(method) != plan(Method.COPIES)
        ]

    def _is_faster(self, candidate: Configuration, baseline: Configuration, workload: Workload) -> bool:
        return _MIN_SPEEDUP * self._measure(candidate, workload) < self._measure(baseline, workload)

    def _measure(self, configuration: Configuration, workload: Workload) -> float:
        """Microseconds for a pass, packing included, or infinity if it fails or differs from float64."""
        trial = self.trial

        def run_pass() -> list[Tensor]:
            return workload(self.backend(trial.geometry, torch.float32, trial.x.device, configuration), trial)

        if workload not in self.expected:
            self.expected[workload] = workload(PlainKernels(trial.geometry, torch.float64, trial.x.device), trial)
        if (workload, configuration) not in self.microseconds:
            try:
                race.check_results(run_pass(), self.expected[workload], _TOLERANCE)
                self.microseconds[workload, configuration] = self.clock(run_pass)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Whatever a compiler or a driver raises, the default can still serve.
                warnings.warn(f"lobcod_ops: the Triton {configuration} failed its trial: {error}", stacklevel=2)
                self.microseconds[workload, configuration], self.has_failure = math.inf, True
        return self.microseconds[workload, configuration]


def run_forward(kernels: Kernels, trial: race.Trial) -> list[Tensor]:
    x, weight = trial.x.to(kernels.dtype), trial.weight.to(kernels.dtype)
    code = kernels.analysis(x, weight, Epilogue(shrink=trial.shrink))
    for _ in range(_STEP_COUNT):
        to_code = Epilogue(terms=((1.0, code),), shrink=trial.shrink)
        code, _ = kernels.step(code, weight, Epilogue(-1.0, terms=((1.0, x),)), weight, to_code, False)
    return [code]


def run_backward(kernels: Kernels, trial: race.Trial, grad: Tensor | None = None) -> list[Tensor]:
    weight, threshold_grads = trial.weight.to(kernels.dtype), list[Tensor]()
    gate = Gate(trial.shrink, trial.code.to(kernels.dtype), threshold_grads)
    grad = (trial.grad if grad is None else grad).to(kernels.dtype)
    grad = kernels.pointwise(Epilogue(terms=((1.0, grad),), gate=gate), trial.geometry.code_shape)
    for _ in range(_STEP_COUNT):
        grad, _ = kernels.step(grad, weight, Epilogue(), weight, Epilogue(-1.0, terms=((1.0, grad),), gate=gate), True)
    return [grad, threshold_grads[-1].sum(0)]


def run_backward_out_of_range(kernels: Kernels, trial: race.Trial) -> list[Tensor]:
    """No scale brings these gradients into the range of float16, so every product falls back to TF32."""
    return [result * 2.0**90 for result in run_backward(kernels, trial, trial.grad * 2.0**-90)]


def run_correlation(kernels: Kernels, trial: race.Trial) -> list[Tensor]:
    correlation, x = kernels.correlation(), trial.x.to(kernels.dtype)
    for code in (trial.code.to(kernels.dtype), trial.grad.to(kernels.dtype)) * 2:
        correlation.add(x, code, 1.0)
    return [correlation.total()]
