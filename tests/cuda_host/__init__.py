"""Runs the CUDA back end on the host: its real Python, bindings and kernels, over the emulated GPU in this folder."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pybind11
import torch

from lobcod_ops import backends
from lobcod_ops.backends import native
from lobcod_ops.backends.cuda_plan import Card

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
KERNELS = ROOT / "csrc" / "cuda"
ORDERS = ("forward", "backward", "shuffled")
H100 = Card(132, 227 * 1024)
RTX_4090 = Card(128, 99 * 1024)


def compile_with_machine(name, sources):
    """A shared library of `sources` and the emulated GPU."""
    return compile_library(name, [*sources, HERE / "threads.cpp", HERE / "memory.cpp"], sorted(KERNELS.glob("*.h")))


def compile_library(name, sources, headers, extra_flags=(), libraries=()):
    """A shared library, which is kept under build/ until anything that it is made from changes."""
    digest = hashlib.sha256(repr((sysconfig.get_config_var("EXT_SUFFIX"), extra_flags, libraries)).encode())
    for path in [*sources, *headers, *sorted(HERE.glob("*.*h"))]:
        digest.update(path.read_bytes())
    library = ROOT / "build" / "cuda_host" / f"{name}-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    cxx = shlex.split(os.environ.get("CXX", "c++"))
    includes = [f"-I{path}" for path in (HERE, pybind11.get_include(), sysconfig.get_path("include"))]
    # The fortified longjmp refuses to change stacks.
    flags = ["-std=c++17", "-O1", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition", *includes, *extra_flags]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder, ThreadPoolExecutor(2) as pool:
        run = functools.partial(subprocess.run, cwd=folder, check=True)
        list(pool.map(run, [[*cxx, *flags, "-x", "c++", "-c", source] for source in sources]))
        objects = [f"{source.stem}.o" for source in sources]
        run([*cxx, "-shared", "-Wl,-Bsymbolic", *objects, *libraries, "-o", "library.so"])
        Path(folder, "library.so").replace(library)
    return library


def load_module(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Machine:
    """The controls of the emulated GPU in a library."""

    def __init__(self, library):
        self.controls = ctypes.CDLL(str(library))
        self.controls.reset_memory.argtypes = [ctypes.c_size_t]
        self.controls.add_buffer.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]

    def set_order(self, order):
        self.controls.set_order(ORDERS.index(order))

    def allow(self, shared_bytes, tensors, results, workspaces=()):
        """Confine the next launch to these tensors, and its writes to the addresses in `results` or `workspaces`."""
        self.controls.reset_memory(shared_bytes)
        for tensor in tensors:
            extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
            room = tensor.untyped_storage().nbytes() // 4 - tensor.storage_offset()
            access = 1 if tensor.data_ptr() in results else 2 if tensor.data_ptr() in workspaces else 0
            self.controls.add_buffer(tensor.data_ptr(), extent, room, access)


class CheckedModule:
    """Stands in for `lobcod_ops._cuda`, and confines each launch to the tensors whose addresses it is given."""

    def __init__(self, library):
        self.module, self.machine = load_module("_cuda", library), Machine(library)
        self.MAX_PAIRS = self.module.MAX_PAIRS
        self.card = H100
        self.addressed = {}
        self.launches = 0

    def step(self, plan, code, synthesis, to_signal, weight, to_code, *rest):
        results = {address for epilogue in (to_signal, to_code) if epilogue for address in (epilogue[0], epilogue[-1])}
        self._launch(self.module.step, (plan, code, synthesis, to_signal, weight, to_code, *rest), results)

    def corr(self, plan, pairs, sums, *rest):
        self._launch(self.module.corr, (plan, pairs, sums, *rest), {sums})

    def _launch(self, function, arguments, results):
        given = {leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, int)}
        tensors = [tensor for address in given for tensor in self.addressed.get(address, [])]
        self.machine.allow(self.card.shared_bytes, tensors, results)
        self.launches += 1
        function(*arguments)
        self.addressed.clear()


@functools.cache
def back_end():
    """A private copy of lobcod_ops/backends/cuda.py that drives the emulated GPU."""
    checked = CheckedModule(compile_with_machine("kernels", sorted(KERNELS.glob("*.c*"))))
    with mock.patch.object(native, "load", return_value=checked):
        module = load_module("emulated_cuda", ROOT / "lobcod_ops" / "backends" / "cuda.py")
    module._device_refusal = lambda device: None
    module._card = lambda device: checked.card
    module._stream = lambda device: 0
    return module


@contextlib.contextmanager
def emulated(order="shuffled", card=H100, scalars_on_device=False):
    """Within this, `backend="cuda"` takes CPU tensors. Yields the stand-in for the compiled module."""
    module, load, data_ptr = back_end(), backends._load, torch.Tensor.data_ptr
    checked = module._native
    checked.machine.set_order(order)
    checked.card, checked.launches = card, 0

    def noted_data_ptr(tensor):
        address = data_ptr(tensor)
        if not any(tensor is known for known in checked.addressed.setdefault(address, [])):
            checked.addressed[address].append(tensor)
        return address

    with (
        mock.patch.object(backends, "_load", lambda name: module.CudaKernels if name == "cuda" else load(name)),
        mock.patch.object(module, "_is_on_host", lambda tensor: not scalars_on_device),
        mock.patch.object(torch.Tensor, "data_ptr", noted_data_ptr),
    ):
        yield checked
