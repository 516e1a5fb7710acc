"""Chooses the implementation of the search for a weight, and shows tracers the search as one operator."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lobcod_ops.geometry import Shape
from lobcod_ops.nn.frequencies import Frequencies, NormSpec
from lobcod_ops.nn.norm import reference
from lobcod_ops.nn.norm.division import compute_weight_grad, divide
from lobcod_ops.nn.norm.plan import SearchPlan, create_plan
from lobcod_ops.nn.norm.reference import Peak

if TYPE_CHECKING:
    from lobcod_ops.nn.norm.triton.launcher import Launcher

OperandSpec = tuple[Shape, torch.dtype, NormSpec | float]
"""A weight's shape, dtype and norm, or a logit's shape, dtype and bound."""


def find_peak(weight: Tensor, spec: NormSpec) -> Peak:
    """For a plain tensor outside autograd and autocast."""
    plan = _get_plan(weight.shape, spec)
    if weight.dtype == torch.float64:  # The kernels locate the peak, and PyTorch computes it in float64.
        frequency = find_peak((weight / weight.abs().amax().clamp_min(1e-300)).float(), spec).frequency
        return reference.compute_peak(weight, frequency.double(), Frequencies(weight.shape, spec))
    if weight.is_cpu and (cpu := _import_kernels("cpu")):
        peak: Peak = cpu.find_peak(weight, plan)
        return peak
    if weight.is_cuda and (launcher := get_launcher(((weight.shape, weight.dtype, spec),), weight.device)):
        # `torch.compile`'s memory pools allow no tensor that outlives the call.
        norm, gradient, frequency = launcher.get_peak(launcher.run_forward([weight], reuse_counters=False)[1], 0)
        return Peak(norm.clone(), gradient.view(weight.shape).clone(), frequency.clone())
    frequencies = Frequencies(weight.shape, spec)
    return reference.compute_peak(weight, reference.find_frequency(weight, frequencies), frequencies)


_launchers: dict[tuple[tuple[OperandSpec, ...], torch.device], "Launcher | None"] = {}


def get_launcher(specs: tuple[OperandSpec, ...], device: torch.device) -> "Launcher | None":
    """None where the Triton kernel cannot run these operands. The first call for them waits for the GPU."""
    try:
        return _launchers[specs, device]
    except KeyError:
        pass
    if _is_capturing(device):  # A capture cannot wait for the check, so the first call outside one runs it.
        return None
    return _launchers.setdefault((specs, device), _create_launcher(specs, device))


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _create_launcher(specs: tuple[OperandSpec, ...], device: torch.device) -> "Launcher | None":
    if (module := _import_kernels("triton.launcher")) is None:
        return None
    dtypes = tuple(dtype for _, dtype, _ in specs)
    plans = [
        _get_plan(shape, setting) if isinstance(setting, NormSpec) else (torch.Size(shape).numel(), setting)
        for shape, _, setting in specs
    ]
    launcher: Launcher = module.Launcher(plans, dtypes, device)
    if not launcher.is_supported:
        return None
    try:
        with torch._C._DisableAutocast():
            _check_launcher(launcher, specs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton needs a C compiler and a writable cache, among other things.
        warnings.warn(f"the spectral norm's Triton kernel failed its trial, so PyTorch runs: {error}", stacklevel=2)
        return None
    return launcher


@torch.no_grad()
def _check_launcher(launcher: "Launcher", specs: tuple[OperandSpec, ...]) -> None:
    """Raise unless the kernel's results on random operands match those of the host."""
    generator = torch.Generator().manual_seed(0)
    operands, grads = (
        [torch.randn(shape, generator=generator, dtype=dtype, device="cpu") for shape, dtype, _ in specs]
        for _ in range(2)
    )
    device_operands, device_grads = ([each.to(launcher.device) for each in tensors] for tensors in (operands, grads))
    results, saved = launcher.run_forward(device_operands, reuse_counters=False)
    operand_grads = launcher.run_backward(device_operands, device_grads, saved, reuse_counters=False)
    for index, (_, dtype, setting) in enumerate(specs):
        operand, grad = operands[index].float(), grads[index].float()
        if isinstance(setting, NormSpec):
            # The kernel's own peak, since two nearly equal peaks have the same norm but different gradients.
            peak = Peak(*[tensor.cpu() for tensor in launcher.get_peak(saved, index)])
            norm = find_peak(operand, setting).norm
            pairs = [
                (results[index], divide(operand, norm)),
                (operand_grads[index], compute_weight_grad(grad, operand, peak, setting)),
                # The norm is homogeneous, so it is the inner product of its gradient and the weight.
                ((peak.gradient * operand.flatten()).view(len(norm), -1).sum(1), norm),
            ]
        else:
            step_size = setting * operand.sigmoid()
            pairs = [(results[index], step_size), (operand_grads[index], grad * step_size * (1 - operand.sigmoid()))]
        errors = [float((actual.cpu() - expected).norm() / expected.norm().clamp_min(1)) for actual, expected in pairs]
        if not all(error <= 1e-3 + 2 * torch.finfo(dtype).eps for error in errors):
            raise ArithmeticError(f"the errors of its result and gradients are {errors} for {specs[index]}")


@functools.cache
def _get_plan(shape: Shape, spec: NormSpec) -> SearchPlan:
    return create_plan(shape, Frequencies(shape, spec))


@functools.cache
def _import_kernels(name: str) -> ModuleType | None:
    """On first use, since Triton is slow to import."""
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None


@torch.library.custom_op("lobcod::find_spectral_peak", mutates_args=())
def find_peak_op(weight: Tensor, stride: list[int], oversampling: int) -> tuple[Tensor, Tensor, Tensor]:
    with torch._C._DisableAutocast():
        return find_peak(weight, NormSpec(tuple(stride), oversampling))


@find_peak_op.register_fake
def _(weight: Tensor, stride: list[int], oversampling: int) -> tuple[Tensor, ...]:
    stack = weight.shape[: -2 - len(stride)].numel()
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return tuple(weight.new_empty(shape, dtype=dtype) for shape in ((stack,), weight.shape, (stack, 2)))


@find_peak_op.register_vmap
def _(info: Any, batch_axes: tuple[Any, ...], weight: Tensor, stride: list[int], oversampling: int) -> tuple[Any, Any]:
    norm, gradient, frequency = find_peak_op(weight.movedim(batch_axes[0], 0), stride, oversampling)
    return (norm.view(info.batch_size, -1), gradient, frequency.view(info.batch_size, -1, 2)), (0, 0, 0)
