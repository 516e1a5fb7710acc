"""The processes that train together under `torchrun`. Without it, a team of one."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sed.devices import choose_device
from sed.errors import InputError

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # One process may wait for another to make features, or to tag all unlabelled clips.


@dataclasses.dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    def by_leader(self, job: Callable[[], T]) -> T:
        """Only the first process does the job, as with all that touches the run's folder. All get its outcome."""
        if self.size == 1:
            return job()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = job()
            except (InputError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def largest(self, *values: float) -> list[float]:
        """Of each value, the largest that any process has."""
        shared = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()

    def agrees_on(self, *values: float) -> bool:
        return self.largest(*values) == [-value for value in self.largest(*(-value for value in values))]

    def in_step(self, model: nn.Module) -> nn.Module:
        """The model, with its gradients averaged over the team."""
        return model if self.size == 1 else DistributedDataParallel(model)


@contextlib.contextmanager
def join_team(device_name: str) -> Iterator[Team]:
    device = choose_device(device_name)
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Team(device)
        return
    if device.type == "cuda":
        if device.index is None:
            device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():  # A script that calls the command may have its own.
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
            stack.callback(dist.destroy_process_group)
        if dist.get_rank():
            logging.getLogger("sed").setLevel(logging.ERROR)
        yield Team(device, dist.get_rank(), dist.get_world_size())
