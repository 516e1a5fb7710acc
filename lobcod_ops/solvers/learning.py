"""`learn_dictionary`."""

import math
import warnings
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops.backends.base import wide_dtype
from lobcod_ops.geometry import Extent, check_equal, per_axis
from lobcod_ops.solvers import methods
from lobcod_ops.solvers.arguments import Frame, check_finite, check_floating, checked_count, pose
from lobcod_ops.solvers.atom_update import best_share, descent, revive, to_unit_norm, usage
from lobcod_ops.solvers.precision import full_precision
from lobcod_ops.solvers.problem import Problem

# The atoms are about to move, so a rough code will do. These are a pursuit's iterations from zero and from the last.
_COLD, _WARM = 24, 8
_MOST_MOMENTUM = 0.9
_STOCHASTIC_MOMENTUM = 0.7
_ELEMENTS_PER_CHUNK = 2**17

Epochs = Iterator[tuple[Tensor, float, bool]]
"""The weight after each epoch, the objective during it, and whether any atom is in use."""


class LearnedDictionary(NamedTuple):
    weight: Tensor
    """Atoms of norm 1, shaped like the weight of a `Conv2d` or `Conv1d`."""
    objectives: list[float]
    """For each epoch, the sum over the signals, with the rough codes and the atoms of that moment."""


def learn_dictionary(
    x: Tensor,
    atoms: int,
    kernel_size: Extent,
    lam: Tensor | float,
    *,
    stride: Extent = 1,
    padding: Extent = 0,
    mask: Tensor | None = None,
    nonnegative: bool = False,
    epochs: int = 50,
    batch_size: int | None = None,
    weight: Tensor | None = None,
    seed: int = 0,
    progress: Callable[[LearnedDictionary], object] | None = None,
) -> LearnedDictionary:
    """Find atoms of norm 1 with which `solve` reaches a low objective on the signals.

    Args:
        x: The signals, (batch, channels, height, width) or (batch, channels, length).
        atoms: How many to learn.
        kernel_size: Of each atom, as in `Conv2d`. For 1-D signals with many channels, give a 1-tuple.
        lam: Below the largest norm of a patch of `x`. Otherwise as in `solve`, like `stride`, `padding`, `mask`
            and `nonnegative`.
        epochs: Passes over the signals.
        batch_size: None updates the atoms once an epoch, and keeps every signal's code. A number updates them after
            that many signals, drawn at random, and keeps only their codes.
        weight: The atoms to start from, by default random ones. It is left unchanged.
        seed: For the random atoms and draws. torch's own generator is left alone.
        progress: Called after each epoch with the result so far.
    """
    check_floating(x, "x")
    if x.dim() not in (3, 4) or 0 in x.shape:
        expected = "(batch, channels, height, width) or (batch, channels, length), with no empty axis"
        raise ValueError(f"x has shape {tuple(x.shape)}; expected {expected}")
    if x.dim() == 3:
        _check_1d_intent(x, kernel_size, weight)
    kernel = [checked_count(n, "kernel_size", 1) for n in per_axis(kernel_size, x.dim() - 2, "kernel_size")]
    shape = (checked_count(atoms, "atoms", 1), x.shape[1], *kernel)
    epochs = checked_count(epochs, "epochs", 0)
    batch_size = None if batch_size is None else checked_count(batch_size, "batch_size", 1)
    generator = torch.Generator().manual_seed(checked_count(seed, "seed", 0))
    weight = _first_atoms(x, shape, weight, generator)
    problem, frame = pose(x, weight, lam, stride, padding, mask, nonnegative, learning=True)
    max_lam = _compute_max_lam(problem)
    if 0 < max_lam <= problem.lam[0]:
        raise ValueError(f"lam is {float(lam):g}, which makes every code zero; {_describe_max_lam(max_lam, frame)}")

    def result(weight: Tensor) -> LearnedDictionary:
        copy = weight.reshape(shape).to(x.dtype, memory_format=torch.contiguous_format, copy=True)
        return LearnedDictionary(copy, objectives.copy())

    objectives: list[float] = []
    learned = result(problem.weight)
    run = _batch(problem, generator) if batch_size is None else _stochastic(problem, batch_size, epochs, generator)
    has_nonzero_code = False
    for _ in range(epochs):
        with full_precision(x.device):
            weight, objective, is_used = next(run)
        has_nonzero_code |= is_used
        objectives.append(objective * float(frame.objective_unit[0]))
        learned = result(weight)
        if progress is not None:
            progress(learned)
    if epochs and not has_nonzero_code:
        advice = _describe_max_lam(max_lam, frame) if max_lam else "x is zero wherever an atom covers it"
        warnings.warn(f"every code was zero at lam={float(lam):g}, so no atom was learned; {advice}", stacklevel=2)
    return learned


