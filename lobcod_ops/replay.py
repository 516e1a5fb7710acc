"""Replays a repeated pass from a CUDA graph, where launching its kernels takes longer than running them.

The graph works on tensors of its own. Arguments are copied in and results out, so the caller sees ordinary
tensors with the same bits as without it. Nothing here waits for the GPU.
"""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]
Work = Callable[[Tensors], Tensors]

_COPY_BYTES_PER_SECOND = 5e11
"""A mid-range card's. A graph is worth having only if its copies cost less than the launches that it saves."""
_SHORTEST_SECONDS = 100e-6
"""A replay takes about half this on the host."""
_TRACKED_PASSES = 256
# While a graph is captured, another thread must not draw random numbers on the GPU or wait for it. These never do.
_HARMLESS_THREADS = ("tqdm.", "ipykernel.", "IPython.", "multiprocessing.queues", "torch.utils.data.")


def replayed(key: Hashable, work: Work, arguments: Tensors, device: torch.device) -> Tensors:
    """`work(arguments)`, which `key` and the arguments' values determine. `device` is the current device."""
    if torch.cuda.is_current_stream_capturing():
        return work(arguments)
    stream = device.index, torch._C._cuda_getCurrentRawStream(device.index)
    if stream not in _shelves:
        _shelves.setdefault(stream, _Shelf(device))
    # Numbers arrive as tensors on the host, and a graph would keep the values that it was captured with.
    numbers = tuple([None if tensor is None else tensor.is_cuda or (tensor.item(),) for tensor in arguments])
    return _shelves[stream].run((key, numbers, torch.is_inference_mode_enabled()), work, arguments)


class _Graph:
    def __init__(self, work: Work, arguments: Tensors, side_stream: torch.cuda.Stream, pool: object) -> None:
        self.arguments = [torch.empty_like(t) if t is not None and t.is_cuda else t for t in arguments]
        self.graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with torch.cuda.stream(side_stream):
            self.graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                self.results = work(self.arguments)
            finally:
                self.graph.capture_end()
        self.bytes = _bytes(self.arguments) + _bytes(self.results)

    def __call__(self, arguments: Tensors) -> Tensors:
        _copy(self.arguments, arguments)
        self.graph.replay()
        results = [None if result is None else torch.empty_like(result) for result in self.results]
        _copy(results, self.results)
        return results


class _Watch:
    """Finds out from its ordinary runs whether a pass keeps the GPU waiting."""

    def __init__(self) -> None:
        self.runs = 0
        self.verdict: bool | None = None
        self.timing: tuple[torch.Event, torch.Event, float] | None = None
        self.bytes = 0

    def run(self, work: Work, arguments: Tensors) -> Tensors:
        self.runs += 1
        if self.runs == 1 or self.timing or self.verdict is not None:  # The first run may have to compile.
            return work(arguments)
        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        began = time.perf_counter()
        results = work(arguments)
        self.timing = start, end, time.perf_counter() - began
        end.record()
        self.bytes = _bytes(arguments) + _bytes(results)
        return results

    def is_launch_bound(self) -> bool:
        if self.verdict is None and self.timing and self.timing[1].query():
            start, end, host_seconds = self.timing
            gpu_kept_up = start.elapsed_time(end) / 1000 < 1.1 * host_seconds
            self.verdict = gpu_kept_up and host_seconds > max(_SHORTEST_SECONDS, self.bytes / _COPY_BYTES_PER_SECOND)
        return bool(self.verdict)


class _Shelf:
    """The graphs of one stream. They run one after another, so they can share their working memory."""

    def __init__(self, device: torch.device) -> None:
        megabytes = os.environ.get("LOBCOD_GRAPH_MB")
        self.room = int(megabytes) << 20 if megabytes else torch.cuda.get_device_properties(device).total_memory // 32
        """For the graphs of all the device's streams."""
        self.device = device
        self.watches: OrderedDict[Hashable, _Watch] = OrderedDict()
        self.graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self.patience = 2
        """Runs before a capture. It grows when graphs crowd each other out, so that captures stay rare."""
        self.side_stream = torch.cuda.Stream(device, priority=-1)
        self.pool_owner: torch.cuda.CUDAGraph | None = None
        self.lock = threading.Lock()

    def run(self, key: Hashable, work: Work, arguments: Tensors) -> Tensors:
        with self.lock:
            if key not in self.graphs:
                watch = self.watches.setdefault(key, _Watch())
                self.watches.move_to_end(key)
                if len(self.watches) > _TRACKED_PASSES:
                    self.watches.popitem(last=False)
                is_due = watch.runs >= self.patience and watch.is_launch_bound() and 2 * watch.bytes <= self.room
                if not (is_due and _is_alone() and self._capture(key, work, arguments)):
                    return watch.run(work, arguments)
            self.graphs.move_to_end(key)
            return self.graphs[key](arguments)

    def _capture(self, key: Hashable, work: Work, arguments: Tensors) -> bool:
        others = sum(shelf.bytes for shelf in list(_shelves.values()) if shelf.device == self.device) - self.bytes
        needed = others + self.watches[key].bytes
        if needed > self.room:
            return False
        del self.watches[key]
        while needed + self.bytes > self.room or len(self.graphs) >= _TRACKED_PASSES:
            self.graphs.popitem(last=False)
            self.patience += 1
        try:
            graph = _Graph(work, arguments, self.side_stream, self.pool_owner and self.pool_owner.pool())
        except torch.OutOfMemoryError:  # The caller needs the memory more.
            self.room, self.pool_owner = 0, None
            self.graphs.clear()
            return False
        self.graphs[key], self.pool_owner = graph, graph.graph
        return True

    @property
    def bytes(self) -> int:
        return sum(graph.bytes for graph in list(self.graphs.values()))


_shelves: dict[tuple[int, int], _Shelf] = {}


def _is_alone() -> bool:
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    owners = [getattr(getattr(thread, "_target", None) or type(thread), "__module__", None) for thread in others]
    return all(
        isinstance(thread, threading._DummyThread) or str(owner).startswith(_HARMLESS_THREADS)  # Autograd's own.
        for thread, owner in zip(others, owners, strict=True)
    )


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _copy(targets: Tensors, sources: Tensors) -> None:
    """In one launch for each dtype, where the strides allow it."""
    batches: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target is None or source is None or not source.is_cuda:
            continue
        if target.stride() == source.stride():
            batch = batches.setdefault(target.dtype, ([], []))
            batch[0].append(target)
            batch[1].append(source)
        else:
            target.copy_(source)
    for batch in batches.values():
        torch._foreach_copy_(*batch)
