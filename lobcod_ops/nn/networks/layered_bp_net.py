"""Layered basis pursuit, unfolded as by Sulam, Aberdam, Beck and Elad (TPAMI 2019)."""

from collections.abc import Sequence

from torch import Tensor

from lobcod_ops.nn.networks.base import MultiLayerNet
from lobcod_ops.nn.networks.layer import Layer, encode_in_turn


class LayeredBPNet(MultiLayerNet):
    """Takes all the steps of one layer, then those of the next. No code depends on a deeper one."""

    def _encode(self, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
        return encode_in_turn(x, layers, self.iterations)
