"""How the GPU back ends plan unusual layers. This needs no GPU."""

import math

import pytest
import torch

from equivalence import require
from lobcod_ops.backends import cuda_plan
from lobcod_ops.geometry import fit

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def layer(signal, weight, stride):
    return fit(signal, weight, (stride,) * (len(signal) - 2), (0,) * (len(signal) - 2), "x", "weight")


def test_images_of_nearly_one_size_share_a_search_for_tiles():
    cuda_plan._best_tiling.cache_clear()
    for height in range(330, 380, 3):
        geometry = layer((1, 1, height, height + 130), (169, 1, 7, 7), 2)
        assert cuda_plan.step_plan(geometry, cuda_plan.STEP, cuda_plan.TF32, cuda_plan.Card(132, 227 << 10))
    assert cuda_plan._best_tiling.cache_info().misses == 1


@pytest.mark.parametrize(
    ("signal", "weight", "stride", "is_refused"),
    [
        ((4, 1, 64_000), (2048, 1, 2048), 512, False),
        ((4, 1, 64_000), (512, 1, 8192), 256, False),
        ((1, 1, 2**30), (1, 1, 8), 1, False),
        ((1, 1, 2**31), (1, 1, 8), 8, True),
        ((1, 1, 2**26), (32, 1, 8), 1, True),
    ],
)
def test_triton_refuses_only_what_outgrows_its_offsets(signal, weight, stride, is_refused):
    require("triton")
    from lobcod_ops.backends.triton import TritonKernels

    assert (TritonKernels.refusal(layer(signal, weight, stride), torch.float32, DEVICE) is not None) == is_refused


@pytest.mark.parametrize(("signal", "weight"), [((16, 1, 64_000), (16, 1, 1025)), ((8, 1, 99, 99), (64, 1, 15, 15))])
def test_tritons_patches_never_dwarf_the_code(signal, weight):
    require("triton")
    from lobcod_ops.backends.triton import launch, plans
    from lobcod_ops.backends.triton.kernels.arithmetic import TF32

    geometry = layer(signal, weight, 1)
    _, fold = plans.synthesis(geometry, TF32.value, launch.card_of(DEVICE))
    assert (fold is not None) == (math.prod(weight[1:]) <= 4 * geometry.atoms)
