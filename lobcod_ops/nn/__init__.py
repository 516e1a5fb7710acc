"""Layers and networks: the functions of `lobcod_ops` with their learned parameters."""

from lobcod_ops.nn.dictionary import Dictionary
from lobcod_ops.nn.networks import LayeredBPNet, MLFISTANet, MLISTANet, MLLISTANet, MLLoBCoDNet
from lobcod_ops.nn.sparse_coding import SparseCoding1d, SparseCoding2d

__all__ = [
    "Dictionary",
    "LayeredBPNet",
    "MLFISTANet",
    "MLISTANet",
    "MLLISTANet",
    "MLLoBCoDNet",
    "SparseCoding1d",
    "SparseCoding2d",
]
