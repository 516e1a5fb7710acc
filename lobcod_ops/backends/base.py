"""What a back end supplies: three primitives, each with its element-wise work fused in.

Signals, codes, an epilogue's terms and a gate's code are 4-D, (batch, channels, height, width), dense and
channels-last, and so is every result. Weights are 4-D with any strides. All of these share one dtype and device.
Results are fresh tensors, and only `step_over` may write to an argument.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lobcod_ops.geometry import Geometry, Shape
from lobcod_ops.tape import Caller

SHRINK_CODES = {"none": 0, "relu": 1, "soft": 2, "soft_split": 3}
MAX_TERMS = 2


class Shrink(NamedTuple):
    kind: str
    threshold: Tensor
    """0-D, or 4-D with any strides and broadcasting to the code. It has `wide_dtype`.

    A 0-D threshold or step size may be on the CPU whatever the device: that is how a plain number arrives.
    """


class Gate(NamedTuple):
    """Multiplies a gradient by the slope of the shrink that made `code`. Its kind is never "none".

    The slope is 1 where `code` is non-zero or NaN, and 2 for "soft_split" where `abs(code) < -2 * threshold`.
    Elsewhere the result is exactly 0, whatever the gradient.
    """

    shrink: Shrink
    code: Tensor
    threshold_grads: list[Tensor] | None
    """If a list, the kernel appends one tensor, (any number of rows, the code's channels) in `wide_dtype`.

    Each column adds up to that channel's sum of `-sign(code) * result` where the slope is 1.
    """
    by_sample: bool = False
    """Whether there is a column for each channel of each sample. Only for kernels that have `sums_by_sample`."""


class Epilogue(NamedTuple):
    """The element-wise work on a product: `finish(gain * step_size * product + sum of factor * term)`.

    `finish` is the mask, the shrink or the gate: at most one is set. Only codes are shrunk.
    """

    gain: float = 1.0
    step_size: Tensor | None = None
    """0-D, in `wide_dtype`."""
    terms: tuple[tuple[float, Tensor], ...] = ()
    """At most `MAX_TERMS` of (factor, term), each term shaped like the result."""
    mask: Tensor | None = None
    """0-D or 4-D with any strides, broadcasting to the signal, with its dtype and device."""
    shrink: Shrink | None = None
    gate: Gate | None = None


class Correlation(ABC):
    """A running sum of `corr`, the weight gradient of a convolution. It may put work off until `total`."""

    @abstractmethod
    def add(self, signal: Tensor, code: Tensor, gain: float) -> None:
        """Add `gain * corr(signal, code)`."""

    @abstractmethod
    def total(self) -> Tensor:
        """The sum, shaped like the weight with any strides, in `wide_dtype`. Called once, after some `add`."""


class QueuedCorrelation(Correlation):
    """Gathers pairs into one launch, since one pair of a small layer cannot fill a GPU."""

    QUEUED_BYTES = 256 << 20
    """Queued tensors cannot be freed, so large ones go at once."""

    def __init__(self, most_pairs: int) -> None:
        self.most_pairs = most_pairs
        self.queue: list[tuple[Tensor, Tensor, float]] = []

    def add(self, signal: Tensor, code: Tensor, gain: float) -> None:
        self.queue.append((signal, code, gain))
        if len(self.queue) == self.most_pairs or len(self.queue) * (signal.nbytes + code.nbytes) >= self.QUEUED_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.queue:
            self.launch(self.queue)
            self.queue = []

    @abstractmethod
    def launch(self, pairs: list[tuple[Tensor, Tensor, float]]) -> None:
        """Add each (signal, code, gain) to the sum."""


class Kernels(ABC):
    """The primitives of one layer.

    An instance lives for one forward or backward pass, in which no tensor changes. So it may keep what it derives
    from a weight, by the weight's `id`. It is used from one thread, with its device current.
    """

    name: ClassVar[str]
    sums_by_sample: ClassVar[bool] = False

    def __init__(self, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> None:
        self.geometry = geometry
        self.dtype = dtype
        self.device = device

    @classmethod
    def through(cls, call: Caller, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> "Kernels":
        """Kernels whose work a tape's `call` records. Here each replay makes an instance, and calls its methods."""
        kernels: Kernels = call(cls, geometry, dtype, device)
        return kernels

    @staticmethod
    def settings() -> Hashable:
        """What the kernels' recording depends on, and may change from one call to the next."""
        return None

    @staticmethod
    @abstractmethod
    def refusal(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
        """Why these kernels cannot run the layer, or None if they can."""

    @abstractmethod
    def analysis(self, signal: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        """The epilogue of `conv(signal, weight)`."""

    @abstractmethod
    def synthesis(self, code: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        """The epilogue of `convT(code, weight)`."""

    @abstractmethod
    def correlation(self) -> Correlation:
        """A new, empty sum."""

    @abstractmethod
    def pointwise(self, epilogue: Epilogue, shape: Shape) -> Tensor:
        """The epilogue of no product. It has a term, and no shrink."""

    def step(
        self, code: Tensor, synthesis: Tensor, to_residual: Epilogue, weight: Tensor, to_code: Epilogue, keep: bool
    ) -> tuple[Tensor, Tensor | None]:
        """A synthesis and the analysis of its result. Returns the new code and, if `keep`, the residual.

        The backward of a step is a step too, with a gate in place of the shrink. `to_residual` has at most one
        term, and neither shrink nor gate. Override this to run it in one pass.
        """
        residual = self.synthesis(code, synthesis, to_residual)
        return self.analysis(residual, weight, to_code), residual if keep else None

    def step_over(self, code: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """`step`, for a code that nothing reads later. The new code may take its memory."""
        return self.step(code, *arguments)

    def empty(self, shape: Shape) -> Tensor:
        """Room for a signal or a code. The tests fill it with NaN, so that an unwritten element shows."""
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=torch.channels_last)


class LoopOperands(NamedTuple):
    """The operands of a whole loop, in float32. The first axis of the parameters is the step, or has length 1.

    A threshold or step size of one element may be on the CPU whatever the device.
    """

    x: Tensor
    """4-D with any strides."""
    weight: Tensor
    threshold: Tensor
    """(steps, batch, atoms), where each axis may have length 1."""
    step_size: Tensor
    synthesis: Tensor | None = None
    code: Tensor | None = None
    """Channels-last."""
    mask: Tensor | None = None


class Choice(NamedTuple):
    kernels: type[Kernels]
    reason: str
    is_final: bool = False
    """Whether a later call with the same layer and settings may take it without asking again."""


def broadcast_strides(tensor: Tensor) -> tuple[int, ...]:
    """The four strides of a threshold or a mask, with 0 where it broadcasts."""
    return tuple([step * (n > 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]) or (0, 0, 0, 0)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, thresholds and step sizes."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def tf32_allowed() -> bool:
    """Whether torch's own float32 convolutions may use TF32 on a GPU just now."""
    # Without cuDNN a convolution is a matrix product, and has that operator's setting.
    cudnn: Any = torch.backends.cudnn
    settings = cudnn.conv if cudnn.enabled else torch.backends.cuda.matmul
    return settings.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def must_be_deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)
