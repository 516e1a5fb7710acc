"""Finds SPORCO's best solver and settings for a case, and the work that each side needs to reach one objective."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import lobcod_ops
from benchmarks.sporco_comparison.cases import Case
from benchmarks.sporco_comparison.rivals import STARTS, Rival, Settings

TOLERANCE = 1e-3
MOST_ITERATIONS = 1000
LEARNING_ITERATIONS = {"batch": 100, "stochastic": 600}
MOST_EPOCHS = 100


class Match(NamedTuple):
    rival: Rival
    target: float
    """The objective that both sides reach."""
    epochs: int | None = None
    """Ours, for learning."""

    def run_ours(self, case: Case) -> Tensor:
        if self.epochs is None:
            return lobcod_ops.solve(case.x, case.weight, case.lam).code
        batch_size = None if case.learning == "batch" else 1
        atoms, _, *kernel = case.weight.shape
        return lobcod_ops.learn_dictionary(
            case.x, atoms, kernel, case.lam, weight=case.weight, epochs=self.epochs, batch_size=batch_size
        ).weight


def tune(case: Case) -> Match:
    with np.errstate(all="ignore"):  # Some settings diverge.
        return _tune_pursuit(case) if case.learning is None else _tune_learning(case, case.learning)


def _tune_pursuit(case: Case) -> Match:
    """Every solver is tuned on a crop. The fastest, and any within a quarter of its time, then run on the whole."""
    crop, whole = _Trials(case.cropped()), _Trials(case)
    for solver, start in STARTS[None].items():
        _climb(functools.partial(crop.iterations, solver), start, 2.0)
    solver, settings, _ = crop.fastest()
    _climb(functools.partial(crop.iterations, solver), settings, math.sqrt(2))
    least = crop.best[solver][0]
    for seconds, rival in crop.best.values():
        if seconds <= 1.25 * least:
            whole.iterations(rival.solver, rival.settings)
    return Match(whole.fastest(), whole.target)


def tune_on_gpu(case: Case) -> Rival:
    """A GPU is fast enough to tune on the whole signal. It takes the two solvers that win on a CPU."""
    trials = _Trials(case)
    for solver, setting in (("ADMM", "rho"), ("PGM, backtracking", "L")):
        _climb(functools.partial(trials.iterations, solver), STARTS[None][solver], 2.0, only=setting)
    return trials.fastest()


class _Trials:
    """Runs pursuits until they are within the tolerance, and keeps each solver's best."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.target = (1 + TOLERANCE) * lobcod_ops.solve(case.x, case.weight, case.lam, tolerance=1e-5).objective
        self.best: dict[str, tuple[float, Rival]] = {}

    def fastest(self) -> Rival:
        return min(self.best.values(), key=lambda entry: entry[0])[1]

    def iterations(self, solver: str, settings: Settings) -> float:
        """Infinite for settings that are no better than the best so far."""
        best = self.best[solver][1] if solver in self.best else None
        if best is not None and best.settings == settings:
            return best.iterations
        objectives, pauses = [], []
        clock = time.perf_counter if self.case.x.is_cuda else time.process_time

        def is_done(code: Tensor) -> bool:
            if code.is_cuda:
                torch.cuda.synchronize()
            start = clock()
            objectives.append(self.case.objective(code))
            pauses.append((start, clock()))
            return not self.target < objectives[-1] < math.inf

        Rival(solver, settings, MOST_ITERATIONS if best is None else best.iterations - 1).run(self.case, is_done)
        reached = objectives[-1] <= self.target
        print(f"  {solver} {settings}: {len(objectives)} iterations, {'reached' if reached else 'short'}", flush=True)
        if not reached:
            return math.inf
        # The median leaves out FFTW's planning.
        seconds = float(np.median([after[0] - before[1] for before, after in itertools.pairwise(pauses)]))
        self.best[solver] = seconds * len(objectives), Rival(solver, settings, len(objectives))
        return len(objectives)


def _tune_learning(case: Case, kind: str) -> Match:
    """SPORCO gets a fixed number of iterations, and its best dictionary sets the target.

    Its settings are tuned on a crop, and then the atoms' step size again on the whole.
    """
    finalists = []
    for solver, start in STARTS[kind].items():
        settings, _ = _climb(functools.partial(_quality, case.cropped(), solver), start, 2.0)
        settings, target = _climb(functools.partial(_quality, case, solver), settings, 2.0, only="pixel")
        finalists.append(Match(Rival(solver, settings, LEARNING_ITERATIONS[kind]), target))
    best = min(finalists, key=lambda match: match.target)
    for epochs in range(1, MOST_EPOCHS):
        if case.quality(best._replace(epochs=epochs).run_ours(case)) <= best.target:
            return best._replace(epochs=epochs)
    raise RuntimeError(f"learn_dictionary did not reach {best.target} in {MOST_EPOCHS} epochs")


def _quality(case: Case, solver: str, settings: Settings) -> float:
    weight = Rival(solver, settings, LEARNING_ITERATIONS[str(case.learning)]).run(case)
    found = case.quality(weight) if weight.isfinite().all() else math.inf
    print(f"  {solver} {settings}: {found:.3f}", flush=True)
    return found


def _climb(
    cost: Callable[[Settings], float], settings: Settings, factor: float, only: str = ""
) -> tuple[Settings, float]:
    """Multiply or divide by `factor` each setting whose name holds `only`, for as long as the cost falls."""
    least = cost(settings)
    for name in [name for name in settings if only in name]:
        for change in factor, 1 / factor:
            start = settings
            while (found := cost(trial := settings | {name: float(f"{settings[name] * change:.3g}")})) < least:
                settings, least = trial, found
            if settings is not start:
                break
    return settings, least
