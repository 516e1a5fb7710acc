"""`solve` and `ml_solve`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lobcod_ops.geometry import Extent, per_layer
from lobcod_ops.solvers import methods
from lobcod_ops.solvers.arguments import checked_count, checked_number, pose, warm_start
from lobcod_ops.solvers.least_squares import certify_estimate
from lobcod_ops.solvers.precision import full_precision


class Samples(NamedTuple):
    """Tensors on the CPU, with one entry for each sample."""

    objective: Tensor
    bound: Tensor
    """The optimum is at least this."""
    iterations: Tensor
    converged: Tensor


class Solution(NamedTuple):
    code: Tensor
    """Channels-last, with no gradient."""
    objective: float
    """Of `code`, summed over the batch."""
    iterations: int
    """The most that a sample took."""
    converged: bool
    """Whether the duality gap shows every sample's objective to be within the tolerance of its optimum."""
    samples: Samples


def solve(
    x: Tensor,
    weight: Tensor,
    lam: Tensor | float,
    *,
    stride: Extent = 1,
    padding: Extent = 0,
    mask: Tensor | None = None,
    nonnegative: bool = False,
    code: Tensor | None = None,
    method: str = "auto",
    tolerance: float = 1e-3,
    max_iterations: int = 10_000,
) -> Solution:
    """Minimise `½‖mask · (x − convT(code, weight))‖² + lam · ‖code‖₁` for each sample.

    Args:
        x: The signal, (batch, channels, height, width) or (batch, channels, length), or either without the batch.
        weight: The atoms, shaped like the weight of a `Conv2d` or `Conv1d`. They may have any norms.
        lam: One number, at least 0.
        stride: As in `Conv2d`.
        padding: As in `Conv2d`.
        mask: Broadcasts to `x`. Where it is 0, `x` may hold anything, even NaN.
        nonnegative: Keep the code at or above 0.
        code: A warm start, which is left unchanged. It is ignored for a sample that a zero code suits better.
        method: "lobcod", which needs a CPU, "fista", or "auto" for the faster.
        tolerance: How far above the optimum the objective may be, as a share of the optimum.
        max_iterations: Sweeps of "lobcod", or steps of "fista".
    """
    tolerance = checked_number(tolerance, "tolerance")
    max_iterations = checked_count(max_iterations, "max_iterations", 0)
    problem, frame = pose(x, weight, lam, stride, padding, mask, nonnegative)
    with full_precision(x.device):
        start = None if code is None else warm_start(code, problem, frame)
        margin = 0.5 if frame.dtype.itemsize < 4 else 1  # For rounding the code to half precision.
        estimate = methods.pursue(problem, start, method, margin * tolerance, max_iterations)
        if not problem.lam.all():
            estimate = certify_estimate(problem, estimate, margin * tolerance, max_iterations)
        code, objective, bound, iterations = estimate
        code = frame.code_out(code)
        if frame.may_round(problem):
            rounded = frame.code_in(code, problem)
            objective = problem.objective(rounded, problem.residual(rounded))
        converged = problem.is_solved(objective, bound, tolerance)
    samples = Samples(objective * frame.objective_unit, bound * frame.objective_unit, iterations, converged)
    most_iterations = max(iterations.tolist(), default=0)
    return Solution(code, float(samples.objective.sum()), most_iterations, bool(converged.all()), samples)


def ml_solve(
    x: Tensor,
    weights: Sequence[Tensor],
    lams: Sequence[Tensor | float] | Tensor | float,
    *,
    strides: int | Sequence[Extent] = 1,
    paddings: int | Sequence[Extent] = 0,
    mask: Tensor | None = None,
    nonnegative: bool = False,
    codes: Sequence[Tensor | None] | None = None,
    method: str = "auto",
    tolerance: float = 1e-3,
    max_iterations: int = 10_000,
) -> list[Solution]:
    """The multi-layer pursuit that `ml_lobcod` unfolds: each layer's signal is the code of the layer before.

    No layer's objective holds a deeper code, so sweeping the layers in turn until all converge ends where solving
    them in order does, and the latter spends nothing on signals that will still change.

    `weights`, `lams`, `strides`, `paddings` and the warm starts `codes` have one entry for each layer, as `solve`
    takes it, and one number may serve all layers. `mask` belongs to `x`.

    Returns:
        Each layer's solution. It has converged only if those before it have, since they make its signal.
    """
    if isinstance(weights, Tensor) or not hasattr(weights, "__len__") or len(weights) == 0:
        raise ValueError("weights is no list of layers; expected a list with one tensor for each layer")
    depth = len(weights)
    lists = {
        "lams": lams,
        "strides": strides,
        "paddings": paddings,
        "codes": [None] * depth if codes is None else codes,
    }
    layers = zip(weights, *(per_layer(values, depth, name) for name, values in lists.items()), strict=True)
    solutions: list[Solution] = []
    for weight, lam, stride, padding, code in layers:
        try:
            solution = solve(
                x, weight, lam, stride=stride, padding=padding, mask=mask, nonnegative=nonnegative, code=code,
                method=method, tolerance=tolerance, max_iterations=max_iterations,
            )  # fmt: skip
        except (TypeError, ValueError) as error:
            raise type(error)(f"in the layer of weights[{len(solutions)}], {error}") from None
        if solutions:
            converged = solution.samples.converged & solutions[-1].samples.converged
            samples = solution.samples._replace(converged=converged)
            solution = solution._replace(converged=bool(converged.all()), samples=samples)
        solutions.append(solution)
        x, mask = solution.code, None
    return solutions
