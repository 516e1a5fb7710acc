"""Time seeded random shapes on the CPU, each through a random interface, beside the same code in PyTorch.

The rival is by default the faster of eager PyTorch's two memory formats.
"""

import argparse
import math
import random
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lobcod_ops
from benchmarks import report
from benchmarks.contenders import CHANNELS_LAST, EAGER, MODES, OURS, RIVALS
from benchmarks.harness import Settings, compare
from benchmarks.interfaces import INTERFACES
from benchmarks.workloads import Layer, Workload, build
from lobcod_ops.geometry import Shape

DENSITIES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1.0)
MOST_CODE_VALUES = 3e6


class Draw(random.Random):
    def between(self, low: int, high: int) -> int:
        """Each order of magnitude is as likely as the next."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def batch(self, most: int) -> int:
        return 1 if self.random() < 0.3 else self.between(2, most)

    def layer(self, atoms: int, kernel: Shape, stride: int, densities: tuple[float, ...] = DENSITIES) -> Layer:
        padding = self.choice([tuple((k - 1) // 2 for k in kernel)] * 3 + [0])
        return Layer(atoms, kernel, min(stride, max(kernel)), padding, self.choice(densities))


Drawn = tuple[Shape, Layer]


def _thin(draw: Draw) -> Drawn:
    signal = draw.batch(32), draw.choice([1, 1, 2, 3]), draw.between(48, 256), draw.between(48, 256)
    return signal, draw.layer(draw.between(32, 192), (draw.randint(4, 12),) * 2, draw.choice([1, 2, 2, 3, 4]))


def _like_sed(draw: Draw) -> Drawn:
    signal = draw.batch(8), draw.between(32, 96), draw.between(8, 40), draw.between(100, 500)
    kernel = draw.randint(2, 5), draw.randint(8, 16)
    return signal, draw.layer(draw.between(32, 96), kernel, draw.choice([1, 2, 2]), (0.1, 0.2, 0.3))


def _long_1d(draw: Draw) -> Drawn:
    signal = draw.batch(32), draw.between(1, 64), draw.between(1000, 50_000)
    return signal, draw.layer(draw.between(16, 256), (draw.between(16, 256),), draw.between(1, 16), DENSITIES[:3])


def _dense_5x5(draw: Draw) -> Drawn:
    signal = draw.batch(32), draw.between(8, 96), draw.between(16, 96), draw.between(16, 96)
    return signal, draw.layer(draw.between(16, 128), (5, 5), draw.choice([1, 1, 2]), (1.0,))


def _tiny(draw: Draw) -> Drawn:
    size = draw.choice([(13, 11), (draw.randint(8, 20), draw.randint(8, 20)), (draw.between(16, 200),)])
    layer = draw.layer(draw.between(4, 128), (draw.randint(2, 7),) * len(size), draw.choice([1, 1, 2]))
    return (draw.choice([1, 1, 2]), draw.between(1, 64), *size), layer


def _any(draw: Draw) -> Drawn:
    size = draw.choice([(draw.between(11, 160), draw.between(11, 160))] * 3 + [(draw.between(30, 20_000),)])
    kernel = draw.choice([(draw.between(1, 11),) * len(size), tuple(draw.between(1, 11) for _ in size)])
    layer = draw.layer(draw.between(2, 512), kernel, draw.choice([1, 1, 2, 2, 3, 4]))
    return (draw.batch(128), draw.between(1, 256), *size), layer


class Family(NamedTuple):
    draw: Callable[[Draw], Drawn]
    target: float
    products: tuple[float, float]
    """The fewest and most multiply-adds in one convolution."""


FAMILIES = {
    "thin": Family(_thin, 4, (2e7, 4e8)),
    "like_sed": Family(_like_sed, 2.5, (1e8, 8e8)),
    "long_1d": Family(_long_1d, 2, (2e7, 4e8)),
    "dense_5x5": Family(_dense_5x5, 1.5, (2e7, 6e8)),
    "tiny": Family(_tiny, 1, (0, 2e7)),
    "any": Family(_any, 1, (0, 3e8)),
}


class Case(NamedTuple):
    family: str
    number: int
    workload: Workload
    interface: str
    channels_last: bool
    threads: int

    def __str__(self) -> str:
        def times(sizes: Shape) -> str:
            return "×".join(map(str, sizes))

        layers = " · ".join(f"{n} of {times(k)} /{s} {share:.0%}" for n, k, s, _, share in self.workload.layers)
        how = f"{self.interface}, {'channels-last' if self.channels_last else 'contiguous'}, threads {self.threads}"
        return f"{self.family} {self.number}: {times(self.workload.signal)}, {layers}, {how}"


def draw_case(family: str, number: int, seed: int = 0) -> Case:
    draw, (fewest, most) = Draw(f"{family} {number} {seed}"), FAMILIES[family].products
    interface = list(INTERFACES)[number % len(INTERFACES)]
    while True:
        signal, layer = FAMILIES[family].draw(draw)
        code = _code_shape(signal, layer)
        products = math.prod(code) * signal[1] * math.prod(layer.kernel)
        if min(code) >= 1 and fewest <= products <= most and max(map(math.prod, (code, signal))) <= MOST_CODE_VALUES:
            break
    layers = [layer]
    if interface in ("ml_lobcod", "module") and FAMILIES[family].target == 1 and min(code[2:]) >= 4:
        layers.append(draw.layer(draw.between(4, 64), (draw.randint(2, 4),) * len(layer.kernel), 2))
    shrink = "soft" if max(layer.density for layer in layers) > 0.3 else draw.choice(["soft", "relu"])
    workload = Workload(signal, tuple(layers), draw.randint(2, 4), shrink, FAMILIES[family].target)
    return Case(family, number, workload, interface, draw.random() < 0.5, draw.choice([1, 2]))


def _code_shape(signal: Shape, layer: Layer) -> Shape:
    weight = torch.empty(layer.atoms, signal[1], *layer.kernel, device="meta")
    try:
        x = torch.empty(signal, device="meta")
        return lobcod_ops.step(x, None, weight, 0.0, stride=layer.stride, padding=layer.padding).shape
    except ValueError:  # The kernel does not fit.
        return (0,)


def measure(case: Case, settings: Settings, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(case.threads)
    inputs = build(case.workload, ops=lobcod_ops)
    ours = OURS + CHANNELS_LAST * case.channels_last
    times = {mode: compare(inputs, case.interface, mode, settings, rounds, ours) for mode in MODES}
    return {"case": str(case), "family": case.family, "target": case.workload.cpu_target, **times}


def summary(results: list[dict[str, Any]]) -> Iterator[str]:
    for family in dict.fromkeys(result["family"] for result in results):
        ratios = [result[mode]["ratio"] for result in results if result["family"] == family for mode in MODES]
        target = FAMILIES[family].target
        yield (
            f"{family:10} worst {min(ratios):5.2f}×  median {statistics.median(ratios):5.2f}×  "
            f"{sum(ratio >= target for ratio in ratios)} of {len(ratios)} reach {target:g}×"
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--cases", nargs="+", type=int, default=range(16), help="their numbers, by default 0 to 15")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=EAGER)
    parser.add_argument("--rounds", type=int, default=3, help="samples of each contender")
    parser.add_argument("--out", type=Path, help="a JSON file for the median times in ms")
    options = parser.parse_args(arguments)
    settings = Settings(torch.device("cpu"), "float32", rivals=options.rivals)

    results = []
    print("forward   train   (ours, ms)")
    for family in options.families:
        for number in options.cases:
            results.append(result := measure(draw_case(family, number, options.seed), settings, options.rounds))
            ratios = " ".join(f"{result[mode]['ratio']:6.2f}×" for mode in MODES)
            times = " / ".join(f"{result[mode][OURS]:.3g}" for mode in MODES)
            print(f"{ratios}  {f'({times})':16} {result['case']}", flush=True)
            if options.out:
                report.save(options.out, settings, seed=options.seed, results=results)
    print(*summary(results), sep="\n")


if __name__ == "__main__":
    main()
