"""The ways to run a workload: ours, and each that PyTorch offers."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.interfaces import INTERFACES
from benchmarks.workloads import Inputs

MODES = ("forward", "train")
OURS = "ours"
EAGER = ("eager", "eager_channels_last")
RIVALS = (*EAGER, "compiled", "compiled_channels_last")
GPU_RIVALS = (*RIVALS, "autotuned", "autotuned_channels_last")
CHANNELS_LAST, GRAPHED = "_channels_last", "_graph"

Contender = Callable[[], list[Tensor]]
"""Returns every code in forward mode. In train mode it returns the last code, then the parameters' gradients."""


def contender(name: str, inputs: Inputs, mode: str, backend: str = "auto", interface: str = "ml_lobcod") -> Contender:
    """`OURS` or one of `GPU_RIVALS`, on its own copy of the inputs, which are channels-last if its name ends so."""
    inputs = inputs.map(to_channels_last if name.endswith(CHANNELS_LAST) else torch.clone)
    codes, parameters = INTERFACES[interface](inputs, backend if name.startswith(OURS) else None)

    def forward() -> list[Tensor]:
        # A compiled backward would otherwise make, and add in, a gradient of zeros for each of the other codes.
        return codes()[-1:] if mode == "train" else codes()

    run: Contender = compile_for(name, forward)
    if mode == "forward":
        return torch.no_grad()(run)

    for parameter in parameters:
        parameter.requires_grad_()
    code_grad = run()[0].detach().clone()  # That of a squared loss, in the layout that suits this contender.

    def train() -> list[Tensor]:
        (code,) = run()
        return [code.detach(), *torch.autograd.grad(code, parameters, code_grad)]

    return train


def compile_for(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as the contender `name` runs it.

    "autotuned" is `mode="max-autotune"` without its CUDA graphs, which cannot nest in the one that `graphed` captures.
    """
    if not name.startswith(("compiled", "autotuned")):
        return function
    mode = "max-autotune-no-cudagraphs" if name.startswith("autotuned") else None
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)


def graphed(run: Contender) -> Contender:
    """A warm contender, replayed from a CUDA graph. The current stream must be the side stream that it warmed up on."""
    # A capture that fails can spoil later ones, so look for the usual cause first: a wait for the GPU.
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.current_stream()):
            results = run()
    except Exception:
        with contextlib.suppress(Exception):  # torch may still be sending allocations to the graph's pool.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        raise

    def replay(_owner_of_the_inputs: Contender = run) -> list[Tensor]:
        graph.replay()
        return results

    return replay


def to_channels_last(tensor: Tensor) -> Tensor:
    # Unlike `contiguous`, this also marks a tensor with one channel as channels-last, which convolutions follow.
    if tensor.dim() < 3:
        return tensor.clone()
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
