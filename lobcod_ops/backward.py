"""The backward of any program, written once over the three primitives.

With `g` the gradient of a step's result times the slope of its shrink:

    u = step_size * mask * convT(g, weight)      d x = u      d base = g      d code = -conv(u, synthesis)
    G = corr(residual, g)      d weight = step_size * G      d step_size = <G, weight>
    d synthesis = -corr(u, code)      d threshold = -sign(result) * g

Sums and slopes take no pass of their own where a kernel can do them: each kernel that adds to a gradient takes in
what has arrived so far, and the last one applies the slope.

When the walk is recorded, what is typed as a tensor is a slot of the tape, except in the functions passed to `call`.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lobcod_ops.backends.base import MAX_TERMS, Correlation, Epilogue, Gate, Kernels, Shrink, wide_dtype
from lobcod_ops.backends.plain import threshold_grad
from lobcod_ops.forward import Pass
from lobcod_ops.geometry import Shape
from lobcod_ops.layout import channels_last, in_memory
from lobcod_ops.nodes import Blend, Extrapolation, Node, Step
from lobcod_ops.program import Program, Signature, role
from lobcod_ops.tape import Caller


def backward(
    program: Program,
    backends: Sequence[type[Kernels]],
    needs: Sequence[bool],
    has_grad: Sequence[bool],
    call: Caller,
    arguments: Sequence[Any],
) -> list[Tensor | None]:
    """Each input's gradient, or None if it `needs` none or reaches no output that `has_grad`.

    The arguments are beta, the forward's inputs, those of its results that are read again, and each output's gradient.
    """
    run = _Backward(program, backends, call, arguments)
    for name in itertools.compress(program.arguments, needs):
        run.wanted.update(program.stacks.get(name, [name]))
    run.propagate_requires_grad()
    tensors = arguments[1 + len(program.arguments) :]
    for name, value in zip(program.kept, tensors, strict=False):
        run[name] = call(to_four_axes, value, program.shapes[name])
    for name, grad in itertools.compress(zip(program.outputs, tensors[len(program.kept) :], strict=True), has_grad):
        run.incoming.append(call(to_four_axes, grad, program.shapes[name]))
        run.pending[name].append((1.0, run.incoming[-1]))
    grads = run.walk()
    for name, grad in grads.items():
        if not _arrives_like_its_input(program, name):
            grads[name] = call(like_input, grad, program.views[name], program.inputs[name])
    for name, entry_names in program.stacks.items():
        if any(entry_name in grads for entry_name in entry_names):
            grads[name] = call(_stack_grads, tuple([grads.get(entry_name) for entry_name in entry_names]))
    return [grads.get(name) for name in program.arguments]


class _Backward(Pass):
    def __init__(
        self, program: Program, backends: Sequence[type[Kernels]], call: Caller, arguments: Sequence[Any]
    ) -> None:
        super().__init__(program, backends, call, arguments)
        self.backends = backends
        self.wanted: set[str] = set()
        self.pending: dict[str, list[tuple[float, Tensor]]] = defaultdict(list)
        """The terms of each signal's or code's gradient that no kernel has taken in yet."""
        self.incoming: list[Tensor] = []
        self.gated: set[str] = set()
        self.grads: dict[str, Tensor] = {}
        self.threshold_sums: dict[str, list[Tensor]] = {}
        self.weight_sums: dict[tuple[str, str | None], Correlation] = {}
        """By the weight, and the step size that has yet to multiply the sum."""

    def propagate_requires_grad(self) -> None:
        for node in self.program.nodes:
            if not self.wanted.isdisjoint(node.reads):
                self.wanted.add(node.out)

    def walk(self) -> dict[str, Tensor]:
        for node in reversed(self.program.nodes):
            if node.out in self.wanted and self.pending[node.out]:
                grad = self._take(node.out, node.layer)
                match node:
                    case Step():
                        self._step(node, grad)
                    case Blend():
                        self._blend(node, grad)
                    case Extrapolation():
                        for factor, name in node.terms:
                            self._add(name, node, grad, factor)
            for weight, step_size in list(self.weight_sums):
                if any(name and self.program.first_reader[name] is node for name in (weight, step_size)):
                    self._finish_sum(weight, step_size)
        for name in ("x", "code", "base"):
            if self.pending[name]:
                self.grads[name] = self._take(name, 0)
        for name, parts in self.threshold_sums.items():
            self.grads[name] = self.call(_add_up, parts, self.program.views[name], self.program.inputs[name].shape)
        return self.grads

    def _step(self, step: Step, g: Tensor) -> None:
        kernels, wanted = self.kernels[step.layer], self.wanted
        weight, step_size = self[step.weight], self[step.step_size]

        if (shrink := self.shrink(step)) and step.threshold in wanted and not self._gate_sums_threshold(step):
            self._accumulate(step.threshold, self.call(_threshold_grad, shrink, self[step.out], g))
        if step.weight in wanted or step.step_size in wanted:
            residual = self[step.residual] if step.residual else self.residual(step)
            if step.step_size in wanted or self.program.inputs[step.step_size].device.type != "cpu":
                self._sum(step, step.weight, step.step_size).add(residual, g, 1.0)
            else:  # A tied layer then needs only one sum.
                self._sum(step, step.weight).add(residual, g, step_size.item())
        if step.mask in wanted:
            unmasked = self.residual(step._replace(mask=None))
            self._accumulate("mask", unmasked * kernels.synthesis(g, weight, Epilogue(1.0, step_size)))
        self._add(step.base, step, g)

        if step.x and step.x in wanted and not step.code and not step.mask:
            self._add(step.x, step, kernels.synthesis(g, weight, self._take_in(step.x, step, 1.0, step_size)))
            return
        to_u = Epilogue(1.0, step_size, (), self.mask(step))
        needs_u = step.x in wanted or (step.code is not None and step.synthesis in wanted)
        if step.code and step.code in wanted:
            to_code = self._take_in(step.code, step, -1.0)
            is_spent = step.base == step.code and not any(g is given for given in self.incoming)
            results = (kernels.step_over if is_spent else kernels.step)(
                g, weight, to_u, self[step.synthesis], to_code, needs_u
            )
            self._add(step.code, step, results[0])
            u = results[1] if needs_u else None
        else:
            u = kernels.synthesis(g, weight, to_u) if needs_u else None
        if u is not None:
            self._add(step.x, step, u)
            if step.code and step.synthesis in wanted:
                self._sum(step, step.synthesis).add(u, self[step.code], -1.0)

    def _blend(self, blend: Blend, grad: Tensor) -> None:
        if blend.x:
            self._add(blend.x, blend, grad, 1 - self.beta)
        if blend.code in self.wanted:
            to_code = self._take_in(blend.code, blend, self.beta)
            self._add(blend.code, blend, self.kernels[blend.layer].analysis(grad, self[blend.weight], to_code))
        if blend.weight in self.wanted:
            self._sum(blend, blend.weight).add(grad, self[blend.code], self.beta)

    def _add(self, name: str | None, reader: Node, term: Tensor, factor: float = 1.0) -> None:
        """Note one more term of a value's gradient."""
        if name and name in self.wanted:
            if len(self.pending[name]) == MAX_TERMS:
                self.pending[name] = [(1.0, self._merge(name, reader.layer, None))]
            self.pending[name].append((factor, term))

    def _take_in(self, name: str, reader: Node, gain: float, step_size: Tensor | None = None) -> Epilogue:
        """The epilogue of a kernel that adds its product to the gradient of `name`."""
        gate = self._gate(name) if self.program.first_reader[name] is reader else None
        return Epilogue(gain, step_size, tuple(self.pending.pop(name, ())), gate=gate)

    def _take(self, name: str, layer: int) -> Tensor:
        """The whole gradient of a value, gated if a shrink made the value."""
        return self._merge(name, layer, self._gate(name))

    def _merge(self, name: str, layer: int, gate: Gate | None) -> Tensor:
        terms, first = self.pending.pop(name), self.program.layers[0]
        if gate is None and len(terms) == 1 and terms[0][0] == 1:
            return terms[0][1]
        shape = self.program.shapes.get(name) or (first.signal_shape if name == "x" else first.code_shape)
        return self.kernels[layer].pointwise(Epilogue(terms=tuple(terms), gate=gate), shape)

    def _gate(self, name: str) -> Gate | None:
        """The gate that the gradient of `name` has yet to pass, which the caller must then apply."""
        maker = self.makers.get(name)
        if name in self.gated or not isinstance(maker, Step) or not (shrink := self.shrink(maker)):
            return None
        self.gated.add(name)
        if maker.threshold not in self.wanted or not self._gate_sums_threshold(maker):
            return Gate(shrink, self[name], None)
        if maker.threshold not in self.threshold_sums:
            self.threshold_sums[maker.threshold] = self.call(list)
        return Gate(shrink, self[name], self.threshold_sums[maker.threshold], self._is_by_sample(maker))

    def _gate_sums_threshold(self, step: Step) -> bool:
        is_even = self.program.views[step.threshold][2:] in ((), (1, 1))
        return is_even and (not self._is_by_sample(step) or all(backend.sums_by_sample for backend in self.backends))

    def _is_by_sample(self, step: Step) -> bool:
        return self.program.views[step.threshold][:1] not in ((), (1,))

    def _sum(self, node: Node, weight: str, step_size: str | None = None) -> Correlation:
        if (weight, step_size) not in self.weight_sums:
            self.weight_sums[weight, step_size] = self.kernels[node.layer].correlation()
        return self.weight_sums[weight, step_size]

    def _finish_sum(self, weight: str, step_size: str | None) -> None:
        total = self.weight_sums.pop((weight, step_size)).total()
        if step_size and step_size in self.wanted:
            self._accumulate(step_size, (total * self[weight]).sum())
        if weight in self.wanted:
            self._accumulate(weight, total.mul_(self[step_size]) if step_size else total)

    def _accumulate(self, name: str, grad: Tensor) -> None:
        self.grads[name] = self.grads[name].add_(grad) if name in self.grads else grad


