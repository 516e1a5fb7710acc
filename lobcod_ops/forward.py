"""Walks a program forward. When the walk is recorded, what is typed as a tensor here is a slot of the tape."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lobcod_ops.backends.base import Epilogue, Kernels, Shrink, wide_dtype
from lobcod_ops.layout import channels_last
from lobcod_ops.nodes import Blend, Extrapolation, Node, Step
from lobcod_ops.program import SETTINGS, Program, role
from lobcod_ops.tape import Caller


def forward(
    program: Program, backends: Sequence[type[Kernels]], call: Caller, arguments: Sequence[Any]
) -> list[Tensor]:
    """From beta and the inputs to the outputs, followed by the values saved for the backward."""
    run = Pass(program, backends, call, arguments)
    for node in program.nodes:
        run[node.out] = run.make(node)
        for name in program.scratch.intersection(node.reads):
            if program.last_reader[name] is node:
                del run[name]
    outputs = [run[name] for name in program.outputs]
    if program.added_axes:
        outputs = [output.squeeze(program.added_axes) for output in outputs]
    return outputs + [run[name] for name in program.saved]


class Pass(dict[str, Tensor]):
    """One walk over a program: its values by name, each admitted or made when first read, and its kernels."""

    def __init__(
        self, program: Program, backends: Sequence[type[Kernels]], call: Caller, arguments: Sequence[Any]
    ) -> None:
        self.program, self.call = program, call
        self.kernels = [
            backend.through(call, geometry, program.dtype, program.device)
            for backend, geometry in zip(backends, program.layers, strict=True)
        ]
        beta, *tensors = arguments
        self.given = dict(zip(program.arguments, tensors, strict=False))
        for name, entry_names in program.stacks.items():
            entries = self.given.pop(name).unbind()
            self.given |= {entry_name: entries[step] for step, entry_name in enumerate(entry_names)}
        self.beta: float = call(float, self.given["beta"]) if "beta" in self.given else beta
        self.makers = {node.out: node for node in program.nodes}

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._admit(name) if name in self.given else self.make(self.makers[name])
        return self[name]

    def mask(self, step: Step) -> Tensor | None:
        return self[step.mask] if step.mask else None

    def shrink(self, step: Step) -> Shrink | None:
        kind = self.program.call.shrink
        return None if kind == "none" else Shrink(kind, self[step.threshold])

    def terms(self, name: str | None, factor: float = 1.0) -> tuple[tuple[float, Tensor], ...]:
        return () if name is None else ((factor, self[name]),)

    def to_residual(self, step: Step) -> Epilogue:
        return Epilogue(-1.0, None, self.terms(step.x), self.mask(step))

    def residual(self, step: Step) -> Tensor:
        """`mask * (x - convT(code, synthesis))`, by itself."""
        kernels = self.kernels[step.layer]
        if step.code:
            return kernels.synthesis(self[step.code], self[step.synthesis], self.to_residual(step))
        assert step.x is not None
        shape = self.program.layers[step.layer].signal_shape
        return kernels.pointwise(self.to_residual(step), shape) if step.mask else self[step.x]

    def make(self, node: Node) -> Tensor:
        kernels = self.kernels[node.layer]
        match node:
            case Step():
                return self._take_step(node)
            case Blend():
                epilogue = Epilogue(self.beta, None, self.terms(node.x, 1 - self.beta) if node.x else ())
                return kernels.synthesis(self[node.code], self[node.weight], epilogue)
            case Extrapolation():
                terms = tuple([(factor, self[name]) for factor, name in node.terms])
                return kernels.pointwise(Epilogue(terms=terms), self.program.shapes[node.out])

    def _take_step(self, step: Step) -> Tensor:
        kernels = self.kernels[step.layer]
        to_code = Epilogue(1.0, self[step.step_size], self.terms(step.base), None, self.shrink(step))
        if step.code is None:
            return kernels.analysis(self.residual(step), self[step.weight], to_code)
        keep = step.residual is not None
        is_spent = step.code in self.program.scratch and self.program.last_reader[step.code] is step
        results = (kernels.step_over if is_spent else kernels.step)(
            self[step.code], self[step.synthesis], self.to_residual(step), self[step.weight], to_code, keep
        )
        if step.residual:
            self[step.residual] = results[1]  # type: ignore[assignment]
        return results[0]

    def _admit(self, name: str) -> Any:
        """Bring an input into the form that back ends take."""
        program, call = self.program, self.call
        shape, dtype, _, _ = program.inputs[name]
        wanted = wide_dtype(program.dtype) if role(name) in SETTINGS else program.dtype
        tensor = self.given[name]
        if len(shape) != len(program.views[name]):
            tensor = tensor.view(program.views[name])
        if name == "base":
            tensor = tensor.expand(program.layers[0].code_shape)
        if dtype != wanted:
            tensor = tensor.to(wanted)
        return call(channels_last, tensor) if name in ("x", "code", "base") else tensor
