"""Local block coordinate descent, by the kernel in csrc/cpu/solver."""

import functools

import torch
from torch import Tensor

from lobcod_ops.backends import native
from lobcod_ops.layout import channels_last
from lobcod_ops.solvers.problem import Estimate, Problem

# The kernel comes back this often, so that Python can handle a Ctrl-C.
_SECONDS_A_CALL = 0.05


@functools.cache
def refusal(device: torch.device) -> str | None:
    """Why the kernel cannot run, or None if it can."""
    if device.type != "cpu":
        return f"it takes CPU tensors, and these are on {device}"
    try:
        native.load("cpu")
    except ImportError as error:
        return f"it is not installed ({error})"
    return None


def pursue(problem: Problem, start: Tensor | None, tolerance: float, max_iterations: int) -> Estimate:
    """Takes a float32 problem, and overwrites `start`."""
    from lobcod_ops.backends.cpu import instruction_set  # It needs the compiled kernels.

    lam = problem.lam.contiguous()
    code = problem.empty_code() if start is None else start
    found = Estimate(code, torch.empty_like(lam), torch.empty_like(lam), torch.empty_like(lam, dtype=torch.int64))
    tensors = found._asdict() | {"lam": lam, "slack": problem.slack(), "floor": problem.floor()}
    tensors |= {"x": channels_last(problem.x), "weight": problem.weight.contiguous()}
    tensors["importance"] = None if problem.importance is None else channels_last(problem.importance)
    pursuit = native.load("cpu").Pursuit(
        problem.geometry,
        tensors,
        problem.nonnegative,
        start is not None,
        tolerance,
        max_iterations,
        instruction_set(),
        torch.get_num_threads(),
    )
    while not pursuit.run(_SECONDS_A_CALL):
        pass
    return found
