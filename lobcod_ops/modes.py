"""Detects the PyTorch modes under which a call cannot go straight to the kernels."""

import torch

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_dispatch_mode_active() -> bool:
    """Whether a tracer or another mode observes operators. A kernel's writes through pointers are invisible to it."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def is_counting_flops() -> bool:
    """Registering a formula with `FlopCounterMode` would import Triton, so it is shown PyTorch's operators instead."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def is_transform_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active, which only PyTorch's operators support."""
    return bool(torch._C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0
