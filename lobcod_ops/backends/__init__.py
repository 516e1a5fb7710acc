"""The choice of back end for a layer."""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable

import torch

from lobcod_ops.backends import race
from lobcod_ops.backends.base import Choice, Kernels, must_be_deterministic, tf32_allowed
from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.geometry import Geometry

_CLASSES = {"cpu": "CpuKernels", "cuda": "CudaKernels", "triton": "TritonKernels"}
_CANDIDATES = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
NAMES = ("auto", "reference", *_CLASSES)


def choose(backend: str, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Choice:
    """The kernels that run a layer. A named back end that cannot run it raises."""
    if backend == "reference":
        return Choice(PlainKernels, "asked for by name")
    if geometry.batch == 0:
        return Choice(PlainKernels, "the batch is empty")
    able, refusals = [], []
    for name in _CANDIDATES.get(device.type, ()) if backend == "auto" else (backend,):
        kernels = _load(name)
        refusal = kernels if isinstance(kernels, str) else kernels.refusal(geometry, dtype, device)
        if refusal is not None:
            refusals.append(f"the {name} back end cannot run this call: {refusal}")
        elif not isinstance(kernels, str):
            able.append(kernels)
    if backend != "auto":
        if not able:
            raise RuntimeError(refusals[0])
        return Choice(able[0], "asked for by name")
    if not able:
        _warn_if_none_is_installed(device.type)
        return Choice(PlainKernels, "; ".join(refusals) or f"there are no kernels for {device.type} tensors")
    if device.type == "cuda":
        return race.winner(able, geometry, dtype, device)
    return Choice(able[0], f"its kernels take {dtype} tensors on the {device.type.upper()}", True)


@functools.cache
def settings_of(device: torch.device) -> Callable[[], Hashable]:
    """A function that reads the settings on which the choice of kernels, and their recording, depend."""
    if device.type == "cuda":
        return lambda: (tf32_allowed(), must_be_deterministic())
    kernels = _load("cpu")
    return Kernels.settings if isinstance(kernels, str) else kernels.settings


@functools.cache  # So that it warns once.
def _warn_if_none_is_installed(device_type: str) -> None:
    found = {name: _load(name) for name in _CANDIDATES.get(device_type, ())}
    if found and all(isinstance(kernels, str) for kernels in found.values()):
        reasons = "; ".join(f"the {name} back end is missing: {reason}" for name, reason in found.items())
        warnings.warn(f"lobcod_ops will run on PyTorch's slower operators, because {reasons}", stacklevel=2)


@functools.cache
def _load(name: str) -> type[Kernels] | str:
    """A back end's kernels, or why they are missing. Loaded on first use, since Triton is slow to import."""
    try:
        module = importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        return f"it is not installed ({error})"
    kernels: type[Kernels] = getattr(module, _CLASSES[name])
    return kernels
