"""Measure on the CPU the bytes saved for the backward, the peak memory, and the growth at ten times the size.

A peak is the rise in a new process's resident memory over its first call, so it includes the kernels' scratch.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import lobcod_ops
from benchmarks import report
from benchmarks.contenders import MODES, OURS, contender
from benchmarks.harness import Settings, time_in_turn
from benchmarks.workloads import WORKLOADS, Inputs, build
from lobcod_ops import reference

SETTINGS = Settings(torch.device("cpu"), "float32")
GROWTHS = (("sed", "batch"), ("sed", "length"), ("cdlnet", "batch"), ("wide", "batch"))


def saved_bytes(inputs: Inputs, ml_lobcod: Callable[..., list[Tensor]]) -> int:
    """The size of the distinct storages that a training call saves."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    inputs = inputs.map(torch.clone)
    for parameter in inputs.parameters:
        parameter.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        inputs.codes(ml_lobcod)
    return sum(storages.values())


def peak_bytes(name: str, inputs: Inputs, mode: str) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_here, name, inputs, mode).result()


def _peak_here(name: str, inputs: Inputs, mode: str) -> int:
    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    contender(name, inputs._replace(x=inputs.x[:1, ..., :200]), mode)()  # Loads the code that a call needs.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    contender(name, inputs, mode)()
    return status("VmHWM") - before


def footprint(inputs: Inputs) -> dict[str, dict[str, int]]:
    saved = {"eager": saved_bytes(inputs, reference.ml_lobcod), OURS: saved_bytes(inputs, lobcod_ops.ml_lobcod)}
    return {"saved": saved} | {
        f"{mode} peak": {name: peak_bytes(name, inputs, mode) for name in saved} for mode in MODES
    }


def growth(inputs: Inputs, axis: str) -> dict[str, float]:
    """The factors by which our time and peak memory grow when the batch or the length grows tenfold."""
    sizes = {"usual": inputs, "large": inputs._replace(x=torch.cat([inputs.x] * 10, 0 if axis == "batch" else -1))}
    factors = {}
    for mode in MODES:
        times = time_in_turn({size: contender(OURS, each, mode) for size, each in sizes.items()}, SETTINGS, 3)
        factors[f"{mode} time"] = times["large"] / times["usual"]
        factors[f"{mode} peak"] = peak_bytes(OURS, sizes["large"], mode) / peak_bytes(OURS, inputs, mode)
    return factors


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--growth", action="store_true", help="measure the growth, and not the bytes")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args()

    results: dict[str, Any] = {}
    for name in options.workloads:
        inputs = build(WORKLOADS[name], ops=lobcod_ops)
        if options.growth:
            for axis in (axis for workload, axis in GROWTHS if workload == name):
                results[f"{name} {axis}"] = factors = growth(inputs, axis)
                print(name, axis, *(f"{what} {factor:.1f}×" for what, factor in factors.items()), sep=", ", flush=True)
        else:
            results[name] = footprint(inputs)
            for what, sizes in results[name].items():
                ours, eager = sizes[OURS] / 1e6, sizes["eager"] / 1e6
                print(f"{name:7} {what:13} {ours:6.0f} MB of eager's {eager:6.0f} MB, {ours / eager:.0%}", flush=True)
    if options.out:
        report.save(options.out, SETTINGS, threads=torch.get_num_threads(), results=results)


if __name__ == "__main__":
    main()
