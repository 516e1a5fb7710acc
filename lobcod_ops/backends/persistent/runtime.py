"""Compiles the kernels with NVRTC, which comes with torch, and launches them through the CUDA driver."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from lobcod_ops.backends import disk_cache
from lobcod_ops.backends.persistent.plan import DeviceProperties, Launch, Specialization

KERNEL_DIRECTORY = Path(__file__).parent / "kernels"


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return DeviceProperties(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def compile_kernel(specialization: Specialization, capability: int) -> bytes:
    """The kernel's machine code. This needs no GPU."""
    sources = _read_sources()
    options = [f"--gpu-architecture=sm_{capability}", "--std=c++17", *specialization.flags]
    key = specialization.name, options, sources, _unpack_results(nvrtc.nvrtcVersion())
    if (cubin := disk_cache.read_entry("kernels", key)) is not None:
        return cubin
    name = f"{specialization.name}.cuh".encode()
    (program,) = _unpack_results(
        nvrtc.nvrtcCreateProgram(sources[name], name, len(sources), [*sources.values()], [*sources])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytes(*_unpack_results(nvrtc.nvrtcGetProgramLogSize(program)))
            _unpack_results(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {specialization}: {log.decode()}")
        cubin = bytes(*_unpack_results(nvrtc.nvrtcGetCUBINSize(program)))
        _unpack_results(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    disk_cache.write_entry("kernels", key, cubin)
    return cubin


def launch_kernel(launch: Launch, arguments: bytes, device: torch.device) -> None:
    """Run a kernel whose one parameter is the struct `arguments`, on the current stream of the current `device`."""
    function = load_kernel(launch.specialization, device)
    grid = function, launch.block_count, 1, 1, launch.thread_count, 1, 1, launch.shared_bytes
    stream, parameter = torch._C._cuda_getCurrentRawStream(device.index), ctypes.c_char_p(arguments)
    if launch.is_cooperative:  # The driver then rejects a grid that is not co-resident, which would otherwise hang.
        _unpack_results(driver.cuLaunchCooperativeKernel(*grid, stream, ctypes.addressof(parameter)))
    else:
        _unpack_results(driver.cuLaunchKernel(*grid, stream, ctypes.addressof(parameter), 0))


def load_kernel(specialization: Specialization, device: torch.device) -> Any:
    """Compile the kernel if need be, and make it ready to launch from this thread."""
    if not int(*_unpack_results(driver.cuCtxGetCurrent())):  # As on a new thread, until it calls the CUDA runtime.
        _unpack_results(driver.cuCtxSetCurrent(*_unpack_results(driver.cuDevicePrimaryCtxRetain(device.index))))
    return _load_function(specialization, device)


@functools.cache
def _load_function(specialization: Specialization, device: torch.device) -> Any:
    properties = get_device_properties(device)
    (module,) = _unpack_results(driver.cuModuleLoadData(compile_kernel(specialization, properties.capability)))
    (function,) = _unpack_results(driver.cuModuleGetFunction(module, specialization.name.encode()))
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _unpack_results(driver.cuFuncSetAttribute(function, attribute, properties.shared_bytes))
    return function


@functools.cache
def _read_sources() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(KERNEL_DIRECTORY.glob("*.cuh"))}


def _unpack_results(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """The bindings return a status, followed by the results."""
    if results[0]:
        raise RuntimeError(f"a CUDA call for the loop kernel failed with {results[0].name}")
    return results[1:]
