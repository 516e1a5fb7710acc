"""Holds FISTA's state on the problem's device, and returns to the host only what a convergence check reads."""

from collections.abc import Callable, Hashable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lobcod_ops import backends
from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.layout import channels_last
from lobcod_ops.replay import Tensors, replayed
from lobcod_ops.solvers.fista.dual_bound import compute_dual_bound
from lobcod_ops.solvers.fista.iteration import State, create_state, run_iterations
from lobcod_ops.solvers.problem import Problem
from lobcod_ops.triton_support import can_run_triton, passes_first_use_check

ITERATIONS_PER_GRAPH = 10
_ATOM_ALIGNMENT = 4  # Zero atoms are added up to a multiple of this, so that kernels access 16 bytes at a time.


class Runner:
    """Takes ownership of `code`. Numbers for each sample are passed and returned on the CPU."""

    def __init__(self, problem: Problem, code: Tensor) -> None:
        self.problem, self.state = problem, create_state(problem, code)

    def run_iterations(self, count: int) -> None:
        for _ in range(count):  # One at a time, so that `self.state` keeps no old code alive.
            self.state = run_iterations(self.problem, self.state, 1)

    def get_code(self) -> Tensor:
        return self.state.code

    def compute_objective(self) -> Tensor:
        return self.problem.objective(self.state.code, self.state.residual).cpu()

    def compute_bound(self, max_correlation: Tensor, repair_count: int) -> Tensor:
        return compute_dual_bound(self.problem, self.state.residual, max_correlation, repair_count)

    def keep_samples(self, indices: Tensor) -> None:
        self.problem, self.state = self.problem.select(indices), State(*(field[indices] for field in self.state))


class CudaRunner(Runner):
    """Runs a backend's kernels directly, from a CUDA graph where the launches take longer than the kernels."""

    def __init__(self, problem: Problem, code: Tensor) -> None:
        self._atom_count = problem.geometry.atoms
        if padding := -self._atom_count % _ATOM_ALIGNMENT:
            geometry = problem.geometry._replace(atoms=self._atom_count + padding)
            problem = problem._replace(geometry=geometry, weight=F.pad(problem.weight, (0,) * 7 + (padding,)))
            code = F.pad(code.movedim(1, -1), (0, padding)).movedim(-1, 1)
        super().__init__(problem._replace(lam=problem.lam.to(code.device)), code)
        self._iterate = run_iterations
        self._bound: Callable[[Problem, Tensor, Tensor, int], Tensor] = compute_dual_bound
        if code.dtype == torch.float32 and can_run_triton(code.device) and _are_fused_kernels_correct(self.problem):
            from lobcod_ops.solvers.fista.fused_iteration import compute_fused_dual_bound, run_fused_iterations

            self._iterate, self._bound = run_fused_iterations, compute_fused_dual_bound

    def get_code(self) -> Tensor:
        return channels_last(self.state.code[:, : self._atom_count])

    def run_iterations(self, count: int) -> None:
        for done in range(0, count, ITERATIONS_PER_GRAPH):
            self._run_graph_of_iterations(min(ITERATIONS_PER_GRAPH, count - done))

    def compute_bound(self, max_correlation: Tensor, repair_count: int) -> Tensor:
        def compute(problem: Problem, residual: Tensor, limit: Tensor) -> list[Tensor]:
            return [self._bound(problem, residual, limit, repair_count)]

        arguments = self.state.residual, max_correlation.to(self.problem.x.device)
        return self._run((self._bound, repair_count), compute, *arguments)[0].cpu()

    def _run_graph_of_iterations(self, count: int) -> None:
        def iterate(problem: Problem, *state: Tensor) -> State:
            return self._iterate(problem, State(*state), count)

        self.state = State(*self._run((self._iterate, count), iterate, *self.state))

    def _run(self, key: Hashable, function: Callable[..., Tensors], *tensors: Tensor) -> list[Tensor]:
        """`function(problem, *tensors)`, which `key` identifies."""
        p = self.problem
        layer = p.geometry, p.x.dtype, p.x.device
        backend = backends.choose("auto", *layer).kernels

        def work(arguments: Tensors) -> Tensors:
            x, weight, importance, lam, *rest = cast(list[Tensor], arguments)
            return function(Problem(p.geometry, x, weight, importance, lam, p.nonnegative, backend(*layer)), *rest)

        key = key, layer, p.nonnegative, backend, backends.settings_of(p.x.device)()
        with torch.cuda.device(p.x.device):
            return cast(list[Tensor], replayed(key, work, (p.x, p.weight, p.importance, p.lam, *tensors), p.x.device))


def _are_fused_kernels_correct(problem: Problem) -> bool:
    from lobcod_ops.solvers.fista.fused_iteration import compute_fused_dual_bound, run_fused_iterations

    def compute_results(is_fused: bool) -> list[Tensor]:
        sample = problem.select(problem.x.flatten(1).norm(dim=1).argmax()[None])
        sample = sample._replace(kernels=PlainKernels(sample.geometry, sample.x.dtype, sample.x.device))
        iterate = run_fused_iterations if is_fused else run_iterations
        compute_bound = compute_fused_dual_bound if is_fused else compute_dual_bound
        state = iterate(sample, create_state(sample, sample.zero_code()), 3)
        return [state.code, state.residual, compute_bound(sample, state.residual, sample.lam, 1)]

    g = problem.geometry
    key = g.weight_shape, g.stride, problem.nonnegative, problem.importance is None, problem.x.device
    return passes_first_use_check("FISTA's Triton iteration", key, compute_results)


def create_runner(problem: Problem, code: Tensor) -> Runner:
    return (CudaRunner if code.is_cuda else Runner)(problem, code)
