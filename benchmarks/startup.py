"""Time a new process's first training call on a GPU, with the caches on disk as an earlier process left them.

The clock starts once torch has initialised the GPU. It covers importing `lobcod_ops`, the call and its backward.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.harness import Settings

LAYERS = {"thin": ((10, 1, 128, 128), (169, 1, 7, 7), 2), "wide": ((32, 64, 32, 32), (128, 64, 3, 3), 1)}
SCRIPT = """
import time, torch
signal_shape, weight_shape, stride = {layer}
x, weight = torch.randn(signal_shape).cuda(), (torch.randn(weight_shape) / 100).cuda().requires_grad_()
weight.square().sum().backward()
torch.cuda.synchronize()
start = time.perf_counter()
import lobcod_ops
lobcod_ops.encode(x, weight, 0.01, iterations=9, stride=stride).square().sum().backward()
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def measure_first_call(name: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(layer=LAYERS[name])]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="processes for each layer")
    parser.add_argument("--out", type=Path, help="a JSON file for the median times in seconds")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    seconds = {}
    for name in LAYERS:
        first, *warm = [measure_first_call(name) for _ in range(1 + options.rounds)]
        seconds[name] = statistics.median(warm)
        print(f"{name}: {seconds[name]:.2f} s, after {first:.2f} s in the process that filled the caches", flush=True)
    if options.out:
        report.save(options.out, Settings(torch.device("cuda"), "tf32"), seconds=seconds)


if __name__ == "__main__":
    main()
