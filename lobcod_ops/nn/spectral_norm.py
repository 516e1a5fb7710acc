"""The spectral norm of a strided convolution, as a function of its weight alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lobcod_ops.dispatch import is_eager
from lobcod_ops.modes import is_transform_active
from lobcod_ops.nn.frequencies import COARSE_OVERSAMPLING, FINE_OVERSAMPLING, Frequencies, NormSpec
from lobcod_ops.nn.norm import reference
from lobcod_ops.nn.norm.division import divide, divide_at_peak
from lobcod_ops.nn.norm.fused import try_constrain
from lobcod_ops.nn.norm.reference import Peak
from lobcod_ops.nn.norm.search import find_peak, find_peak_op

_COARSE_GRID_KEY = "fingerprint"
"""Marks a state dict that was trained on the coarse grid. Those of release 0.1.0 have it, and also a "vector"."""


class _CacheEntry(NamedTuple):
    modes: tuple[Any, ...]
    weight: Tensor
    peak: Peak


class SpectralNorm(nn.Module):
    """The norm on an infinite signal, which bounds the norm at every size and padding.

    A stack of weights, with one more axis in front, gets a norm for each.
    """

    def __init__(self, stride: Sequence[int]) -> None:
        super().__init__()
        self.spec = NormSpec(tuple(stride))
        self._cache: list[_CacheEntry] = []  # In a list, since setting an attribute of a module is slow.

    def forward(self, weight: Tensor) -> Tensor:
        """The norm, as a differentiable tensor of at least float32."""
        peak = Peak(*find_peak_op(weight.detach(), list(self.spec.stride), self.spec.oversampling))
        stack = weight.shape[: -2 - len(self.spec.stride)]
        if is_transform_active() and not torch.compiler.is_compiling():  # `torch.func` may ask for second derivatives.
            with torch._C._DisableAutocast():
                norm = reference.compute_norm(weight, peak.frequency, Frequencies(weight.shape, self.spec))
            return norm.view(stack)
        return peak.norm.view(stack) + (peak.gradient * (weight - weight.detach())).flatten(len(stack)).sum(-1)

    def normalize(self, weight: Tensor) -> Tensor:
        """The weight over its norm."""
        if weight.is_meta or not is_eager(weight):
            return divide(weight, self.forward(weight))
        if (results := try_constrain([weight], [self.spec])) is not None:
            return results[0]
        peak = self._get_peak(weight.detach())
        if weight.requires_grad and torch.is_grad_enabled():
            return divide_at_peak(weight, peak, self.spec)
        return divide(weight, peak.norm)

    def _get_peak(self, weight: Tensor) -> Peak:
        """On a CPU, where a comparison waits for nothing, an unchanged weight is not searched again."""
        modes = self.spec, weight.dtype, weight.device, torch.is_inference_mode_enabled()
        for entry in self._cache:
            if entry.modes == modes and entry.weight.equal(weight):
                return entry.peak
        with torch._C._DisableAutocast():
            peak = find_peak(weight, self.spec)
        self._cache[:] = [_CacheEntry(modes, weight.clone(), peak)] if weight.is_cpu else []
        return peak

    def select_grid(self, is_coarse: bool) -> None:
        self.spec = NormSpec(self.spec.stride, COARSE_OVERSAMPLING if is_coarse else FINE_OVERSAMPLING)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.spec.oversampling == COARSE_OVERSAMPLING:
            destination[prefix + _COARSE_GRID_KEY] = torch.zeros(1, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Weights that were trained on the coarse grid keep it, and so their outputs."""
        state_dict.pop(prefix + "vector", None)
        if state_dict.pop(prefix + _COARSE_GRID_KEY, None) is not None:
            self.select_grid(is_coarse=True)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "spec" not in state:  # A pickle of release 0.1.0.
            spec = NormSpec(state["frequencies"].stride, COARSE_OVERSAMPLING)
            state = vars(SpectralNorm(spec.stride)) | {"training": state["training"], "spec": spec}
        super().__setstate__(state)  # type: ignore[no-untyped-call]


@torch.no_grad()
def initialize_atoms(weight: Tensor, stride: Sequence[int]) -> None:
    """Fill a weight with random atoms of spectral norm 1."""
    # On the host, so that constructing a module compiles no GPU kernel.
    weight.div_(SpectralNorm(stride)(weight.normal_() if weight.is_meta else weight.normal_().cpu()))
