"""Build the CUDA kernels, run the GPU tests and compute-sanitizer, benchmark, and write the results as JSON.

Run it from the top of the checkout. It needs torch, triton, numpy, pytest and nvcc. The part "solvers" also needs
SPORCO and CuPy, and "detector" the libraries of the extra "sed".
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.cpp_extension import include_paths

from benchmarks.contenders import EAGER, GPU_RIVALS
from benchmarks.harness import DTYPES
from benchmarks.layer_workloads import LAYER_WORKLOADS
from benchmarks.shapes import SHAPES
from benchmarks.workloads import WORKLOADS
from csrc.commands import cuda_commands
from lobcod_ops.backends import disk_cache

PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PARTS = ("tests", "sanitizers", "functions", "layers", "shapes", "solvers", "detector", "startup")
# Shapes with ragged tiles, heavy padding and several samples to a tile. Sanitizers are too slow for the whole suite.
SANITIZED = "float32 and (above or 67 or many_tiles or everything or thin_large) and not negative"
SANITIZED_SUITES = {
    "cuda": ["tests/test_equivalence.py", "-k", f"cuda and {SANITIZED}"],
    "triton": ["tests/test_equivalence.py", "-k", f"triton and {SANITIZED}"],
    "loop": ["tests/test_persistent_loop.py", "-m", "gpu", "-k", "matches_reference and (stacks or fista or planes)"],
}
SANITIZER = shutil.which("compute-sanitizer")
SANITIZERS = {"memcheck": ("cuda", "triton", "loop"), "racecheck": ("cuda", "loop"), "synccheck": ("cuda", "loop")}
WORKERS = len(os.sched_getaffinity(0))


class Job(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None


class Runner:
    """Runs jobs, keeps each one's output in `logs`, and notes how it ended."""

    def __init__(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self.logs = logs
        self.outcomes: dict[str, dict[str, object]] = {}

    def together(self, jobs: list[Job]) -> None:
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(self.run, jobs))

    def run(self, job: Job) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        start, log = time.perf_counter(), self.logs / f"{job.name}.log"
        with log.open("w") as file:
            ended = subprocess.run(job.command, env=environment | (job.environment or {}), stdout=file, stderr=file)
        seconds = round(time.perf_counter() - start)
        summary = [line for line in log.read_text().splitlines() if " passed" in line or "SUMMARY" in line]
        self.outcomes[job.name] = {"passed": ended.returncode == 0, "seconds": seconds, "summary": summary}
        print(f"{job.name}: {f'FAILED, see {log}' if ended.returncode else 'ok'} ({seconds} s)", *summary, flush=True)

    @property
    def passed(self) -> bool:
        return all(outcome["passed"] for outcome in self.outcomes.values())


def build(runner: Runner) -> None:
    """As `setup.py` does, but with torch's copy of pybind11 and without ninja."""
    commands, link = cuda_commands(include_paths()[0])
    objects = {source: str(runner.logs / f"{source.name}.o") for source in commands}
    runner.together([Job(f"compile-{s.name}", [*commands[s], "-c", str(s), "-o", objects[s]]) for s in commands])
    module = f"lobcod_ops/_cuda{sysconfig.get_config_var('EXT_SUFFIX')}"
    runner.run(Job("link", [*link, *objects.values(), "-o", module]))
    Path("lobcod_ops/_cuda.unbuilt").unlink(missing_ok=True)


