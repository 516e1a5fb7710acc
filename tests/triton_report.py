"""Compiles a training step's Triton kernels for a card, and prints what the binaries hold as JSON.

Usage: triton_report.py CAPABILITY SHARED_MEMORY
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton

from lobcod_ops.backends.base import Epilogue, Gate, Shrink
from lobcod_ops.backends.triton import correlation, half_copies, primitives
from lobcod_ops.backends.triton.kernels.arithmetic import FLOAT32, HALF, TF32
from lobcod_ops.backends.triton.launch import Card, build
from lobcod_ops.backends.triton.plans import Configuration, Method
from lobcod_ops.geometry import fit

# Signal, weight, stride and padding: between them they reach the large, the deep and the unaligned tiles.
LONG_KERNEL = (8, 64, 31, 432), (64, 64, 3, 12), (2, 2), (0, 5)
MANY_ATOMS = (32, 64, 32, 32), (128, 64, 3, 3), (1, 1), (1, 1)
FEW_NEEDLES = (128, 32, 12, 12), (64, 32, 6, 6), (2, 2), (0, 0)
THIN_AND_ODD = (10, 1, 128, 128), (169, 1, 7, 7), (2, 2), (3, 3)
RUNS = [
    *((layer, torch.float32, TF32) for layer in (LONG_KERNEL, MANY_ATOMS, FEW_NEEDLES, THIN_AND_ODD)),
    (MANY_ATOMS, torch.float32, FLOAT32),
    (THIN_AND_ODD, torch.float32, FLOAT32),
    (MANY_ATOMS, torch.bfloat16, HALF),
    (LONG_KERNEL, torch.float16, HALF),
]
HOPPER_RUNS = [
    (LONG_KERNEL, Configuration(Method.STRIPS, Method.COPIES, correlates_strips=True)),
    (MANY_ATOMS, Configuration(Method.TMA, Method.TMA)),
]


def launch_all(kernels):
    """The usual epilogues, a threshold for each sample, and the epilogue that needs the most registers."""
    g = kernels.geometry
    x, code, weight = (kernels.empty(shape) for shape in (g.signal_shape, g.code_shape, g.weight_shape))
    shrink = Shrink("soft", torch.empty(1, g.atoms, 1, 1))
    gated = Epilogue(terms=((1.0, code), (1.0, code)), gate=Gate(shrink, code, []))
    kernels.step(code, weight, Epilogue(terms=((1.0, x),)), weight, Epilogue(terms=((1.0, code),), shrink=shrink), True)
    kernels.analysis(x, weight, Epilogue(shrink=Shrink("soft", torch.empty(g.batch, g.atoms, 1, 1))))
    kernels.analysis(x, weight, gated)
    kernels.pointwise(gated, g.code_shape)
    correlation = kernels.correlation()
    correlation.add(x, code, 1.0)
    correlation.total()


def launch_with_copies(kernels):
    """A gated step whose products both read and write float16 copies."""
    g = kernels.geometry
    x, code, weight = (kernels.empty(shape) for shape in (g.signal_shape, g.code_shape, g.weight_shape))
    gated = Epilogue(terms=((1.0, code),), gate=Gate(Shrink("soft", torch.empty(1, g.atoms, 1, 1)), code, []))
    kernels.step(kernels.pointwise(gated, g.code_shape), weight, Epilogue(terms=((1.0, x),)), weight, gated, True)
    if kernels.configuration.correlates_strips:
        kernels.correlation().launch([(x, code, 1.0)])


def describe(binary, variant, geometry):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name], text=True
        )
    return {
        "name": binary.name,
        "constants": str(variant.constants),
        "rows": next((constant.rows for constant in variant.constants if hasattr(constant, "rows")), None),
        "is_aligned": geometry.channels % 8 == 0 and geometry.atoms % 8 == 0,
        "shared_memory": binary.metadata.shared,
        "stack": int(re.search(r"STACK:(\d+)", listing)[1]),
        "matrix_instructions": sorted(set(re.findall(r"\bHG?MMA\b", listing))),
        "uses_tma": "UTMALDG" in listing,
        "reads_copy": any(getattr(constant, "reads_copy", False) for constant in variant.constants),
        "multiplies_float16": bool(re.search(r"HGMMA\.\d+x\d+x16\.F32 ", listing)),
        "has_narrow_copies": any(".128" not in copy for copy in re.findall(r"LDGSTS\S*", listing)),
    }


def main(capability, shared_memory):
    card, report = Card(capability, 108, shared_memory), []

    def compile_only(variant, device, grid, *arguments):
        report.append(describe(build(variant, card, arguments), variant, kernels.geometry))

    def create_kernels(layer, dtype, precision, configuration):
        with mock.patch.multiple(primitives, card_of=lambda _: card, select_precision=lambda *_: precision.value):
            return primitives.TritonKernels(fit(*layer, "x", "weight"), dtype, torch.device("cpu"), configuration)

    primitives.launch = correlation.launch = half_copies.launch = compile_only
    for run in RUNS:
        launch_all(kernels := create_kernels(*run, Configuration()))
    for layer, configuration in HOPPER_RUNS if capability == 90 else []:
        launch_with_copies(kernels := create_kernels(layer, torch.float32, TF32, configuration))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
