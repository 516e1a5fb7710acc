"""Sparse codes solved to convergence, and dictionaries learned from signals. docs/solvers.md is the manual."""

from lobcod_ops.solvers.learning import LearnedDictionary, learn_dictionary
from lobcod_ops.solvers.pursuit import Solution, ml_solve, solve

__all__ = ["LearnedDictionary", "Solution", "learn_dictionary", "ml_solve", "solve"]
