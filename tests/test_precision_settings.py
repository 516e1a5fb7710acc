"""The GPU kernels use TF32 exactly where torch's own convolutions do. This needs no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from lobcod_ops.backends.base import tf32_allowed


@pytest.mark.parametrize(
    ("cudnn_enabled", "conv_precision", "matmul_precision", "override", "expected"),
    [
        (True, "tf32", "ieee", None, True),
        (True, "ieee", "tf32", None, False),
        (False, "tf32", "ieee", None, False),
        (False, "ieee", "tf32", None, True),
        (True, "tf32", "tf32", "0", False),
        (False, "tf32", "tf32", "0", False),
        (True, "tf32", "ieee", "1", True),
    ],
)
def test_tf32_allowed_follows_torch(monkeypatch, cudnn_enabled, conv_precision, matmul_precision, override, expected):
    # Stubs, since restoring a real `fp32_precision` would replace an inherited value by an explicit one.
    cudnn = SimpleNamespace(enabled=cudnn_enabled, conv=SimpleNamespace(fp32_precision=conv_precision))
    monkeypatch.setattr(torch.backends, "cudnn", cudnn)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=matmul_precision))
    monkeypatch.setattr(os, "environ", {} if override is None else {"NVIDIA_TF32_OVERRIDE": override})
    assert tf32_allowed() is expected


def test_tf32_allowed_is_false_by_default_without_cudnn():
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert not tf32_allowed()
