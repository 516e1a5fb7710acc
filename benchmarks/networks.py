"""Time each network on the mnist and cifar encoders, beside the same network in eager PyTorch.

The rival is the faster of the network's twin and its "reference" back end, which leaves out the same repeated
convolutions as we do. Both get channels-last tensors, PyTorch's faster format on these encoders.
"""

import argparse
import copy
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import MODES, Contender
from benchmarks.harness import BOUNDS, Settings, environment, relative_error, time_in_turn
from benchmarks.network_twins import TWINS
from benchmarks.report import hardware_name
from benchmarks.workloads import BETA, WORKLOADS, Workload, density
from lobcod_ops.nn.networks import MLLoBCoDNet, MultiLayerNet


@torch.no_grad()
def build(kind: type[MultiLayerNet], workload: Workload, x: Tensor) -> MultiLayerNet:
    """The network with its default settings, and thresholds that give each code the workload's density."""
    geometry: list[Any] = list(zip(*workload.layers, strict=True))[:4]
    net = kind(x.shape[1], *geometry, iterations=workload.iterations, device=x.device).eval()
    if isinstance(net, MLLoBCoDNet):
        net.beta = BETA
    for index in 2 * list(range(len(workload.layers))):  # The layers affect each other, hence two rounds.
        low, high = 1e-5, 10.0
        for _ in range(9):
            middle = math.sqrt(low * high)
            net.get_parameter(f"layers.{index}.threshold").fill_(middle)
            too_dense = density(net.codes(x[:4])[index]) > workload.layers[index].density
            low, high = (middle, high) if too_dense else (low, middle)
    return net


def contenders(net: MultiLayerNet, x: Tensor, mode: str) -> dict[str, Contender]:
    ours, plain = net.train(mode == "train"), copy.deepcopy(net)
    plain.backend = "reference"
    last = torch.empty_like(x, memory_format=torch.channels_last).copy_(x)

    def contender(module: MultiLayerNet, forward: Callable[[], Tensor]) -> Contender:
        def train() -> list[Tensor]:
            code = forward()
            return [code.detach(), *torch.autograd.grad(code, list(module.parameters()), code.detach())]

        return train if mode == "train" else torch.no_grad()(lambda: [forward()])

    return {
        "ours": contender(ours, lambda: ours(x)),
        "twin": contender(plain, lambda: TWINS[type(net)](plain, last)[-1]),
        "reference": contender(plain, lambda: plain(last)),
    }


def measure(net: MultiLayerNet, x: Tensor, mode: str, settings: Settings, rounds: int) -> dict[str, float]:
    with environment(settings):
        runs = contenders(net, x, mode)
        if (error := relative_error(runs["ours"]()[0], runs["twin"]()[0])) > BOUNDS[settings.precision][0]:
            raise ArithmeticError(f"{type(net).__name__} differs from its twin by {error:.1e}")
        times = time_in_turn(runs, settings, rounds)
    return times | {"ratio": min(times["twin"], times["reference"]) / times["ours"]}


def main() -> None:
    kinds = {kind.__name__: kind for kind in TWINS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--networks", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--workloads", nargs="+", choices=["mnist", "cifar"], default=["mnist", "cifar"])
    parser.add_argument("--rounds", type=int, default=3, help="samples of each contender")
    parser.add_argument("--out", type=Path, help="a JSON file for the median times in ms")
    options = parser.parse_args()
    settings = Settings(options.device, "tf32" if options.device.type == "cuda" else "float32")

    results = {}
    for workload in options.workloads:
        for name in options.networks:
            torch.manual_seed(0)
            x = torch.randn(WORKLOADS[workload].signal).to(options.device)
            net = build(kinds[name], WORKLOADS[workload], x)
            for mode in MODES:
                results[f"{workload} {name} {mode}"] = times = measure(net, x, mode, settings, options.rounds)
                details = ", ".join(f"{who} {ms:.1f} ms" for who, ms in times.items() if who != "ratio")
                print(f"{workload:6} {name:13} {mode:8} {times['ratio']:5.2f}×  ({details})", flush=True)
    if options.out:
        data = {"hardware": hardware_name(settings), "precision": settings.precision, "torch": torch.__version__}
        options.out.write_text(json.dumps(data | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
