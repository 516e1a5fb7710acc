"""Turns a module's parameters into what its steps use: weights of norm 1 and bounded step sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lobcod_ops.nn.arguments import Setting, setting_of
from lobcod_ops.nn.norm.fused import try_constrain
from lobcod_ops.nn.spectral_norm import SpectralNorm

Constraint = tuple[Any, SpectralNorm | float | None]
"""A weight and its norm, a logit and its step size's bound, or any value and None."""
_MAX_FUSED_OPERANDS = 8
"""Bounds the time that one kernel takes to compile."""
_WEIGHT_NAMES = {"atoms": "weight", "synthesis_atoms": "synthesis", "inhibition_atoms": "inhibition"}


class Normalized(nn.Module):
    _norm_of: tuple[tuple[str, str], ...] = (("weight", "norm"),)
    """The names of each weight and of its norm, which may be None."""

    def refit_norm(self) -> None:
        """Switch a module that was saved by release 0.1.0 to the fine grid of frequencies, which all others use."""
        for module in self.children():
            if isinstance(module, SpectralNorm):
                module.select_grid(is_coarse=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A new weight gets the fine grid, unless the norm, which is loaded next, finds the key of the coarse one."""
        for weight_name, norm_name in self._norm_of:
            if prefix + weight_name in state_dict and (norm := getattr(self, norm_name)) is not None:
                norm.select_grid(is_coarse=False)
        for name in "step", "step_logit":  # Release 0.1.0 stored a learned step size as 0-D, which FSDP rejects.
            is_stored_scalar = getattr(state_dict.get(prefix + name), "shape", None) == ()
            if is_stored_scalar and getattr(self._parameters.get(name), "shape", None) == (1,):
                state_dict[prefix + name] = state_dict[prefix + name].reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        """A value must not hide the method that computes it."""
        is_method = (name == "step_size" or name in _WEIGHT_NAMES) and hasattr(type(self), name)
        if not is_method or (callable(value) and not isinstance(value, nn.ParameterList)):
            super().__setattr__(name, value)
        elif name == "step_size":
            self._assign_step_size(value)
        else:
            raise AttributeError(f"{name} is a method; expected an assignment to {_WEIGHT_NAMES[name]}")

    def _get_step_storage(self) -> tuple[Tensor | None, float | None]:
        """The tensor behind `step_size()`, and the bound if that is a logit."""
        return None, None

    @torch.no_grad()
    def _assign_step_size(self, value: Setting) -> None:
        stored, bound = self._get_step_storage()
        if stored is None:
            raise AttributeError("step_size is fixed at 1; expected a module with learn_step_size=True")
        if isinstance(value, nn.Parameter | nn.ParameterList):
            raise TypeError("step_size is a parameter; expected a number or a tensor, whose value is copied")
        stored.copy_(compute_stored_step(setting_of(value, "step_size", stored.numel()), bound).squeeze(0))

    def _has_methods_of(self, owner: type, *names: str) -> bool:
        """Whether no subclass overrides these methods, so that a fused kernel may replace them."""
        return not torch.compiler.is_compiling() and all(
            getattr(getattr(self, name), "__func__", None) is getattr(owner, name) for name in names
        )

    def _catch_up(self, _incompatible_keys: object = None) -> None:
        """Pickles of release 0.1.0 name this as a hook of `load_state_dict`."""


def compute_step_size(logit: Tensor, bound: float) -> Tensor:
    """0-D, unless each step has its own."""
    return bound * logit.squeeze(0).sigmoid()


def compute_stored_step(step_size: Tensor, bound: float | None) -> Tensor:
    """The inverse of `compute_step_size`, or without a bound the step size itself."""
    if bound is None:
        return step_size
    if not ((step_size > 0) & (step_size < bound)).all():
        raise ValueError(
            f"step_size is {step_size.tolist()}; expected more than 0 and less than {bound}, the bound of a learned "
            "one. With learn_step_size=False or normalize=False it may be anything"
        )
    return (step_size / bound).logit()


def apply_constraints(constraints: Sequence[Constraint]) -> list[Any]:
    values = [value for value, _ in constraints]
    active = [(index, rule) for index, (_, rule) in enumerate(constraints) if rule is not None]
    for start in range(0, len(active), _MAX_FUSED_OPERANDS):
        group = active[start : start + _MAX_FUSED_OPERANDS]
        operands = [values[index] for index, _ in group]
        results = try_constrain(operands, [rule.spec if isinstance(rule, SpectralNorm) else rule for _, rule in group])
        for position, (index, rule) in enumerate(group):
            if results is not None:
                values[index] = results[position]
            elif isinstance(rule, SpectralNorm):
                values[index] = rule.normalize(values[index])
            else:
                values[index] = compute_step_size(values[index], rule)
    return values
