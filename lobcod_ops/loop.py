"""Runs a program that is one loop of steps on a backend that takes the loop whole, in place of node by node."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lobcod_ops.backends.base import LoopOperands
from lobcod_ops.backward import like_input, to_four_axes
from lobcod_ops.geometry import Shape
from lobcod_ops.layout import channels_last
from lobcod_ops.program import Program, role

if TYPE_CHECKING:
    from lobcod_ops.backends.persistent.loop import PersistentLoop

SAVED_NAMES = "the packed weights", "the saved codes", "the saved slopes"


def is_loop(program: Program) -> bool:
    """Whether the program is two or more steps of one layer, with operands that `LoopOperands` can hold."""
    if len(program.layers) > 1 or program.call.iterations == 0 or program.layers[0].batch == 0:
        return False
    first_entries = {role(name): signature for name, signature in reversed(program.inputs.items())}
    for name, signature in program.inputs.items():
        if role(name) == "threshold" and program.views[name][2:] not in ((), (1, 1)):
            return False
        is_list_entry = name.endswith("]") and not name.startswith(("weights", "thresholds", "step_sizes"))
        if is_list_entry and (signature != first_entries[role(name)] or signature.device != program.device):
            return False
    return True


class BoundLoop:
    """A backend's loop, called with the arguments of a program."""

    def __init__(self, program: Program, backend: "PersistentLoop") -> None:
        self.program, self.backend = program, backend
        self.indices: dict[str, list[int]] = {}
        """The arguments that have each role."""
        for index, name in enumerate(program.arguments):
            self.indices.setdefault(role(name), []).append(index)
        self.constant_indices = [index for name in backend.constant_roles for index in self.indices.get(name, ())]
        self.views = {role(name): program.views[name] for name in program.inputs}

    def run_forward(self, arguments: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The code, and the tensors that `run_backward` takes after the arguments."""
        with torch._C._DisableAutocast(), torch.cuda.device(self.program.device.index):
            code, saved = self.backend.run_forward(self._gather_operands(arguments), self.program.call.training)
        return code.squeeze(self.program.added_axes).detach() if self.program.added_axes else code, saved

    def run_backward(self, needs: Sequence[bool], tensors: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        program, signatures = self.program, list(self.program.arguments.values())
        roles = frozenset(name for name, indices in self.indices.items() if any(needs[index] for index in indices))
        with torch._C._DisableAutocast(), torch.cuda.device(program.device.index):
            operands, grad = self._gather_operands(tensors), to_four_axes(grad, program.layers[0].code_shape)
            grads: list[Tensor | None] = [None] * len(needs)
            for name, result in self.backend.run_backward(operands, tuple(tensors[len(needs) :]), grad, roles).items():
                indices, shape = self.indices[name], getattr(operands, name).shape
                entries = [result] if len(indices) == 1 else result.unbind()
                for index, entry in zip(indices, entries, strict=True):
                    if needs[index]:
                        grads[index] = like_input(entry, shape if len(indices) == 1 else shape[1:], signatures[index])
        if "code" not in self.indices and len(self.indices.get("synthesis", ())) > 1:
            grads[self.indices["synthesis"][0]] = None  # Unused, so an optimiser must not apply weight decay to it.
        return grads

    def _gather_operands(self, arguments: Sequence[Tensor]) -> LoopOperands:
        operands: dict[str, Tensor] = {}
        for name, indices in self.indices.items():
            tensor = arguments[indices[0]] if len(indices) == 1 else torch.stack([arguments[i] for i in indices])
            view: Shape = self.views[name]
            if name not in ("x", "code", "mask"):
                view = (-1, *((view or (1, 1))[:2] if name == "threshold" else view))
            tensor = tensor if tensor.shape == view else tensor.reshape(view)
            operands[name] = tensor if tensor.dtype == torch.float32 else tensor.float()
        if "code" in operands:
            operands["code"] = channels_last(operands["code"])
        return LoopOperands(**operands)
