import pytest
import torch

from lobcod_ops.layout import channels_last, contiguous, suits_shuffle


@pytest.mark.parametrize("shape", [(3, 37, 19, 23), (40, 3, 1, 301), (2, 1, 200, 99), (5, 7001, 1, 1)])
def test_both_ways_keep_the_values(shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    batch = torch.randn(shape)
    assert suits_shuffle(batch)
    last = channels_last(batch)
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert contiguous(last).is_contiguous()
    assert torch.equal(last, batch)
    assert torch.equal(contiguous(last), batch)
    assert torch.equal(contiguous(last[:, :, 0]), batch[:, :, 0])
