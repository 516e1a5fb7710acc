"""The options that `benchmarks.run` and `benchmarks.layers` share."""

import argparse
import os
from collections.abc import Collection
from pathlib import Path

import torch

from benchmarks.contenders import GPU_RIVALS, RIVALS
from benchmarks.harness import DTYPES, Settings
from lobcod_ops import backends


def create_parser(command: str, description: str | None, workloads: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--precision", choices=DTYPES, help="by default torch's: float32 on a CPU, tf32 on a GPU")
    parser.add_argument("--backend", choices=backends.NAMES, default="auto")
    parser.add_argument("--rivals", nargs="*", choices=GPU_RIVALS, help="by default all, but autotuned only on a GPU")
    parser.add_argument("--rounds", type=int, help="samples of each contender: by default 7 on a CPU, 21 on a GPU")
    parser.add_argument("--out", type=Path, help="a JSON file for the results, rewritten after each")
    parser.add_argument("--warm-up-only", action="store_true", help="fill the compilers' caches and time nothing")
    return parser


def parse_arguments(
    parser: argparse.ArgumentParser, arguments: list[str] | None
) -> tuple[argparse.Namespace, Settings]:
    options = parser.parse_args(arguments)
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU")
    if options.precision == "tf32" and not on_gpu:
        parser.error("--precision tf32 needs --device cuda")
    if on_gpu and not options.warm_up_only:
        # Inductor's pool of workers would compete for the host, and its thread keeps `lobcod_ops` from capturing.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    precision = options.precision or ("tf32" if on_gpu else "float32")
    rivals = (GPU_RIVALS if on_gpu else RIVALS) if options.rivals is None else options.rivals
    return options, Settings(options.device, precision, options.backend, rivals)
