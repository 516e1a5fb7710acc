"""What a program is made of. A node reads values by name, and makes the one named `out` on the kernels of `layer`."""

from typing import NamedTuple


class Step(NamedTuple):
    out: str
    layer: int
    x: str | None
    code: str | None
    base: str | None
    mask: str | None
    weight: str
    synthesis: str
    threshold: str
    step_size: str
    residual: str | None
    """The name under which the residual is saved, or None if the backward works it out again."""

    @property
    def reads(self) -> tuple[str | None, ...]:
        return self.x, self.code, self.base, self.mask, self.weight, self.synthesis, self.threshold, self.step_size


class Blend(NamedTuple):
    """`(1 - beta) * x + beta * convT(code, weight)`."""

    out: str
    layer: int
    x: str | None
    code: str
    weight: str

    @property
    def reads(self) -> tuple[str | None, ...]:
        return self.x, self.code, self.weight


class Extrapolation(NamedTuple):
    """`code + momentum * (code - previous)`."""

    out: str
    layer: int
    code: str
    previous: str
    momentum: float

    @property
    def reads(self) -> tuple[str | None, ...]:
        return self.code, self.previous

    @property
    def terms(self) -> tuple[tuple[float, str], ...]:
        return (1 + self.momentum, self.code), (-self.momentum, self.previous)


Node = Step | Blend | Extrapolation
