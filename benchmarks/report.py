"""Results as a table and as data."""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.contenders import OURS
from benchmarks.harness import Result, Settings


def table(results: Sequence[Result], settings: Settings) -> str:
    """Our best time beside the fastest PyTorch. On a GPU, the last column has ours called with no CUDA graph."""
    rows = [["workload", "mode", "fastest PyTorch", "ms", "ours, ms", "ratio", "target", "ours without a graph, ms"]]
    for result in results:
        rival = result.fastest(ours=False)
        times = [result.median_ms.get(name or "") for name in (rival, result.fastest(ours=True), OURS)]
        theirs, ours, called = map(format_time, times)
        ratio = format_ratio(result.ratio)
        rows.append([result.workload, result.mode, rival or "-", theirs, ours, ratio, f"{result.target:g}×", called])
    return format_table(rows if settings.on_gpu else [row[:-1] for row in rows], results, settings)


def format_time(ms: float | None) -> str:
    return "failed" if ms is None else f"{ms:.3f}" if ms < 10 else f"{ms:.1f}"


def format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}×"


def format_table(rows: Sequence[Sequence[str]], results: Sequence[Result], settings: Settings) -> str:
    """The hardware, the rows with all columns but the first three aligned right, and the failures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(row[i].ljust(width) if i < 3 else row[i].rjust(width) for i, width in enumerate(widths))
        for row in rows
    ]
    failures = [f"{r.workload} {r.mode}: {name} failed: {why}" for r in results for name, why in r.failures.items()]
    hardware = hardware_name(settings) + ("" if settings.on_gpu else f", {torch.get_num_threads()} threads")
    return "\n".join([f"{hardware}, {settings.precision}, torch {torch.__version__}", *lines, *failures])


def write(path: Path, results: Sequence[Result], settings: Settings) -> None:
    rows = [{"ratio": r.ratio, "rival": r.fastest(ours=False), **dataclasses.asdict(r)} for r in results]
    save(path, settings, threads=torch.get_num_threads(), results=rows)


def save(path: Path, settings: Settings, **figures: object) -> None:
    """Write figures as JSON, with what they were measured on."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if settings.on_gpu:
        versions["cuda"] = str(torch.version.cuda)
        versions["cudnn"] = str(torch.backends.cudnn.version())
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["triton"] = importlib.metadata.version("triton")
    data = {
        "hardware": hardware_name(settings),
        "precision": settings.precision,
        "backend": settings.backend,
        "versions": versions,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data | figures, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def hardware_name(settings: Settings) -> str:
    if settings.on_gpu:
        return torch.cuda.get_device_name(settings.device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
