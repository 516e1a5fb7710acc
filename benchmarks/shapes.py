"""Time each interface on a few shapes that no kernel was tuned to, beside the same code in eager PyTorch.

Both sides are called as a user's script calls them, with no `torch.compile` and no CUDA graph of the caller's. The
rival is the faster of the two memory formats. `benchmarks.sweep` covers many more shapes on the CPU.
"""

import argparse
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.contenders import EAGER, MODES
from benchmarks.harness import Settings, compare
from benchmarks.workloads import Layer, Workload, build
from lobcod_ops.geometry import Shape


def _six_steps(signal: Shape, atoms: int, kernel: int, stride: int) -> Workload:
    return Workload(signal, (Layer(atoms, (kernel,) * (len(signal) - 2), stride, kernel // 2, 0.3),), 5, "soft")


SHAPES = {
    "tiny": _six_steps((1, 1, 13, 11), 8, 3, 1),
    "colour": _six_steps((4, 3, 120, 160), 48, 5, 1),
    "large": _six_steps((100, 1, 128, 128), 96, 9, 2),
    "audio": _six_steps((16, 1, 32_000), 128, 63, 8),
    "line": _six_steps((16, 40, 3000), 96, 9, 1),
    "odd": _six_steps((12, 27, 45, 37), 75, 5, 1),
    "deep": _six_steps((24, 96, 40, 56), 192, 3, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5, help="samples of each contender")
    parser.add_argument("--out", type=Path, help="a JSON file for the median times in ms")
    options = parser.parse_args()
    settings = Settings(options.device, "tf32" if options.device.type == "cuda" else "float32", rivals=EAGER)

    columns = [(interface, mode) for interface in ("step", "encode", "module") for mode in MODES]
    print(f"{'':8}" + "".join(f"{interface + ' ' + mode:>16}" for interface, mode in columns))
    results = {}
    for name in options.shapes:
        inputs = build(SHAPES[name], settings.device)
        results[name] = {" ".join(column): compare(inputs, *column, settings, options.rounds) for column in columns}
        print(f"{name:8}" + "".join(f"{times['ratio']:15.2f}×" for times in results[name].values()), flush=True)
        if options.out:
            report.save(options.out, settings, results=results)


if __name__ == "__main__":
    main()
