"""Compiles the spectral norm's Triton kernel for a GPU, and prints each binary's resources as JSON.

Usage: norm_kernel_report.py CAPABILITY NAME...
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton

from lobcod_ops.backends.triton.launch import build, card_of
from lobcod_ops.nn.frequencies import Frequencies, NormSpec
from lobcod_ops.nn.norm.plan import create_plan
from lobcod_ops.nn.norm.triton import launcher

WEIGHTS = {
    "thin": [((30, 169, 1, 7, 7), (2, 2))] * 2,
    "scalar": [((4, 1, 18), (1,))],
    "wide": [((64, 64, 3, 3), (1, 1))],
    "network": [((32, 3, 4, 4), (2, 2)), ((64, 32, 4, 4), (2, 2)), ((128, 64, 4, 4), (2, 2))],
    "streamed": [((256, 256, 3, 3), (1, 1))],
}


def main(capability, names):
    card, report = card_of(torch.device("cpu"))._replace(capability=capability), []

    def compile_only(variant, device, grid, *arguments):
        binary = build(variant, card, arguments)
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        report.append({"name": name, "registers": registers, "stack": stack, "shared_memory": binary.metadata.shared})

    for name in names:
        plans = [create_plan(shape, Frequencies(shape, NormSpec(stride))) for shape, stride in WEIGHTS[name]]
        operands = [*(torch.empty(shape) for shape, _ in WEIGHTS[name]), torch.empty(())]
        kernel = launcher.Launcher([*plans, (1, 1.8)], (torch.float32,) * len(operands), torch.device("cpu"))
        with mock.patch.object(launcher, "launch", compile_only):
            kernel.run_backward(operands, operands, kernel.run_forward(operands, reuse_counters=False)[1])
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
