"""Multi-layer networks, in which each layer explains the code of the one before."""

from lobcod_ops.nn.networks.base import MultiLayerNet
from lobcod_ops.nn.networks.layered_bp_net import LayeredBPNet
from lobcod_ops.nn.networks.ml_ista_net import MLFISTANet, MLISTANet
from lobcod_ops.nn.networks.ml_lista_net import MLLISTANet
from lobcod_ops.nn.networks.ml_lobcod_net import MLLoBCoDNet

__all__ = ["LayeredBPNet", "MLFISTANet", "MLISTANet", "MLLISTANet", "MLLoBCoDNet", "MultiLayerNet"]
