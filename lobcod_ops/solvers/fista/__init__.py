"""FISTA with restart and an adaptive step size, for every device and dtype.

`driver` checks convergence on the host, between runs of iterations. `iteration` and `dual_bound` are the mathematics,
and `runners` runs them on a device. `fused_iteration` launches the Triton kernels of `kernels`, and `thin_layer`
those of `thin_kernels`.
"""

from lobcod_ops.solvers.fista.driver import pursue

__all__ = ["pursue"]
