"""Time a whole training step of a default `SparseCoding` layer beside the fastest plain loop, and beside `encode`.

A step is `reconstruct`, a mean squared error, backward and Adam. Ours is called plainly, with Adam's defaults. The
loops have no normalisation, a fused Adam and, on a GPU, a CUDA graph of the whole step.

Most of a first run is spent compiling. With many cores, run one process with --warm-up-only for each workload and rival
at the same time, and then one that times them all with the same --block-steps.
"""

import copy
import functools
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness, report
from benchmarks.command_line import create_parser, parse_arguments
from benchmarks.contenders import CHANNELS_LAST, GPU_RIVALS, GRAPHED, OURS, Contender, to_channels_last
from benchmarks.harness import Result, Settings
from benchmarks.layer_workloads import LAYER_WORKLOADS, EncodeLayer, PlainLoop, build_layer
from benchmarks.workloads import density
from lobcod_ops.nn.coding_layer import CodingLayer

ENCODE = "encode"
LEARNING_RATE = 1e-5
"""Every step changes the weights, but all of them together hardly change the density of the code."""


@dataclass
class LayerResult(Result):
    batch: int = 0
    encode_ms: float | None = None
    time_over_encode: float | None = None


class TrainingStep:
    """A contender that returns the reconstruction, then the parameters' gradients."""

    def __init__(self, name: str, layer: CodingLayer, x: Tensor, block_steps: int) -> None:
        self.x = to_channels_last(x) if name.endswith(CHANNELS_LAST) else x
        self.model: CodingLayer | EncodeLayer
        if name in (OURS, ENCODE):
            self.model = copy.deepcopy(layer) if name == OURS else EncodeLayer(layer)
            self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        else:
            self.model = PlainLoop(layer, name, block_steps)
            self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE, fused=True, capturable=x.is_cuda)
        self.parameters = list(self.model.parameters())
        self.initial_state = copy.deepcopy(self.model.state_dict())

    def __call__(self) -> list[Tensor]:
        self.optimizer.zero_grad()
        reconstruction = self.model.reconstruct(self.x)
        F.mse_loss(reconstruction, self.x).backward()
        self.optimizer.step()
        return [reconstruction.detach(), *[p.grad for p in self.parameters if p.grad is not None]]


def measure_layer(
    name: str, settings: Settings, block_steps: int, rounds: int | None = None, warm_up_only: bool = False
) -> LayerResult:
    """Warm up, check and time every contender. One that fails is recorded, and the others continue."""
    workload = LAYER_WORKLOADS[name]
    layer, x = build_layer(workload, settings.device, harness.DTYPES[settings.precision])
    layer.backend = settings.backend
    result = LayerResult(name, "train", workload.gpu_target if settings.on_gpu else workload.cpu_target, batch=len(x))
    # The compiled rivals share one function, of which each has a first, a middle and a last block.
    with harness.environment(settings), torch._dynamo.config.patch(recompile_limit=3 * len(GPU_RIVALS)):
        create_step = functools.cache(lambda label: TrainingStep(label, layer, x, block_steps))
        contenders = harness.warm_up(create_step, (*settings.rivals, ENCODE, OURS), settings, result.failures)
        if warm_up_only:
            return result
        if settings.on_gpu:
            rivals = {label: run for label, run in contenders.items() if label in settings.rivals}
            contenders |= harness.capture_graphs(rivals, result.failures)
        steps = {label: create_step(label.removesuffix(GRAPHED)) for label in contenders}
        _check_steps(contenders, steps, layer, x, settings, result)
        result.median_ms = harness.time_in_turn(contenders, settings, rounds or settings.default_rounds)
        with torch.no_grad():
            result.densities = [round(density(layer(x)), 3)]
    result.encode_ms = result.median_ms.pop(ENCODE, None)
    if result.encode_ms and OURS in result.median_ms:
        result.time_over_encode = result.median_ms[OURS] / result.encode_ms
    return result


def _check_steps(
    contenders: dict[str, Contender],
    steps: dict[str, TrainingStep],
    layer: CodingLayer,
    x: Tensor,
    settings: Settings,
    result: Result,
) -> None:
    """Ours has the normalisation in its gradients, so its reference is the layer on PyTorch's operators."""
    layer, x = copy.deepcopy(layer).to(settings.reference_dtype), x.to(settings.reference_dtype)
    layer.backend = "reference"
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        expected_loop, expected_layer = (
            TrainingStep(name, layer, x, layer.iterations + 1)() for name in ("eager", OURS)
        )
    for name, run in contenders.items():
        steps[name].model.load_state_dict(steps[name].initial_state)
        expected = [expected_loop[0], *expected_layer[1:]] if name == OURS else expected_loop
        result.errors[name] = harness.compute_errors(run(), expected, 1)
    harness.check_errors(result, settings)


def format_results(results: Sequence[LayerResult], settings: Settings) -> str:
    rows = [["workload", "batch", "fastest PyTorch", "ms", "ours, ms", "ratio", "target", "encode, ms", "ours/encode"]]
    for result in results:
        rival = result.fastest(ours=False)
        times = [report.format_time(result.median_ms.get(name or "")) for name in (rival, result.fastest(ours=True))]
        ratios = [report.format_ratio(result.ratio), f"{result.target:g}×"]
        encode = [report.format_time(result.encode_ms), report.format_ratio(result.time_over_encode)]
        rows.append([result.workload, str(result.batch), rival or "-", *times, *ratios, *encode])
    return report.format_table(rows, results, settings)


def main(arguments: list[str] | None = None) -> int:
    parser = create_parser("python -m benchmarks.layers", __doc__, LAYER_WORKLOADS)
    parser.add_argument("--block-steps", type=int, default=6, help="the steps that torch.compile sees at a time")
    options, settings = parse_arguments(parser, arguments)
    if options.block_steps < 1:
        parser.error(f"--block-steps is {options.block_steps}; expected at least 1")
    results = []
    for name in options.workloads:
        start = time.perf_counter()
        results.append(measure_layer(name, settings, options.block_steps, options.rounds, options.warm_up_only))
        summary = ", ".join(f"{label} {ms:.3f} ms" for label, ms in results[-1].median_ms.items()) or "warmed up"
        print(f"{name} ({time.perf_counter() - start:.0f} s): {summary}", file=sys.stderr, flush=True)
        if options.out and not options.warm_up_only:
            report.write(options.out, results, settings)
    if not options.warm_up_only:
        print(format_results(results, settings))
    return int(any(result.ours_failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
