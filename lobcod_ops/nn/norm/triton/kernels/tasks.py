"""Runs dependent stages in one launch.

Each program draws a ticket, which names its task, and waits only for programs with earlier tickets. Those have already
started, so the launch cannot deadlock however few programs are resident.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from lobcod_ops.backends.triton.kernels.control import await_inputs
from lobcod_ops.nn.norm.triton.kernels.divide import apply_sigmoid, divide_grad, divide_weight, reduce_grad
from lobcod_ops.nn.norm.triton.kernels.gram import correlate_taps, form_refined_grams, form_scanned_grams, pack_weight
from lobcod_ops.nn.norm.triton.kernels.lanczos import solve_eigenvalues

COUNTER_STRIDE = tl.constexpr(32)
"""Each counter has a cache line of its own."""
COUNTER_COUNT = tl.constexpr(16)
"""Tickets drawn, programs finished, and programs finished for each operand. A launch leaves them all zero."""


@triton.jit
def _run_task(
    program: tl.tensor, operand: tl.tensor, grads: tl.tuple, result: tl.tensor, saved: tl.tensor,
    workspace: tl.tensor, TASK: tl.constexpr,
) -> None:  # fmt: skip
    if TASK.stage == "pack":
        pack_weight(program, operand, workspace, TASK.layout)
    elif TASK.stage == "correlate":
        correlate_taps(program, workspace, TASK.layout)
    elif TASK.stage == "form_scanned":
        form_scanned_grams(program, workspace, TASK.layout)
    elif TASK.stage == "solve_scanned":
        solve_eigenvalues(program, workspace, TASK.layout, TASK.layout.scan)
    elif TASK.stage == "form_refined":
        form_refined_grams(program, workspace, TASK.layout)
    elif TASK.stage == "solve_refined":
        solve_eigenvalues(program, workspace, TASK.layout, TASK.layout.refine)
    elif TASK.stage == "divide":
        divide_weight(program, operand, result, saved, workspace, TASK.layout)
    elif TASK.stage == "sigmoid":
        apply_sigmoid(program, operand, None, result, TASK.layout)
    elif TASK.stage == "reduce_grad":
        reduce_grad(program, operand, grads[TASK.operand], workspace + TASK.partial_sums, TASK.layout)
    elif TASK.stage == "divide_grad":
        divide_grad(program, grads[TASK.operand], result, saved, workspace + TASK.partial_sums, TASK.layout)
    else:
        apply_sigmoid(program, operand, grads[TASK.operand], result, TASK.layout)


@triton.jit
def _run_task_of_ticket(
    ticket: tl.tensor, operands: tl.tuple, grads: tl.tuple, results: tl.tuple,
    saved: tl.tensor, workspace: tl.tensor, counters: tl.tensor, TASK: tl.constexpr,
) -> None:  # fmt: skip
    program = ticket - TASK.first_ticket
    if (program >= 0) & (program < TASK.program_count):
        finished = counters + (2 + TASK.operand) * COUNTER_STRIDE
        if TASK.wait_count > 0:
            while tl.atomic_add(finished, 0, sem="acquire") < TASK.wait_count:
                pass
            tl.debug_barrier()
        _run_task(program, operands[TASK.operand], grads, results[TASK.operand], saved, workspace, TASK)
        tl.debug_barrier()  # One thread signals, so all others must have stored.
        tl.atomic_add(finished, 1, sem="release")


@triton.jit
def run_tasks(
    operands: tl.tuple, grads: tl.tuple, results: tl.tuple, saved: tl.tensor,
    workspace: tl.tensor, counter_buffer: tl.tensor, SCHEDULE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    counters = counter_buffer.to(tl.pointer_type(tl.int32))
    ticket = tl.atomic_add(counters, 1, sem="relaxed")
    for index in tl.static_range(tl.constexpr(SCHEDULE.task_count)):
        _run_task_of_ticket(ticket, operands, grads, results, saved, workspace, counters, SCHEDULE.get_task(index))
    if tl.atomic_add(counters + COUNTER_STRIDE, 1, sem="acq_rel") == SCHEDULE.program_count - 1:
        tl.store(counters + tl.arange(0, COUNTER_COUNT) * COUNTER_STRIDE, 0)