def to_four_axes(tensor: Tensor, shape: Shape) -> Tensor:
    tensor = in_memory(tensor)
    return channels_last(tensor if tensor.dim() == 4 else tensor.view(*shape))


def _stack_grads(grads: Sequence[Tensor | None]) -> Tensor:
    present = next(grad for grad in grads if grad is not None)
    return torch.stack([torch.zeros_like(present) if grad is None else grad for grad in grads])


def _threshold_grad(shrink: Shrink, code: Tensor, gated: Tensor) -> Tensor:
    return threshold_grad(shrink, code, gated).to(shrink.threshold.dtype).sum_to_size(shrink.threshold.shape)


def _add_up(parts: list[Tensor], view: Shape, shape: Shape) -> Tensor:
    """A threshold's gradient from the gates' sums."""
    sums = (parts[0] if len(parts) == 1 else torch.cat(parts)).sum(0)
    return sums if sums.shape == shape else sums.view(view[0] if view else 1, -1, 1, 1)


def _arrives_like_its_input(program: Program, name: str) -> bool:
    is_whole = role(name) in ("x", "code", "weight", "synthesis") and program.inputs[name].shape == program.views[name]
    return is_whole and program.dtype == wide_dtype(program.dtype)


def like_input(grad: Tensor, view: Shape, like: Signature) -> Tensor:
    """Each conversion is tested for first, since even one that changes nothing takes time, and a sum a launch."""
    if grad.shape != like.shape:
        grad = (grad if grad.shape == view else grad.sum_to_size(view)).reshape(like.shape)
    return grad if grad.dtype == like.dtype and grad.device == like.device else grad.to(like.device, like.dtype)
