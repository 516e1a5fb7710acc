"""Work out how far each workload's time on the CPU is from what arithmetic and memory allow.

The arithmetic limit is the time of the multiply-adds alone at the processor's peak rate, where each convolution skips
all zeros or takes a transform, whichever leaves fewer. The memory limit is the time to read each step's code and
signal, and write its result, at the rate of a large copy.
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.contenders import OURS
from benchmarks.harness import Settings, time_in_turn
from benchmarks.workloads import WORKLOADS, Workload
from lobcod_ops.geometry import fit, per_axis

SETTINGS = Settings(torch.device("cpu"), "float32")
TILE_SHARES = {((3, 3), 1): 0.25, ((4, 4), 2): 0.39, ((6, 6), 2): 0.25, ((3, 12), 2): 0.28}
"""Of the direct products, by kernel and stride, for the tiles of a wide layer. See docs/cpu.md."""
STRIP_POINTS = 8
"""A thin layer's strips turn this many points into `points + 1 - taps` rows of needles."""


def peak_rates() -> tuple[float, float]:
    """Multiply-adds a second in a large convolution of PyTorch's, and bytes a second in a large copy."""
    x = torch.randn(8, 256, 56, 56).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(256, 256, 3, 3).contiguous(memory_format=torch.channels_last)
    source, target = torch.ones(1 << 27), torch.ones(1 << 27)
    runs = {"convolution": lambda: [torch.conv2d(x, weight, None, 1, 1)], "copy": lambda: [target.copy_(source)]}
    ms = time_in_turn(runs, SETTINGS, 7)
    return 1e3 * x.numel() * weight[0].numel() / ms["convolution"], 1e3 * 2 * source.nbytes / ms["copy"]


def least_work(workload: Workload, mode: str) -> tuple[float, float]:
    """The multiply-adds and the bytes moved."""
    products = floats = 0.0
    signal, sweeps = workload.signal, workload.iterations
    for depth, layer in enumerate(workload.layers):
        weight = (layer.atoms, signal[1], *layer.kernel)
        g = fit(
            signal, weight, per_axis(layer.stride, 2, "stride"), per_axis(layer.padding, 2, "padding"), "x", "weight"
        )
        taps = g.kernel[0] / layer.stride
        strips = STRIP_POINTS / (STRIP_POINTS + 1 - taps) / taps
        tiles = TILE_SHARES.get((g.kernel, layer.stride), 1.0) if g.channels > 4 else strips
        is_blended = depth > 0
        sparse = sweeps + is_blended  # The syntheses. In the backward, every convolution has a sparse side.
        if mode == "train":
            sparse += 4 * sweeps + 1 + 3 * is_blended
        products += g.needles * g.atoms * g.patch * ((sweeps + 1) * tiles + sparse * min(tiles, layer.density))
        code, pixels = g.needles * g.atoms, g.batch * g.channels * g.size[0] * g.size[1]
        floats += (2 * sweeps + 1) * code + (sweeps + 1) * pixels
        if mode == "train":
            floats += (3 * sweeps + 3) * code + (sweeps + 1) * pixels * (1 + is_blended)
        signal = g.code_shape
    return products, 4 * floats


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("times", type=Path, help="what `benchmarks.run --out` wrote on this machine")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args()

    products_a_second, bytes_a_second = peak_rates()
    print(f"{products_a_second / 1e9:.0f} G multiply-adds and {bytes_a_second / 1e9:.0f} GB a second")
    results = {}
    for timed in json.loads(options.times.read_text(encoding="utf-8"))["results"]:
        products, moved = least_work(WORKLOADS[timed["workload"]], timed["mode"])
        limits = {"arithmetic": 1e3 * products / products_a_second, "memory": 1e3 * moved / bytes_a_second}
        name, ours = f"{timed['workload']} {timed['mode']}", timed["median_ms"][OURS]
        results[name] = limits | {OURS: ours}
        times = ", ".join(f"{what} {ms:.0f} ms" for what, ms in results[name].items())
        print(f"{name:15} {times}: {ours / max(limits.values()):.1f}× the limit")
    if options.out:
        report.save(
            options.out, SETTINGS, products_a_second=products_a_second, bytes_a_second=bytes_a_second, ms=results
        )


if __name__ == "__main__":
    main()
