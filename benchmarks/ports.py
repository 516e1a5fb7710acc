"""Time the ported networks of examples/, and the default layer, beside their originals in plain PyTorch.

The rival is the fastest of the original run eagerly or through `torch.compile`, contiguous or channels-last. A training
step includes the update of the weights, so that a layer that normalises them has to follow.
"""

import argparse
import copy
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.contenders import MODES, OURS, RIVALS, Contender
from benchmarks.harness import Settings, environment, relative_error, time_in_turn
from benchmarks.report import hardware_name
from examples import cdlnet, conv_lista, cscnet, fista_autoencoder
from lobcod_ops.nn import SparseCoding2d


class Port(NamedTuple):
    plain: nn.Module
    ported: nn.Module
    arguments: tuple[Tensor, ...]
    modes: tuple[str, ...] = MODES


class Ista(nn.Module):
    """The loop of a default layer, which it starts equal to. It is spared the normalising."""

    def __init__(self, layer: SparseCoding2d) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.atoms().detach())
        self.threshold = nn.Parameter(layer.threshold.detach().view(-1, 1, 1).clone())
        self.iterations, self.padding = layer.iterations, layer.kernel_size[0] // 2

    def forward(self, x: Tensor) -> Tensor:
        v = F.conv2d(x, self.weight, padding=self.padding)
        for _ in range(self.iterations):
            code = v.sign() * F.relu(v.abs() - self.threshold)
            residual = x - F.conv_transpose2d(code, self.weight, padding=self.padding)
            v = code + F.conv2d(residual, self.weight, padding=self.padding)
        return v.sign() * F.relu(v.abs() - self.threshold)


class CscDenoiser(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, noisy: Tensor) -> Tensor:
        return cscnet.denoise(self.net.reconstruct if isinstance(self.net, SparseCoding2d) else self.net, noisy)


def ista(signal: tuple[int, ...], atoms: int, kernel_size: int) -> Port:
    layer = SparseCoding2d(signal[1], atoms, kernel_size, padding="same", iterations=5, threshold=0.1)
    return Port(Ista(layer), layer, (torch.randn(signal),))


def published_cscnet(weights: Path, images: Path) -> Port:
    net = cscnet.load(weights)
    with np.load(images) as file:
        clean = torch.from_numpy(file[min(file)])[None, None] / 255
    noisy = clean + cscnet.NOISE * torch.randn_like(clean)
    return Port(CscDenoiser(net), CscDenoiser(cscnet.port(net)), (noisy,), ("forward",))


def deepinv_conv_lista() -> Port:
    model = conv_lista.conv_lista(in_channels=3, out_channels=3)
    return Port(model, conv_lista.PortedConvLista(model), (torch.rand(1, 3, 96, 96),))


def adaptive_cdlnet() -> Port:
    net = cdlnet.CDLNet()
    return Port(net, cdlnet.PortedCDLNet(net), cdlnet.noisy_images(4, 128)[0])


def fista() -> Port:
    net = fista_autoencoder.FistaAutoencoder()
    return Port(net, fista_autoencoder.PortedFistaAutoencoder(net), fista_autoencoder.noisy_recordings(8, 16_000)[0])


PORTS: dict[str, Callable[[], Port]] = {
    "ista": functools.partial(ista, (8, 3, 64, 64), 64, 5),
    "ista_tiny": functools.partial(ista, (1, 1, 13, 11), 8, 3),
    "conv_lista": deepinv_conv_lista,
    "cdlnet": adaptive_cdlnet,
    "fista": fista,
}


def contender(name: str, port: Port, mode: str, device: torch.device) -> Contender:
    net = copy.deepcopy(port.ported if name == OURS else port.plain).to(device).train(mode == "train")
    arguments = [argument.to(device) for argument in port.arguments]
    if name.endswith("channels_last"):
        for tensor in [*net.parameters(), *arguments]:
            if tensor.dim() > 2:
                tensor.data = tensor.data.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    run = torch.compile(net, dynamic=False) if name.startswith("compiled") else net
    parameters: list[Tensor] = list(net.parameters())

    def train() -> list[Tensor]:
        output = run(*arguments)
        grads = torch.autograd.grad(output, parameters, output.detach())
        with torch.no_grad():
            torch._foreach_add_(parameters, grads, alpha=-1e-4 / output.numel())
        return [output.detach()]

    return train if mode == "train" else torch.no_grad()(lambda: [run(*arguments)])


def measure(port: Port, mode: str, settings: Settings, rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    with environment(settings):
        runs = {name: contender(name, port, mode, settings.device) for name in (*settings.rivals, OURS)}
        outputs = {name: run()[0] for name, run in runs.items()}
        for name in settings.rivals:
            if (error := relative_error(outputs[OURS], outputs[name])) > 1e-4:
                raise ArithmeticError(f"the port differs from {name} by {error:.1e}")
        times = time_in_turn(runs, settings, rounds)
    return times | {"ratio": min(times[name] for name in settings.rivals) / times[OURS]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ports", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--ports", nargs="*", choices=PORTS, default=list(PORTS))
    parser.add_argument("--cscnet", nargs=2, type=Path, metavar=("WEIGHTS", "IMAGES"), help="as examples.cscnet takes")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each contender")
    parser.add_argument("--out", type=Path, help="a JSON file for the median times in ms")
    options = parser.parse_args()
    settings = Settings(options.device, "float32", rivals=options.rivals)
    builders = {name: PORTS[name] for name in options.ports}
    if options.cscnet:
        builders["cscnet"] = functools.partial(published_cscnet, *options.cscnet)

    results = {}
    for name, build in builders.items():
        torch.manual_seed(0)
        port = build()
        for mode in port.modes:
            results[f"{name} {mode}"] = times = measure(port, mode, settings, options.rounds)
            print(f"{name:12}{mode:9}" + "  ".join(f"{key} {value:.2f}" for key, value in times.items()), flush=True)
    if options.out:
        data = {"hardware": hardware_name(settings), "precision": settings.precision, "torch": torch.__version__}
        options.out.write_text(json.dumps(data | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
