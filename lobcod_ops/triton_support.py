"""Whether the Triton kernels outside the backends can run."""

import functools
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from lobcod_ops.backends.race import check_results

_TOLERANCE = 1e-2
_check_outcomes: dict[Hashable, bool] = {}


@functools.cache
def can_run_triton(device: torch.device) -> bool:
    """Triton is optional, supports compute capability 8.0 and later, and builds its launcher with a C compiler."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception:  # A failed build raises one of several types.
        return False
    return True


def passes_first_use_check(name: str, key: Hashable, compute_results: Callable[[bool], list[Tensor]]) -> bool:
    """Whether `compute_results(True)`, on the kernels, matches `compute_results(False)`. Runs once for each `key`."""
    if (name, key) not in _check_outcomes:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # A check waits for the GPU.
            return False
        expected = compute_results(False)
        try:
            check_results(compute_results(True), expected, _TOLERANCE)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler or a driver may raise any type.
            _check_outcomes[name, key] = False
            warnings.warn(f"lobcod: {name} failed its trial: {error}. PyTorch's operators run instead.", stacklevel=2)
        else:
            _check_outcomes[name, key] = True
    return _check_outcomes[name, key]
