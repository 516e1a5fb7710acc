"""Runs the persistent backend on the emulated GPU: its real Python and kernels, with the host's compiler for NVRTC."""

import contextlib
import ctypes
import functools
import math
import struct
from unittest import mock

import torch

from cuda_host import HERE, Machine, compile_library, compile_with_machine
from lobcod_ops import autograd, loop_selection
from lobcod_ops.backends.persistent import loop, runtime
from lobcod_ops.backends.persistent.plan import DeviceProperties

SMALL_GPU = DeviceProperties(90, 6, 227 * 1024)


@functools.cache
def build_machine():
    return compile_with_machine("machine", [])


@functools.cache
def load_kernel(specialization):
    name, directory = specialization.name, runtime.KERNEL_DIRECTORY
    flags = (*specialization.flags, f"-DKERNEL_NAME={name}", "-include", f"{directory / name}.cuh")
    sources, headers = [HERE / "launch_loop.cpp"], sorted(directory.glob("*.cuh"))
    function = ctypes.CDLL(str(compile_library(name, sources, headers, flags, (build_machine(),)))).launch
    function.argtypes, function.restype = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p], ctypes.c_char_p
    return function


@contextlib.contextmanager
def emulate_loops(order="shuffled", properties=SMALL_GPU):
    """Within this, loops on CPU tensors run on the loop kernel where it supports them. Yields the list of launches."""
    machine, data_ptr, allocate = Machine(build_machine()), torch.Tensor.data_ptr, loop.PersistentLoop.allocate_floats
    machine.set_order(order)
    launches, addressed, allocated = [], [], []

    def record_address(tensor):
        addressed.append(tensor)
        return data_ptr(tensor)

    def allocate_nan(self, *shape):
        allocated.append(allocate(self, *shape).fill_(math.nan))
        return allocated[-1]

    def launch_kernel(launch, arguments, device):
        """The launch may read the tensors whose addresses it was given, and write those that are new."""
        assert not launch.is_cooperative or launch.block_count <= 4 * properties.sm_count
        machine.allow(properties.shared_bytes, list(addressed), (), {data_ptr(tensor) for tensor in allocated})
        error = load_kernel(launch.specialization)(arguments, len(arguments), struct.pack("4i", *launch[1:]))
        assert not error, f"{launch}: {error.decode()}"
        launches.append(launch)
        addressed.clear()
        allocated.clear()

    def unfold(program, beta, inputs):
        with mock.patch.object(program, "loops", {}):
            selected = loop_selection.select_loop(program, inputs)
        return autograd.run_loop(selected, inputs) if selected else autograd.unfold(program, beta, inputs)

    with (
        mock.patch.object(runtime, "get_device_properties", lambda device: properties),
        mock.patch.object(runtime, "load_kernel", lambda specialization, device: None),
        mock.patch.object(runtime, "launch_kernel", launch_kernel),
        mock.patch.object(loop.PersistentLoop, "allocate_floats", allocate_nan),
        mock.patch.object(loop, "_is_on_host", lambda tensor: False),
        mock.patch.object(loop_selection, "_passes_trial", lambda loop: True),
        mock.patch.object(torch.cuda, "device", lambda index: contextlib.nullcontext()),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
        mock.patch.object(torch.Tensor, "data_ptr", record_address),
        mock.patch("lobcod_ops.dispatch.unfold", unfold),
    ):
        yield launches
