"""The recurrence of a bidirectional GRU layer in one Triton launch, where cuDNN has several for each frame.

A program takes one clip in one direction through all frames, with the recurrent weight in its registers. A row is
one (clip, frame, direction), in that order. The gates are in `nn.GRU`'s order: reset, update, candidate.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import span

SAVED_COUNT = tl.constexpr(5)
"""Vectors saved for each row: the three gates, the recurrent term of the candidate, and the previous state."""


@triton.jit
def _load_gates(source: tl.tensor, offset: tl.tensor, gate_stride: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    pointer = source + offset
    return (
        tl.load(pointer, mask, 0.0),
        tl.load(pointer + gate_stride, mask, 0.0),
        tl.load(pointer + 2 * gate_stride, mask, 0.0),
    )


@triton.jit
def _store_gates(target: tl.tensor, gates: tl.tuple, UNITS: tl.constexpr, mask: tl.tensor) -> None:
    for gate in tl.static_range(3):
        tl.store(target + gate * UNITS, gates[gate], mask)


@triton.jit
def _load_weights(weight: tl.tensor, UNITS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This direction's matrix for each gate, as (outputs, inputs)."""
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    offset = (tl.program_id(1) * 3 * UNITS + row) * UNITS + column
    return _load_gates(weight, offset, UNITS * UNITS, (row < UNITS) & (column < UNITS))


@triton.jit
def _locate_rows(frame_count: tl.tensor, is_reversed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The program's first row, and the distance to its next."""
    frame = tl.program_id(0).to(tl.int64) * frame_count + tl.where(is_reversed, frame_count - 1, 0)
    return 2 * frame + tl.program_id(1), tl.where(is_reversed, -2, 2)


@triton.jit(do_not_specialize=["frame_count"])
def run_forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    saved: tl.tensor,
    frame_count: tl.tensor,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`saved` is None where no backward follows."""
    unit = tl.arange(0, BLOCK)
    in_bounds = unit < UNITS
    reset_weight, update_weight, candidate_weight = _load_weights(weight, UNITS, BLOCK)
    reset_bias, update_bias, candidate_bias = _load_gates(bias, tl.program_id(1) * 3 * UNITS + unit, UNITS, in_bounds)
    row, row_step = _locate_rows(frame_count, tl.program_id(1) == 1)
    state = tl.zeros((BLOCK,), tl.float32)
    reset_input, update_input, candidate_input = _load_gates(inputs, row * 3 * UNITS + unit, UNITS, in_bounds)
    for step in span(0, frame_count):
        # Loaded one frame ahead, so that the recurrence does not wait for memory.
        has_next = unit < tl.minimum(frame_count - step - 1, 1) * UNITS
        next_inputs = _load_gates(inputs, (row + row_step) * 3 * UNITS + unit, UNITS, has_next)
        reset = tl.sigmoid(reset_input + reset_bias + tl.sum(reset_weight * state[None, :], 1))
        update = tl.sigmoid(update_input + update_bias + tl.sum(update_weight * state[None, :], 1))
        recurrent = candidate_bias + tl.sum(candidate_weight * state[None, :], 1)
        candidate = 2 * tl.sigmoid(2 * (candidate_input + reset * recurrent)) - 1
        if saved is not None:
            target = saved + row * SAVED_COUNT * UNITS + unit
            _store_gates(target, (reset, update, candidate), UNITS, in_bounds)
            tl.store(target + 3 * UNITS, recurrent, in_bounds)
            tl.store(target + 4 * UNITS, state, in_bounds)
        state = candidate + update * (state - candidate)
        tl.store(states + row * UNITS + unit, state, in_bounds)
        reset_input, update_input, candidate_input = next_inputs
        row += row_step


@triton.jit
def _load_backward_operands(
    saved: tl.tensor, state_grads: tl.tensor, row: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr, mask: tl.tensor
) -> tl.tuple:
    offset = row * SAVED_COUNT * UNITS + unit
    reset, update, candidate = _load_gates(saved, offset, UNITS, mask)
    recurrent, previous = tl.load(saved + offset + 3 * UNITS, mask, 0.0), tl.load(saved + offset + 4 * UNITS, mask, 0.0)
    return reset, update, candidate, recurrent, previous, tl.load(state_grads + row * UNITS + unit, mask, 0.0)


@triton.jit(do_not_specialize=["frame_count"])
def run_backward(
    state_grads: tl.tensor,
    weight: tl.tensor,
    saved: tl.tensor,
    input_grads: tl.tensor,
    recurrent_grads: tl.tensor,
    frame_count: tl.tensor,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`recurrent_grads` receives the gradient of `weight @ state + bias`."""
    unit = tl.arange(0, BLOCK)
    in_bounds = unit < UNITS
    reset_weight, update_weight, candidate_weight = _load_weights(weight, UNITS, BLOCK)
    row, row_step = _locate_rows(frame_count, tl.program_id(1) == 0)
    grad = tl.zeros((BLOCK,), tl.float32)
    operands = _load_backward_operands(saved, state_grads, row, unit, UNITS, in_bounds)
    for step in span(0, frame_count):
        reset, update, candidate, recurrent, previous, output_grad = operands
        has_next = unit < tl.minimum(frame_count - step - 1, 1) * UNITS
        operands = _load_backward_operands(saved, state_grads, row + row_step, unit, UNITS, has_next)
        grad += output_grad
        candidate_grad = grad * (1 - update) * (1 - candidate * candidate)
        recurrent_grad = candidate_grad * reset
        reset_grad = recurrent_grad * recurrent * (1 - reset)
        update_grad = grad * (previous - candidate) * update * (1 - update)
        offset = row * 3 * UNITS + unit
        _store_gates(input_grads + offset, (reset_grad, update_grad, candidate_grad), UNITS, in_bounds)
        _store_gates(recurrent_grads + offset, (reset_grad, update_grad, recurrent_grad), UNITS, in_bounds)
        products = reset_weight * reset_grad[:, None] + update_weight * update_grad[:, None]
        grad = grad * update + tl.sum(products + candidate_weight * recurrent_grad[:, None], 0)
        row += row_step
