"""Draw docs/performance.svg from the results that are kept beside this file."""

import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import MODES

RESULTS = Path(__file__).parent / "results"
COLOURS = dict(zip(MODES, ("#1f6fb2", "#e08214"), strict=True))


def _results(name: str) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))["results"]
    return results


def _bars(axes: Axes, results: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(result["workload"] for result in results))
    for shift, mode in zip((-0.2, 0.2), MODES, strict=True):
        own = [result for result in results if result["mode"] == mode]
        rows = [names.index(result["workload"]) + shift for result in own]
        bars = axes.barh(rows, [result["ratio"] for result in own], 0.38, color=COLOURS[mode], label=mode)
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.15)


def _dots(axes: Axes, results: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(result["family"] for result in results))
    for shift, mode in zip((-0.2, 0.2), MODES, strict=True):
        rows = [names.index(result["family"]) + shift for result in results]
        axes.scatter([result[mode]["ratio"] for result in results], rows, 14, COLOURS[mode], alpha=0.7, linewidths=0)
    axes.set_yticks(range(len(names)), names)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
    axes.minorticks_off()


def draw() -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    cpu, gpu, sweep = figure.subplots(1, 3)
    _bars(cpu, _results("epyc-zen3-float32"))
    _bars(gpu, _results("h100-tf32"))
    _dots(sweep, _results("epyc-zen3-sweep"))
    cpu.set(title="Two EPYC cores, float32", xlabel="speed-up over the fastest PyTorch")
    gpu.set(title="H100, TF32, in CUDA graphs", xlabel="speed-up over the fastest PyTorch")
    sweep.set(title="Random shapes on the EPYC", xlabel="speed-up over eager PyTorch")
    for axes in (cpu, gpu, sweep):
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    gpu.legend(loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lobcod"}):  # Small, and the same each time.
        draw().savefig(RESULTS.parents[1] / "docs" / "performance.svg", metadata={"Date": None})
