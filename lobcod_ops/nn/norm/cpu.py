"""The search by the C++ kernel in csrc/cpu/norm."""

import torch
from torch import Tensor

from lobcod_ops._cpu import find_peaks  # type: ignore[import-not-found, unused-ignore]
from lobcod_ops.backends.cpu import instruction_set
from lobcod_ops.layout import in_memory
from lobcod_ops.nn.frequencies import MIN_NORM
from lobcod_ops.nn.norm.plan import SearchPlan
from lobcod_ops.nn.norm.reference import Peak


def find_peak(weight: Tensor, plan: SearchPlan) -> Peak:
    weight = in_memory(weight).float().contiguous()
    peak = Peak(weight.new_empty(plan.stack), weight.new_empty(weight.shape), weight.new_empty(plan.stack, 2))
    addresses = [tensor.data_ptr() for tensor in (weight, *peak)]
    find_peaks(plan, MIN_NORM, addresses, instruction_set(), torch.get_num_threads())
    return peak
