"""Measures a network's kernels against plain PyTorch, on this machine."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lobcod_ops.nn import MLLoBCoDNet

_ROUNDS = 3


class KernelCheck(NamedTuple):
    forward_speed_up: float
    training_speed_up: float
    error: float  # Of the last code: its distance to the float64 reference's, over that one's norm.
    pytorch_error: float


def check_kernels(network: MLLoBCoDNet, x: Tensor) -> KernelCheck:
    """The rival is the reference back end in eager mode, in the faster of the two memory formats."""
    ours, rival, exact = (copy.deepcopy(network).eval().requires_grad_() for _ in range(3))
    rival.backend = exact.backend = "reference"
    contiguous, channels_last = x.contiguous(), x.contiguous(memory_format=torch.channels_last)
    contenders = [(ours, channels_last), (rival, channels_last), (rival, contiguous)]

    def speed_up(run: Callable[[MLLoBCoDNet, Tensor], object]) -> float:
        own, *rivals = median_seconds([functools.partial(run, *pair) for pair in contenders], x.device, _ROUNDS)
        return min(rivals) / own

    training = speed_up(lambda net, signal: net(signal).square().mean().backward())
    with torch.no_grad():
        forward = speed_up(lambda net, signal: net(signal))
        expected = exact.double()(x.double())
        error, pytorch_error = (float((net(x) - expected).norm() / expected.norm()) for net in (ours, rival))
    return KernelCheck(forward, training, error, pytorch_error)


def median_seconds(jobs: Sequence[Callable[[], object]], device: torch.device, rounds: int) -> list[float]:
    """Times the jobs in turn, so that a busy spell slows them all, after one round to warm up."""

    def seconds(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    times = [[seconds(job) for job in jobs] for _ in range(1 + rounds)]
    return [statistics.median(of_job) for of_job in zip(*times[1:], strict=True)]
