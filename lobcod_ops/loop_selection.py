"""Decides whether a program runs on the persistent loop kernel.

A short loop on the same compiled kernels must first match PyTorch and, for "auto", beat a launch for each step.
"""

import math
import os
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from lobcod_ops.backends import race
from lobcod_ops.backends.base import must_be_deterministic, tf32_allowed
from lobcod_ops.backends.persistent.plan import MAX_CHANNELS, LoopSpec
from lobcod_ops.execution import run_backward, run_forward
from lobcod_ops.geometry import Geometry
from lobcod_ops.loop import BoundLoop, is_loop
from lobcod_ops.program import Program, program_for, role

_MAX_TRIAL_STEPS = 6
_CODE_TOLERANCE = 5e-3
_GRAD_TOLERANCE = 5e-2
"""Rounding changes some slopes of the shrink."""
_PARAMETERS = ("weight", "synthesis", "threshold", "step_size")


def select_loop(program: Program, inputs: Sequence[Tensor]) -> BoundLoop | None:
    """The loop that runs a GPU program under the current settings, or None if it runs node by node."""
    settings = program.read_settings()
    if settings not in program.loops:
        with torch.cuda.device(program.device.index):
            if torch.cuda.is_current_stream_capturing():  # A trial would wait for the GPU.
                return None
            try:
                program.loops[settings] = _prepare_loop(program) if _is_candidate(program) else None
            except Exception as error:  # Whatever NVRTC or the driver raises, the steps can run one by one.
                program.loops[settings] = None
                warnings.warn(
                    f"lobcod_ops: the loop kernel failed its trial: {error}. This call will run step by step. "
                    "LOBCOD_LOOP_KERNEL=0 turns the loop kernel off.",
                    stacklevel=2,
                )
    selected: BoundLoop | None = program.loops[settings]
    if selected and program.call.training and any(inputs[i].requires_grad for i in selected.constant_indices):
        return None
    return selected


def _is_candidate(program: Program) -> bool:
    return (
        program.call.backend in ("auto", "cuda")
        and program.dtype == torch.float32
        and program.layers[0].channels <= MAX_CHANNELS
        and tf32_allowed()
        and not torch.version.hip
        and os.environ.get("LOBCOD_LOOP_KERNEL") != "0"
        and is_loop(program)
    )


def _prepare_loop(program: Program) -> BoundLoop | None:
    from lobcod_ops.backends.persistent.loop import PersistentLoop  # The CUDA bindings are slow to import.

    call = program.call
    spec = LoopSpec(program.layers[0], call.shrink, call.function == "encode_with_momentum", "mask" in program.inputs)
    if (backend := PersistentLoop.create(spec, call.iterations + 1, call.training, program.device)) is None:
        return None
    backend.load_kernels(call.training)
    loop = BoundLoop(program, backend)
    return loop if _passes_trial(loop) else None


def _passes_trial(loop: BoundLoop) -> bool:
    call, backend = loop.program.call, loop.backend
    step_count = min(backend.step_count, _MAX_TRIAL_STEPS)
    shape_class = race.classify_shape(backend.geometry)
    key = "loop", shape_class, backend.describe_code_paths(), step_count, call.training, call.backend

    def run_trial() -> race.Verdict:
        try:
            return _run_trial(loop, step_count)
        except ArithmeticError as error:  # As a verdict, so that other sizes of the class do not repeat it.
            return race.Verdict("steps", str(error), has_failure=True)

    verdict = race.get_verdict(key, backend.device, run_trial)
    if verdict and verdict.has_failure:
        raise ArithmeticError(verdict.reason)
    return verdict is not None and verdict.name == "loop"


def _run_trial(loop: BoundLoop, step_count: int) -> race.Verdict:
    """With a warm start and operands for each step, so that every branch of the kernels runs."""
    backend = loop.backend.limit_size(race.MAX_TRIAL_ELEMENTS, step_count)
    g, spec = backend.geometry, backend.tiling.spec
    operands = _draw_operands(g, step_count, spec.has_mask, backend.device)
    call = loop.program.call._replace(
        function="encode_with_momentum" if spec.has_momentum else "encode",
        names=" ".join(operands),
        strides=g.stride,
        paddings=g.padding,
        iterations=step_count - 1,
    )
    inputs = list(operands.values())
    trial_loop = BoundLoop(program_for(call, inputs), backend)

    def run_loop(roles: Sequence[str]) -> list[Tensor]:
        code, saved = trial_loop.run_forward(inputs)
        needs = [role(name) in roles for name in operands]
        grads = trial_loop.run_backward(needs, [*inputs, *saved], code) if call.training else []
        return [code, *[grad for grad in grads if grad is not None]]

    def run_steps(roles: Sequence[str], backend_name: str) -> list[Tensor]:
        program = program_for(call._replace(backend=backend_name), inputs)
        code, *saved = run_forward(program, 0.0, inputs, False)
        needs, tensors = (
            [role(name) in roles for name in operands],
            [*inputs, *[code] * program.is_read_again[0], *saved],
        )
        grads = run_backward(program, 0.0, needs, tensors, [code], False) if call.training else []
        return [code, *[grad for grad in grads if grad is not None]]

    # Without the weights' gradients the backward is another binary.
    for roles in _PARAMETERS, [name for name in ("x", "code", "threshold") if name not in backend.constant_roles]:
        results, expected = run_loop(roles), run_steps(roles, "reference")
        race.check_results(results[:1], expected[:1], _CODE_TOLERANCE)
        race.check_results(results[1:], expected[1:], _GRAD_TOLERANCE)
    if must_be_deterministic() or call.backend == "cuda":
        return race.Verdict("loop", "it comes first in the fixed order")
    times = {
        "loop": race.measure_microseconds(lambda: run_loop(_PARAMETERS)),
        "steps": race.measure_microseconds(lambda: run_steps(_PARAMETERS, "auto")),
    }
    return race.Verdict(min(times, key=times.__getitem__), f"µs for {step_count} steps: {times}")


def _draw_operands(g: Geometry, step_count: int, has_mask: bool, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)  # The user's random numbers stay as they were.

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device=device, generator=generator)

    overlap = math.prod(math.ceil(kernel / stride) for kernel, stride in zip(g.kernel, g.stride, strict=True))
    atoms = draw_normal(*g.weight_shape) / math.sqrt(2 * (g.patch + overlap * g.atoms))  # A spectral norm below 1.
    atom_norms = atoms.square().sum((1, 2, 3)).sqrt()
    operands = {
        "weight[:]": atoms * (1 + draw_normal(step_count, *g.weight_shape) / 8),
        "synthesis[:]": atoms * (1 + draw_normal(step_count, *g.weight_shape) / 8),
        "threshold[:]": atom_norms * draw_normal(step_count, g.atoms).sigmoid() / 16,
        "step_size[:]": draw_normal(step_count).sigmoid(),
        "x": draw_normal(*g.signal_shape),
        "code": atom_norms.view(-1, 1, 1) * draw_normal(*g.code_shape) / 4,
    }
    return operands | ({"mask": draw_normal(*g.signal_shape).sigmoid()} if has_mask else {})
