"""Arguments at the edge of what the functions take, and what observers of a call see."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import lobcod_ops
from lobcod_ops import execution, program, reference


def draw_inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 1, 12, 10, generator=generator), torch.randn(8, 1, 3, 3, generator=generator) / 12


@pytest.mark.parametrize("shape", [(1,), (1, 1, 1, 1), (1, 1, 1, 1, 1)])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_one_element_step_size_matches_scalar(shape, backend):
    def train(step_size):
        code = lobcod_ops.encode(*draw_inputs(), 0.05, step_size.requires_grad_(), iterations=3, backend=backend)
        return code, torch.autograd.grad(code.square().sum(), step_size)[0].reshape(())

    torch.testing.assert_close(train(torch.full(shape, 0.5)), train(torch.tensor(0.5)))


@pytest.mark.parametrize("shape", [(8,), (8, 1, 1), (1, 1, 1, 8), (10, 8), (1, 10, 8), (2, 8, 1, 1)])
def test_unambiguous_threshold_is_accepted_when_width_equals_atom_count(shape):
    (x, weight), threshold = draw_inputs(), torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 4
    expected = reference.encode(x, weight, threshold, iterations=2)
    torch.testing.assert_close(lobcod_ops.encode(x, weight, threshold, iterations=2), expected)


@pytest.mark.parametrize("is_exported", [False, True])
def test_flop_counter_counts_convolutions_of_both_passes(is_exported):
    class Encoder(torch.nn.Module):
        def __init__(self, encode):
            super().__init__()
            self.encode, self.weight = encode, torch.nn.Parameter(draw_inputs()[1])

        def forward(self, x):
            return self.encode(x, self.weight, 0.05, iterations=3)

    def count_flops(model):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    x, model = draw_inputs()[0], Encoder(lobcod_ops.encode)
    model = torch.export.export(model, (x,)).module() if is_exported else model
    assert count_flops(model) == count_flops(Encoder(reference.encode)) > 0


def test_long_loop_is_neither_recorded_nor_cached_with_short_ones(monkeypatch):
    monkeypatch.setattr(execution, "record", lambda *arguments: pytest.fail("the pass was recorded"))
    program._remembered.cache_clear()
    expected = reference.encode(*draw_inputs(), 0.05, iterations=1001)
    for _ in range(3):
        torch.testing.assert_close(
            lobcod_ops.encode(*draw_inputs(), 0.05, iterations=1001), expected, rtol=0, atol=1e-3
        )
    assert program._remembered.cache_info().currsize == 0