def tests() -> list[Job]:
    # Other files are not even imported, since they may need the detector's libraries.
    paths = sorted(Path("tests").rglob("test_*.py"))
    files = [str(path) for path in paths if re.search(r"mark\.gpu|DEVICES", path.read_text(encoding="utf-8"))]
    # Under CI=true a missing back end fails its tests rather than skips them.
    shards = max(1, 3 * WORKERS // 4)
    return [
        Job(f"tests-{i}", [*PYTEST, *files, "-m", "gpu", f"--shard={i}/{shards}"], {"CI": "true"})
        for i in range(shards)
    ]


def sanitizers() -> list[Job]:
    if SANITIZER is None:
        print("compute-sanitizer was not found, so memory and races go unchecked")
        return []
    return [
        Job(
            f"{tool}-{backend}",
            [SANITIZER, f"--tool={tool}", "--error-exitcode=1", *PYTEST, *SANITIZED_SUITES[backend]],
            # Each tensor is then an allocation of its own, whose ends the sanitizer knows.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "CI": "true"},
        )
        for tool, backends in SANITIZERS.items()
        for backend in backends
    ]


def plan_benchmarks(parts: list[str], precisions: list[str], rivals: list[str]) -> tuple[list[Job], list[Job]]:
    """The jobs that fill the compilers' caches, which may run together, and the benchmarks, which must run alone."""
    warm_ups, benchmarks = [], []

    def add_benchmark(name: str, command: list[str], warm_up_options: Iterable[list[str]]) -> None:
        benchmarks.append(Job(name, [*PYTHON, *command]))
        for index, options in enumerate(warm_up_options):
            warm_ups.append(Job(f"warm-up-{name}-{index}", [*PYTHON, *command, *options]))

    def split_warm_up(workloads: Iterable[str]) -> list[list[str]]:
        """A process for each compiled rival. One more compiles only our kernels."""
        groups = [[rival] for rival in rivals if rival not in EAGER] + [[]]
        return [["--warm-up-only", f"--workloads={name}", "--rivals", *group] for name in workloads for group in groups]

    common = ["--device=cuda", "--rivals", *rivals]
    for precision in precisions if "functions" in parts else ():
        add_benchmark(precision, ["benchmarks.run", f"--precision={precision}", *common], split_warm_up(WORKLOADS))
    if "layers" in parts:
        add_benchmark("layers", ["benchmarks.layers", *common], split_warm_up(LAYER_WORKLOADS))
    if "shapes" in parts:
        add_benchmark(
            "shapes", ["benchmarks.shapes", "--device=cuda"], [["--rounds=1", f"--shapes={name}"] for name in SHAPES]
        )
    if "solvers" in parts:
        add_benchmark("solvers", ["benchmarks.sporco_comparison.gpu"], [])
    if "detector" in parts:
        add_benchmark("detector", ["benchmarks.sed_training"], [["--rounds=1"]])
    if "startup" in parts:
        add_benchmark("startup", ["benchmarks.startup"], [])
    return warm_ups, benchmarks


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="the directory for the results")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--precisions", nargs="*", choices=DTYPES, default=["tf32"], help="for the functions")
    parser.add_argument("--rivals", nargs="+", choices=GPU_RIVALS, default=GPU_RIVALS, help="fewer compile sooner")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    start, runner = time.perf_counter(), Runner(Path("build/gpu/logs"))
    options.out.mkdir(parents=True, exist_ok=True)
    build(runner)
    if runner.passed:
        warm_ups, benchmarks = plan_benchmarks(options.parts, options.precisions, options.rivals)
        checks = (sanitizers() if "sanitizers" in options.parts else []) + (tests() if "tests" in options.parts else [])
        runner.together(checks + warm_ups)
        # The trials of "auto" were timed on a shared GPU, so the benchmarks must repeat them.
        shutil.rmtree(disk_cache.get_directory() / "trials", ignore_errors=True)
        for job in benchmarks:
            runner.run(job._replace(command=[*job.command, f"--out={options.out / job.name}.json"]))
            print((runner.logs / f"{job.name}.log").read_text(), flush=True)

    seconds = round(time.perf_counter() - start)
    summary = {"hardware": torch.cuda.get_device_name(), "parts": options.parts, "seconds": seconds}
    ends = {name: end for name, end in sorted(runner.outcomes.items()) if "warm-up" not in name or not end["passed"]}
    (options.out / "checks.json").write_text(json.dumps(summary | {"checks": ends}, indent=1) + "\n")
    return int(not runner.passed)


if __name__ == "__main__":
    sys.exit(main())
