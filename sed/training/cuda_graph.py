"""Replays a training step from a CUDA graph. Launched one by one, its many small kernels leave the GPU idle."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class StepGraph:
    """The first step of a configuration runs eagerly, which compiles kernels and creates state. So does the second,
    to find any wait for the GPU, which would make a capture fail. If there is none, the third is captured. Only the
    latest configuration's graph is kept."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # A capture needs a side stream.
        self._upload_event = torch.cuda.Event()
        self._key: Hashable = None
        self._inputs: list[Tensor] = []
        self._is_capturable: bool | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def run(self, key: Hashable, step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`step(*inputs)`, with the CPU tensors `inputs` on the GPU. `key` holds every host value that `step` reads."""
        key = key, tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        with torch.cuda.device(self._device):
            is_repeated = key == self._key
            if not is_repeated:
                self._key, self._captured, self._is_capturable = key, None, None
                self._inputs = [torch.empty_like(tensor, device=self._device) for tensor in inputs]
            self._upload(inputs)
            if is_repeated and self._is_capturable is None:
                return self._probe_for_waits(step).clone()
            return (self._replay(step) if self._is_capturable else self._run_eagerly(step)).clone()

    def _upload(self, inputs: tuple[Tensor, ...]) -> None:
        pinned = [tensor.pin_memory() for tensor in inputs]
        self._upload_event.synchronize()  # The host stays one step ahead, which bounds pinned memory and clock skew.
        for target, source in zip(self._inputs, pinned, strict=True):
            target.copy_(source, non_blocking=True)
        self._upload_event.record()

    def _run_eagerly(self, step: Callable[..., Tensor]) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = step(*self._inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _probe_for_waits(self, step: Callable[..., Tensor]) -> Tensor:
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._run_eagerly(step)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        self._is_capturable = not any("called a synchronizing" in str(warning.message) for warning in caught)
        return output

    def _replay(self, step: Callable[..., Tensor]) -> Tensor:
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                output = step(*self._inputs)
            self._captured = graph, output
        graph, output = self._captured
        graph.replay()
        return output
