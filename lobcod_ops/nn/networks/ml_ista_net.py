"""ML-ISTA and ML-FISTA (Sulam, Aberdam, Beck and Elad, TPAMI 2019)."""

import math
from collections.abc import Sequence

from torch import Tensor

from lobcod_ops.nn.dictionary import MAX_STEP_SIZE
from lobcod_ops.nn.networks.base import MultiLayerNet
from lobcod_ops.nn.networks.layer import Layer, encode_in_turn, resynthesize
from lobcod_ops.reference import fista_momenta


class MLISTANet(MultiLayerNet):
    """Each sweep re-synthesises the lower codes from the deepest, then steps every layer."""

    @staticmethod
    def _max_step_size(depth: int) -> float:
        """A sweep is one step of the deepest code, whose size is the product of the layers' step sizes."""
        return math.pow(MAX_STEP_SIZE, 1 / depth)

    def _encode(self, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
        codes, x = encode_in_turn(x, layers), layers[0].channels_last(x)
        for _ in range(self.iterations):
            codes = _sweep(x, resynthesize(codes[-1], codes, layers), layers)
        return codes


class MLFISTANet(MultiLayerNet):
    """ML-ISTA with Nesterov's momentum on the deepest code."""

    @staticmethod
    def _max_step_size(depth: int) -> float:
        return 1.0

    def _encode(self, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
        codes, x = encode_in_turn(x, layers), layers[0].channels_last(x)
        previous = codes[-1]
        for momentum in fista_momenta(self.iterations):
            ahead = codes[-1].lerp(previous, -momentum)
            previous = codes[-1]
            codes = _sweep(x, resynthesize(ahead, codes, layers), layers)
        return codes


def _sweep(x: Tensor, starts: Sequence[Tensor], layers: Sequence[Layer]) -> list[Tensor]:
    """One step of every layer, from codes of which each is the synthesis of the next."""
    codes = [layers[0].step(x, starts[0])]
    for j in range(1, len(layers)):
        # The synthesis that this step needs is the start of the layer below, so only the analysis is left.
        codes.append(layers[j].step(codes[-1] - starts[j - 1], None, base=starts[j]))
    return codes
