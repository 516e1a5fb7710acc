"""A solver on a GPU disables TF32, and restores torch's settings with their inheritance. This needs no GPU."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import torch

from lobcod_ops.backends.base import tf32_allowed
from lobcod_ops.solvers.precision import full_precision

GPU = torch.device("cuda")
LEVELS = (torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv)


def read_inherited_precisions():
    """Every level's value under each root value, which shows the levels that inherit."""
    root, precisions = torch.backends.fp32_precision, []
    for value in ("ieee", "tf32", root):
        torch.backends.fp32_precision = value
        precisions.append([level.fp32_precision for level in LEVELS])
    return precisions


def check_settings_are_restored():
    expected = read_inherited_precisions()
    with full_precision(GPU):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert not tf32_allowed()
    assert read_inherited_precisions() == expected


def check_overlapping_calls():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    first.enter_context(full_precision(GPU))
    second.enter_context(full_precision(GPU))
    first.close()
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    second.close()
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_full_precision_restores_inherited_settings():
    """In a subprocess, since torch's initial setting cannot be assigned again."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    check_settings_are_restored()
    for values in itertools.product(("none", "ieee", "tf32"), repeat=len(LEVELS)):
        for level, value in zip(LEVELS, values, strict=True):
            level.fp32_precision = value
        check_settings_are_restored()
    check_overlapping_calls()
