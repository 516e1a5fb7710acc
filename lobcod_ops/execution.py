"""Runs a program's forward or backward: chooses the back ends, and replays a recording once the pass repeats."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lobcod_ops import backends
from lobcod_ops.backward import backward
from lobcod_ops.forward import forward
from lobcod_ops.program import Program, Signatures, is_long, signatures
from lobcod_ops.replay import Tensors, replayed
from lobcod_ops.tape import Replay, record

Walk = Callable[..., list[Any]]


def run_forward(program: Program, beta: float, inputs: Sequence[Tensor], may_graph: bool) -> list[Tensor]:
    return _run(program, forward, (), beta, inputs, may_graph)


def run_backward(
    program: Program, beta: float, needs: Sequence[bool], tensors: Sequence[Tensor], grads: Tensors, may_graph: bool
) -> list[Tensor | None]:
    check_saved_tensors(program, program.kept, program.saved_signatures, tensors)
    if program.on_gpu and may_graph:  # A graph cannot hand a gradient to the host.
        differentiated = itertools.compress(program.arguments.values(), needs)
        may_graph = all(signature.device == program.device for signature in differentiated)
    options = tuple(needs), tuple([grad is not None for grad in grads])
    return _run(program, backward, options, beta, (*tensors, *grads), may_graph)


def check_saved_tensors(
    program: Program, result_names: Iterable[str], expected: Signatures, tensors: Sequence[Tensor]
) -> None:
    """A hook may have changed a saved tensor, and the kernels would then read past its end."""
    if (actual := signatures(tensors)) == expected:
        return
    entries = zip([*program.arguments, *result_names], expected, actual, strict=True)
    name, saved, found = next((name, saved, found) for name, saved, found in entries if saved != found)
    raise RuntimeError(
        f"{name} reached the backward as {tuple(found[0])}, {found[1]} on {found[2]}; "
        f"expected {tuple(saved[0])}, {saved[1]} on {saved[2]}, as it was saved"
    )


def _run(
    program: Program, walk: Walk, options: tuple[Any, ...], beta: float, tensors: Tensors, graph: bool
) -> list[Any]:
    key = options, program.read_settings()
    chosen, replay = program.replays.get(key) or _prepare(program, walk, options, key, 1 + len(tensors))
    if not program.on_gpu and not torch._C._is_any_autocast_enabled():
        return replay((beta, *tensors))

    def work(tensors: Tensors) -> list[Any]:
        return replay((beta, *tensors))

    with torch._C._DisableAutocast():
        if not program.on_gpu:
            return work(tensors)
        with torch.cuda.device(program.device.index):
            if not graph or is_long(program.call):
                return work(tensors)
            return list(replayed((program, key, chosen, beta), work, tensors, program.device))


def _prepare(
    program: Program, walk: Walk, options: tuple[Any, ...], key: Hashable, arguments: int
) -> tuple[Hashable, Replay]:
    """The back ends for a pass, and the function that runs it on them."""
    choices = [backends.choose(program.call.backend, layer, program.dtype, program.device) for layer in program.layers]
    chosen = tuple([choice.kernels for choice in choices])
    walk = functools.partial(walk, program, chosen, *options)
    if key not in program.seen or is_long(program.call):  # Where shapes never repeat, recording would only cost time.
        program.seen.add(key)
        return chosen, functools.partial(walk, operator.call)
    if (key, chosen) not in program.replays:
        program.replays[key, chosen] = chosen, record(walk, arguments)
    if all(choice.is_final for choice in choices):
        program.replays[key] = program.replays[key, chosen]
    return program.replays[key, chosen]
