"""Fixtures that select the CPU kernels' algorithm, threads and instruction set."""

import pytest
import torch

from equivalence import require


@pytest.fixture
def cpu():
    require("cpu")
    from lobcod_ops.backends import cpu

    return cpu


@pytest.fixture
def force(cpu, monkeypatch):
    """Sets the policy, the threads and the instruction set for one test."""

    def set_up(policy="auto", threads=1, instruction_set=None):
        if instruction_set and instruction_set not in cpu.INSTRUCTION_SETS:
            pytest.skip(f"this processor cannot run {instruction_set}")
        if instruction_set:
            monkeypatch.setenv("LOBCOD_CPU_ISA", instruction_set)
        monkeypatch.setattr(cpu.CpuKernels, "policy", policy)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)  # The reference keeps its own.

    return set_up
