"""Fused kernels for unfolded convolutional sparse coding."""

import contextlib

from lobcod_ops import nn, reference, transforms
from lobcod_ops.backends import native
from lobcod_ops.functional import encode, ml_lobcod, step, synthesize, which_backend
from lobcod_ops.solvers import LearnedDictionary, Solution, learn_dictionary, ml_solve, solve

__all__ = [
    "LearnedDictionary",
    "Solution",
    "encode",
    "learn_dictionary",
    "ml_lobcod",
    "ml_solve",
    "nn",
    "reference",
    "solve",
    "step",
    "synthesize",
    "which_backend",
]

transforms.register_decompositions()

# Loading the extension registers its fork handler, which must precede a fork. The first call reports a failure.
with contextlib.suppress(ImportError):
    native.load("cpu")
