"""A `Stack` gives what the list of its entries gives."""

import pytest
import torch

import lobcod_ops
from calls import DEVICES
from lobcod_ops.geometry import Stack


def train(encode, wrap, device):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 2, 9, 8), (3, 5, 2, 3, 3), (3, 5), (3,), (3, 5, 2, 3, 3)
    x, *stacks = [(torch.randn(shape, generator=generator) / 4).to(device).requires_grad_() for shape in shapes]
    weight, threshold, step_size, synthesis = map(wrap, stacks)
    code = encode(x, weight, threshold, step_size, synthesis=synthesis, iterations=2, padding=1)
    return code, *torch.autograd.grad(code.square().sum(), [x, *stacks])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.usefixtures("without_tf32")
def test_stack_matches_list(compiles, device):
    encode = torch.compile(lobcod_ops.encode, backend="aot_eager", fullgraph=True) if compiles else lobcod_ops.encode
    expected = train(lobcod_ops.reference.encode, list, device)
    for _ in range(3):  # Interpreted, recorded, and replayed.
        torch.testing.assert_close(train(encode, Stack, device), expected, rtol=1e-4, atol=1e-5)


def test_stack_of_wrong_length_raises():
    with pytest.raises(ValueError, match="weight has 2 entries; expected 3"):
        lobcod_ops.encode(torch.ones(1, 1, 8), Stack(torch.ones(2, 4, 1, 3)), 0.1, iterations=2)
