"""Trains a network in plain PyTorch beside its port, from the same weights and on the same batches."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[tuple[Tensor, ...], Tensor]
"""A network's arguments, and what it should return."""


def train_twins(plain: nn.Module, ported: nn.Module, batches: Iterable[Batch], rate: float) -> Iterator[list[float]]:
    """Take one step of Adam for each batch, and yield the two mean squared errors."""
    optimizer = torch.optim.Adam([*plain.parameters(), *ported.parameters()], rate)
    for arguments, target in batches:
        optimizer.zero_grad()
        losses = [F.mse_loss(network(*arguments), target) for network in (plain, ported)]
        torch.autograd.backward(losses)
        optimizer.step()
        yield [loss.item() for loss in losses]


def print_losses(losses: Iterable[list[float]]) -> None:
    print(f"{'step':>6}{'PyTorch':>12}{'ported':>12}")
    for step, (plain, ported) in enumerate(losses):
        if step % 10 == 0:
            print(f"{step:6}{plain:12.6f}{ported:12.6f}", flush=True)
