"""The Triton back end: every primitive is a matrix product on tensor cores, with its epilogue fused in."""

from lobcod_ops.backends.triton.primitives import TritonKernels

__all__ = ["TritonKernels"]
