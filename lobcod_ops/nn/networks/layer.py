"""One layer of a network, with the fused functions on what it has learned."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lobcod_ops import functional
from lobcod_ops.nn.dictionary import Dictionary
from lobcod_ops.nn.normalized import apply_constraints


class Layer(NamedTuple):
    """A layer's values for one call of the network, so that its atoms are normalised once for all sweeps."""

    atoms: Tensor
    threshold: Tensor | float
    step_size: Tensor | float
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    shrink: str
    backend: str

    def step(
        self, x: Tensor | None, code: Tensor | None, base: Tensor | None = None, size: Sequence[int] | None = None
    ) -> Tensor:
        return functional.step(
            x, code, self.atoms, self.threshold, self.step_size, base=base, size=size,
            stride=self.stride, padding=self.padding, shrink=self.shrink, backend=self.backend,
        )  # fmt: skip

    def encode(self, x: Tensor, iterations: int) -> Tensor:
        return functional.encode(
            x, self.atoms, self.threshold, self.step_size, iterations=iterations,
            stride=self.stride, padding=self.padding, shrink=self.shrink, backend=self.backend,
        )  # fmt: skip

    def synthesize(self, code: Tensor, like: Tensor) -> Tensor:
        return functional.synthesize(
            code, self.atoms, self.size_of(like), stride=self.stride, padding=self.padding, backend=self.backend
        )

    def channels_last(self, signal: Tensor) -> Tensor:
        """For a signal that many steps read, each of which would transpose it again."""
        channels = -1 - len(self.stride)
        return signal.movedim(channels, -1).contiguous().movedim(-1, channels)

    def size_of(self, signal: Tensor) -> Sequence[int]:
        return signal.shape[-len(self.stride) :]


def create_layers(dictionaries: Sequence[Dictionary], shrink: str, backend: str) -> list[Layer]:
    values = apply_constraints([constraint for learned in dictionaries for constraint in learned._list_constraints()])
    return [
        Layer(atoms, learned.threshold, step_size, learned.stride, learned.padding, shrink, backend)
        for learned, atoms, step_size in zip(dictionaries, values[::2], values[1::2], strict=True)
    ]


def encode_in_turn(x: Tensor, layers: Sequence[Layer], iterations: int = 0) -> list[Tensor]:
    """Each layer's code of the code before. With no iterations this is a CNN, from which every network starts."""
    codes = [x]
    for layer in layers:
        codes.append(layer.encode(codes[-1], iterations))
    return codes[1:]


def resynthesize(deepest: Tensor, codes: Sequence[Tensor], layers: Sequence[Layer]) -> list[Tensor]:
    """The codes that `deepest` stands for, ending with itself. They take the sizes of `codes`."""
    found = [deepest]
    for j in range(len(layers) - 1, 0, -1):
        found.insert(0, layers[j].synthesize(found[0], like=codes[j - 1]))
    return found
