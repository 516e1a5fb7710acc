"""Times `solve` on a GPU beside FISTA in plain PyTorch and SPORCO on CuPy, all to within 1e-3 of the optimum.

`solve` is called with its defaults, so its time includes the proof. The baselines are told where to stop.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lobcod_ops
from benchmarks.harness import Settings, environment, time_in_turn
from benchmarks.report import save
from benchmarks.sporco_comparison.cases import Case, create_gpu_cases
from benchmarks.sporco_comparison.pytorch_fista import ITERATIONS_PER_GRAPH, PytorchFista
from benchmarks.sporco_comparison.stages import ROUNDING
from benchmarks.sporco_comparison.tuning import TOLERANCE, tune_on_gpu

_MAX_ITERATIONS = 5000


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sporco_comparison.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-sporco", action="store_true", help="implied where CuPy is not installed")
    options = parser.parse_args()
    settings, results = Settings(options.device, "float32"), {}
    with_sporco = not options.no_sporco and importlib.util.find_spec("cupy") is not None
    for name, case in create_gpu_cases().items():
        if re.search(options.only, name):
            case = case._replace(x=case.x.to(options.device), weight=case.weight.to(options.device))
            results[name] = measure_case(case, settings, options.rounds, with_sporco and len(case.x) == 1)
            print(f"{name}: {results[name]}", flush=True)
            if options.out:
                save(options.out, settings, results=results)


def measure_case(case: Case, settings: Settings, rounds: int, with_sporco: bool) -> dict[str, Any]:
    with environment(settings):
        target = (1 + TOLERANCE) * lobcod_ops.solve(case.x, case.weight, case.lam, tolerance=1e-5).objective
        solution = lobcod_ops.solve(case.x, case.weight, case.lam)
        baseline = _create_fastest_baseline(case, settings)
        iterations = {"ours": solution.iterations, "pytorch": _count_iterations(baseline, case, target)}
        runs: dict[str, Callable[[], Tensor]] = {
            "ours": lambda: lobcod_ops.solve(case.x, case.weight, case.lam).code,
            "pytorch": functools.partial(baseline.run, iterations["pytorch"]),
        }
    # On the default stream, which CuPy uses.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        row: dict[str, Any] = {"shape": list(case.x.shape), "converged": solution.converged}
        if with_sporco:
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    sporco = tune_on_gpu(case)
            except Exception as error:  # SPORCO patches its own modules for CuPy, which depends on the versions.
                traceback.print_exc()
                row["sporco_failure"] = f"{type(error).__name__}: {error}"[:500]
            else:
                runs["sporco"], iterations["sporco"] = functools.partial(sporco.run, case), sporco.iterations
                row["sporco_solver"] = [sporco.solver, sporco.settings]
        for name, run in [("ours", runs["ours"]), *runs.items()]:
            if not (objective := case.objective(run())) <= target * (1 + ROUNDING):
                raise ArithmeticError(f"{name} reached the objective {objective}; expected at most {target}")
    times = time_in_turn({name: _return_list(run) for name, run in runs.items()}, settings, rounds)
    ratios = {name: time / times["ours"] for name, time in times.items() if name != "ours"}
    return row | {"iterations": iterations, "median_ms": times, "ratios": ratios}


def _create_fastest_baseline(case: Case, settings: Settings) -> PytorchFista:
    baselines = {str(layout): PytorchFista(case, layout) for layout in (torch.contiguous_format, torch.channels_last)}
    times = time_in_turn({name: baseline.advance for name, baseline in baselines.items()}, settings, 1)
    return baselines[min(times, key=times.__getitem__)]


def _count_iterations(baseline: PytorchFista, case: Case, target: float) -> int:
    baseline.run(0)
    for count in range(ITERATIONS_PER_GRAPH, _MAX_ITERATIONS, ITERATIONS_PER_GRAPH):
        if case.objective(baseline.resume(ITERATIONS_PER_GRAPH)) <= target:
            return count
    raise ArithmeticError(f"the PyTorch baseline did not reach the objective {target} in {_MAX_ITERATIONS} iterations")


def _return_list(run: Callable[[], Tensor]) -> Callable[[], list[Tensor]]:
    return lambda: [run()]


if __name__ == "__main__":
    main()
