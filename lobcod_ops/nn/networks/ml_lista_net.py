"""ML-LISTA (Sulam, Aberdam, Beck and Elad, TPAMI 2019)."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from lobcod_ops.nn.dictionary import Dictionary
from lobcod_ops.nn.networks.layer import Layer, encode_in_turn, resynthesize
from lobcod_ops.nn.networks.ml_ista_net import MLISTANet


class ListaDictionary(Dictionary):
    """A `Dictionary` with a second set of atoms, through which the code inhibits itself.

    Attributes:
        weight: The paper's B, which reads the signal.
        inhibition: The paper's W, as learned. It starts equal to B, which makes the step an ISTA step.
    """

    _norm_of = ("weight", "norm"), ("inhibition", "inhibition_norm")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.inhibition = nn.Parameter(self.weight.detach().clone())
        self.inhibition_norm = copy.deepcopy(self.norm)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if hasattr(self, "inhibition"):  # Not yet while `Dictionary` is being constructed.
            self.inhibition.copy_(self.weight)

    def inhibition_atoms(self) -> Tensor:
        """The W that the steps use."""
        norm = self.inhibition_norm
        return self.inhibition if norm is None else norm.normalize(self.inhibition)


class MLLISTANet(MLISTANet):
    """ML-ISTA with untied steps: `code ← shrink(code + step_size · (conv(x, B) − conv(convT(code, W), W)))`."""

    _dictionary = ListaDictionary

    def _encode(self, x: Tensor, layers: Sequence[Layer]) -> list[Tensor]:
        codes = encode_in_turn(x, layers)
        if self.iterations == 0:
            return codes
        readers = [layer._replace(threshold=0.0, shrink="none") for layer in layers]
        inhibitors = [
            layer._replace(atoms=cast(ListaDictionary, learned).inhibition_atoms())
            for layer, learned in zip(layers, self.layers, strict=True)
        ]
        first_reading = readers[0].step(x, None)  # The one signal that no sweep changes.
        for _ in range(self.iterations):
            starts = resynthesize(codes[-1], codes, layers)
            for j, start in enumerate(starts):
                signal = codes[j - 1] if j else x
                base = readers[j].step(signal, None, base=start) if j else start + first_reading
                codes[j] = inhibitors[j].step(None, start, base=base, size=layers[j].size_of(signal))
        return codes