def _check_1d_intent(x: Tensor, kernel_size: Extent, weight: Tensor | None) -> None:
    """A stack of images without a channel axis has the shape of 1-D signals with a channel for each row."""
    reading = f"x has shape {tuple(x.shape)}, which is read as (batch, channels, length)"
    advice = "for a stack of images, pass x[:, None]"
    if isinstance(kernel_size, tuple | list) and len(kernel_size) == 2:
        raise ValueError(f"kernel_size is {kernel_size!r}, but {reading}; {advice}")
    if weight is None and isinstance(kernel_size, Integral) and x.shape[1] >= max(int(kernel_size), 2):
        warnings.warn(f"{reading}; {advice}, and for 1-D signals, kernel_size=({kernel_size},)", stacklevel=3)


def _compute_max_lam(problem: Problem) -> float:
    """The largest norm of a patch, which no correlation with an atom of norm 1 exceeds."""
    g, max_energy = problem.geometry, 0.0
    for signals in problem.weighted(problem.x).split(max(1, _ELEMENTS_PER_CHUNK // problem.x[0].numel())):
        energy = F.pad(signals.square().sum(1), [g.padding[1]] * 2 + [g.padding[0]] * 2).cpu().double()
        for size, stride in zip(g.kernel, g.stride, strict=True):
            totals = F.pad(energy.mT.cumsum(2), (1, 0))  # Running sums, whose cost does not grow with the kernel.
            energy = (totals[..., size:] - totals[..., :-size])[..., ::stride]
        max_energy = max(max_energy, float(energy.max()))
    return math.sqrt(max_energy)


def _describe_max_lam(max_lam: float, frame: Frame) -> str:
    max_lam *= float(frame.objective_unit[0] / frame.code_unit[0])
    return f"expected lam well below {max_lam:.4g}, the largest norm of a patch of x"


def _first_atoms(x: Tensor, shape: tuple[int, ...], given: Tensor | None, generator: torch.Generator) -> Tensor:
    planar = (*shape[:2], -1, shape[-1])
    drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").view(planar)
    weight = to_unit_norm(drawn, drawn).to(x.device, wide_dtype(x.dtype))
    if given is not None:
        check_floating(given, "weight", x)
        check_equal(tuple(given.shape), shape, "weight")
        given = given.detach().reshape(planar).to(weight.dtype)
        check_finite(given, "weight")
        weight = to_unit_norm(given, weight)
    return weight.reshape(shape)


def _rough_code(problem: Problem, start: Tensor | None) -> tuple[Tensor, float]:
    method = methods.for_few_iterations(problem.x.device)
    found = methods.pursue(problem, start, method, 0.0, _COLD if start is None else _WARM)
    return found.code, float(found.objective.sum())


def _batch(problem: Problem, generator: torch.Generator) -> Epochs:
    """Codes and atoms take turns. Each holds the other back, so the atoms are extrapolated while that helps."""
    code, weight, last_objective, streak = None, problem.weight, torch.inf, 0
    while True:
        code, objective = _rough_code(problem, code)
        residual, used = problem.residual(code), usage(code)
        direction = descent(problem, code, residual, used)
        moved = to_unit_norm(problem.weight + best_share(problem, code, residual, direction) * direction, weight)

        streak = streak + 1 if objective < last_objective else 0
        ahead = to_unit_norm(moved + min(streak / (streak + 2), _MOST_MOMENTUM) * (moved - weight), moved)
        problem = problem._replace(weight=revive(problem, residual, ahead, used.flatten() == 0, generator))
        weight, last_objective = torch.where(used == 0, problem.weight, moved), objective
        yield weight, objective, bool(used.any())


def _stochastic(problem: Problem, batch_size: int, epochs: int, generator: torch.Generator) -> Epochs:
    """Descent with momentum, at a rate that falls to zero so that the noise of the draws averages out.

    The step follows running means. One fitted to each draw would give quiet signals as much say as loud ones.
    """
    weight, count = problem.weight, problem.geometry.batch
    velocity, mean_usage, mean_share = torch.zeros_like(weight), torch.zeros_like(weight[:, :1, :1, :1]), 0.0
    steps, taken = epochs * math.ceil(count / batch_size), 0
    while True:
        objective = 0.0
        for samples in torch.randperm(count, generator=generator, device="cpu").split(batch_size):
            part = problem.select(samples)._replace(weight=weight)
            code, of_part = _rough_code(part, None)
            objective, residual = objective + of_part, part.residual(code)
            mean_usage = mean_usage.lerp(usage(code), max(1 / (taken + 1), 0.05))
            direction = descent(part, code, residual, mean_usage)
            mean_share += max(1 / (taken + 1), 0.2) * (best_share(part, code, residual, direction) - mean_share)
            del code  # Before the next one is made.

            velocity = _STOCHASTIC_MOMENTUM * velocity + mean_share * direction
            weight = to_unit_norm(weight + (1 - taken / steps) * velocity, weight)
            weight = revive(part, residual, weight, mean_usage.flatten() <= 1e-6 * mean_usage.mean(), generator)
            taken += 1
        yield weight, objective, bool(mean_usage.any())
