"""The bit-level tricks of the Triton kernels."""

import math

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from lobcod_ops.backends.triton.kernels.arithmetic import round_to_tf32  # noqa: E402
from lobcod_ops.backends.triton.kernels.window import divide, reciprocal  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def round_in_place(values):
    place = values + tl.arange(0, 256)
    tl.store(place, round_to_tf32(tl.load(place)))


@triton.jit
def divide_in_place(values, by):
    place = values + tl.arange(0, 256)
    tl.store(place, divide(tl.load(place), (tl.load(by), tl.load(by + 1))))


def test_tf32_rounds_to_nearest_and_keeps_special_values():
    values = torch.randn(256, generator=torch.Generator().manual_seed(0)).sign() * torch.linspace(0.01, 900, 256)
    values[:4] = torch.tensor([0.0, math.inf, -math.inf, math.nan])
    values.view(torch.int32)[4] = 0x7FFFFFFF  # A GPU's own NaN, which rounding by integer addition turns into -0.
    rounded = values.to(DEVICE, copy=True)
    round_in_place[(1,)](rounded)
    # float16 has the same 11 significant bits.
    torch.testing.assert_close(rounded.cpu(), values.half().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 108, 4096, 65_537, 2**30 + 1, 2**31 - 1])
def test_division_by_a_reciprocal_is_exact(divisor):
    values = torch.randint(2**31, (256,), generator=torch.Generator().manual_seed(divisor), dtype=torch.int32)
    values[:4] = torch.tensor([0, divisor - 1, divisor, 2**31 - 1])
    quotients = values.to(DEVICE, copy=True)
    divide_in_place[(1,)](quotients, torch.tensor(reciprocal(divisor), dtype=torch.int32, device=DEVICE))
    assert torch.equal(quotients.cpu(), values // divisor)
