"""The parameters and the calls of one layer of unfolded sparse coding, on any number of axes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lobcod_ops import backends, reference
from lobcod_ops.functional import encode, synthesize
from lobcod_ops.geometry import Extent, Stack, check_broadcasts, check_equal, per_axis
from lobcod_ops.nn.arguments import (
    Setting,
    both_paddings,
    check_choice,
    check_counts,
    check_plain,
    extent_of,
    setting_of,
)
from lobcod_ops.nn.dictionary import MAX_STEP_SIZE
from lobcod_ops.nn.memory_format import in_format_of
from lobcod_ops.nn.normalized import Constraint, Normalized, apply_constraints, compute_step_size, compute_stored_step
from lobcod_ops.nn.sharing import Source
from lobcod_ops.nn.spectral_norm import SpectralNorm, initialize_atoms

DEFAULT_ITERATIONS = 3


class CodingLayer(Normalized):
    """`iterations + 1` steps of `code = shrink(code + step_size * conv(x - convT(code)))`. See `lobcod_ops.encode`.

    The positional arguments are those of a convolution, `out_channels` being the number of atoms. `dilation`,
    `groups`, `bias` and `padding_mode` must keep their defaults. `threshold`, `threshold_slope` and `step_size` may
    each be a list, which gives each step a value of its own.

    Args:
        iterations: The steps that follow the first. With none, the layer is a convolution and a shrink.
        shrink: "soft", "relu", "soft_split" or "none".
        threshold: A number, which starts each atom's own threshold, or a tensor of one value or one for each atom.
        threshold_slope: Likewise. With it, a sample's thresholds are `threshold + noise_level * threshold_slope`.
        step_size: By default 1, or 0.9 where momentum bounds it by 1.
        learn_threshold: Otherwise the thresholds and their slopes are buffers.
        learn_step_size: Likewise.
        shared: All steps use the same weights. Otherwise `weight` and `synthesis` are stacks, with one for each step.
        tied: The steps synthesise with `weight`. Otherwise they have `synthesis` for that.
        own_decoder: `decode` uses the weight `decoder`. Otherwise it uses the last step's synthesis.
        momentum: Take the steps of FISTA, not ISTA.
        normalize: Divide the steps' weights by their spectral norms and bound a learned step size, which keeps the
            steps convergent.
        backend: "auto", "reference", "cpu", "triton" or "cuda".
    """

    _norm_of = ("weight", "norm"), ("synthesis", "synthesis_norm")
    axes: ClassVar[int]
    threshold: Tensor
    threshold_slope: Tensor | None
    step: Tensor  # The step size, where `max_step_size` is None.
    step_logit: Tensor  # Of its share of `max_step_size`, otherwise.
    _sources: dict[str, Source | list[Source]] | None = None
    """Only a port has any: where its steps find a value that the original shares between some steps or roles."""
    _bias_rows: list[int | None] | None = None
    """Only a port of convolutions with a bias has any: each one's row of `bias`, or None if it has no bias."""
    bias: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Extent | str = 0,
        dilation: Extent = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        iterations: int = DEFAULT_ITERATIONS,
        shrink: str = "soft",
        threshold: Setting = 0.01,
        threshold_slope: Setting | None = None,
        step_size: Setting | None = None,
        learn_threshold: bool = True,
        learn_step_size: bool = True,
        shared: bool = True,
        tied: bool = True,
        own_decoder: bool = False,
        momentum: bool = False,
        normalize: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, out_channels=out_channels)
        check_counts(0, iterations=iterations)
        check_plain(self.axes, dilation, groups, padding_mode)
        check_choice("shrink", shrink, reference.SHRINKS)
        check_choice("backend", backend, backends.NAMES)
        if bias:
            raise ValueError("bias is True; expected False, since the threshold takes the place of a bias")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = extent_of(kernel_size, self.axes, "kernel_size", least=1)
        self.stride = extent_of(stride, self.axes, "stride", least=1)
        self._padding, after = both_paddings(padding, self.kernel_size, self.stride)
        # What "same" adds after the signal only, for an even kernel. The signal is widened by it, under a mask.
        self._overhang = tuple(end - start for start, end in zip(self._padding, after, strict=True))
        self.padding = padding if isinstance(padding, str) else self._padding
        self.output_padding = (0,) * self.axes
        self.iterations, self.shrink, self.momentum, self.backend = iterations, shrink, momentum, backend
        self.max_step_size = (1.0 if momentum else MAX_STEP_SIZE) if normalize and learn_step_size else None

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        steps, shape = iterations + 1, (out_channels, in_channels, *self.kernel_size)
        self.weight = nn.Parameter(empty(*shape) if shared else empty(steps, *shape))
        self.synthesis = None if tied else nn.Parameter(empty(*self.weight.shape))
        self.decoder = nn.Parameter(empty(*shape)) if own_decoder else None
        self.norm = SpectralNorm(self.stride) if normalize else None
        self.synthesis_norm = SpectralNorm(self.stride) if normalize and not tied else None

        self._starts = {"threshold": setting_of(threshold, "threshold", steps, out_channels)}
        if threshold_slope is None:
            self.threshold_slope = None
        else:
            self._starts["threshold_slope"] = setting_of(threshold_slope, "threshold_slope", steps, out_channels)
        self._starts |= _stored_step(step_size, steps, self.max_step_size)
        for name, start in self._starts.items():
            if learn_step_size if name.startswith("step") else learn_threshold:
                self.register_parameter(name, nn.Parameter(empty(*start.shape or [1])))
            else:
                self.register_buffer(name, empty(*start.shape))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """All weights start as the same random atoms of spectral norm 1, so that the layer starts as ISTA."""
        if self.weight.is_meta:
            return
        atoms = self.weight.new_empty(self.weight.shape[-2 - self.axes :])
        initialize_atoms(atoms, self.stride)
        for weight in self.weight, self.synthesis:
            if weight is not None:
                weight.copy_(atoms)
        if self.decoder is not None:
            self.decoder.copy_(atoms if self.decoder.shape == atoms.shape else atoms[:, :1])
        self.refit_norm()
        self._reset_settings()

    @torch.no_grad()
    def _reset_settings(self) -> None:
        for name, start in self._starts.items():
            getattr(self, name).copy_(start)

    def atoms(self) -> Tensor:
        """The weight that the steps analyse with."""
        weight: Tensor = self._gather("weight")
        return weight if self.norm is None else self.norm.normalize(weight)

    def synthesis_atoms(self) -> Tensor:
        """The weight that the steps synthesise with."""
        synthesis: Tensor | None = self._gather("synthesis")
        if synthesis is None:
            return self.atoms()
        return synthesis if self.synthesis_norm is None else self.synthesis_norm.normalize(synthesis)

    def step_size(self) -> Tensor:
        if self.max_step_size is not None:
            return compute_step_size(self.step_logit, self.max_step_size)
        step: Tensor = self._gather("step")
        return step.squeeze(0) if step.shape == (1,) else step

    def _get_step_storage(self) -> tuple[Tensor | None, float | None]:
        return self.step if self.max_step_size is None else self.step_logit, self.max_step_size

    def _gather(self, name: str) -> Any:
        """The attribute `name`, with any shared entries in the steps that use them."""
        if self._sources is None or name not in self._sources:
            return getattr(self, name)

        def get_entry(owner: str, row: int | None) -> Any:
            return getattr(self, owner) if row is None else getattr(self, owner)[row]

        sources = self._sources[name]
        return torch.stack([get_entry(*each) for each in sources]) if isinstance(sources, list) else get_entry(*sources)

    def _gather_bias(self, rows: list[int | None]) -> Tensor:
        """(atoms,), or (steps, atoms) for a list of convolutions."""
        if len(rows) == len(self.bias):
            return self.bias.squeeze(0)
        return torch.stack([torch.zeros_like(self.bias[0]) if row is None else self.bias[row] for row in rows])

    def _list_constraints(self) -> list[Constraint]:
        """For `atoms()`, `step_size()` and, in an untied layer, `synthesis_atoms()`."""
        synthesis = self._gather("synthesis")
        if not self._has_methods_of(CodingLayer, "atoms", "step_size", "synthesis_atoms"):
            values = [self.atoms(), self.step_size()] + ([] if synthesis is None else [self.synthesis_atoms()])
            return [(value, None) for value in values]
        step = self.step_size() if self.max_step_size is None else self.step_logit
        constraints: list[Constraint] = [(self._gather("weight"), self.norm), (step, self.max_step_size)]
        return constraints if synthesis is None else [*constraints, (synthesis, self.synthesis_norm)]

    def forward(
        self,
        x: Tensor,
        code: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        noise_level: Tensor | float | None = None,
        threshold: Setting | None = None,
    ) -> Tensor:
        """The code of `x`, in its memory format.

        Args:
            x: The signal, with or without a batch axis.
            code: Where the steps start, by default zero.
            mask: Multiplies the residual, to which it broadcasts.
            noise_level: One number, or one for each sample. Only for a layer with a `threshold_slope`.
            threshold: Replaces the layer's thresholds for this call. Anything that `lobcod_ops.encode` takes.
        """
        return in_format_of(x, self._encode(x, code, mask, noise_level, threshold)[0])

    def decode(self, code: Tensor, size: Extent | None = None) -> Tensor:
        """The signal that a code stands for. Its `size` is by default the one that a `ConvTranspose` gives."""
        return in_format_of(code, self._decode(code, size, None))

    def reconstruct(
        self,
        x: Tensor,
        code: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        noise_level: Tensor | float | None = None,
        threshold: Setting | None = None,
    ) -> Tensor:
        """`decode(forward(...))` at the size of `x`, but faster, since the code keeps the layout of the kernels."""
        code, synthesis = self._encode(x, code, mask, noise_level, threshold)
        return in_format_of(x, self._decode(code, x.shape[-self.axes :], synthesis))

    def _encode(
        self,
        x: Tensor,
        code: Tensor | None,
        mask: Tensor | None,
        noise_level: Tensor | float | None,
        threshold: Setting | Stack | None,
    ) -> tuple[Tensor, Tensor]:
        """The code, channels-last, and the atoms that it was synthesised with."""
        self._check_shape(x, "x", self.in_channels)
        if threshold is None:
            threshold = self._thresholds(x, noise_level)
        elif noise_level is not None:
            raise ValueError("threshold and noise_level are both given; expected at most one of them")
        if any(self._overhang):
            x, mask = self._widened(x, mask)
        atoms, step_size, *untied = apply_constraints(self._list_constraints())
        weight_axes, synthesis = self.axes + 2, untied[0] if untied else None
        code = encode(
            x,
            _by_step(atoms, weight_axes),
            threshold,
            _by_step(step_size, 0),
            iterations=self.iterations,
            stride=self.stride,
            padding=self._padding,
            shrink=self.shrink,
            synthesis=None if synthesis is None else _by_step(synthesis, weight_axes),
            mask=mask,
            code=code,
            momentum=self.momentum,
            backend=self.backend,
        )
        return code, atoms if synthesis is None else synthesis

    def _decode(self, code: Tensor, size: Extent | None, synthesis: Tensor | None) -> Tensor:
        self._check_shape(code, "code", self.out_channels)
        weight: Tensor | None = self._gather("decoder")
        if weight is None:
            weight = self.synthesis_atoms() if synthesis is None else synthesis
            weight = weight[-1] if weight.dim() > self.axes + 2 else weight
        if any(self._overhang):
            if size is not None:
                check_equal(per_axis(size, self.axes, "size"), tuple(code.shape[-self.axes :]), "size")
            signal = synthesize(code, weight, padding=self._padding, backend=self.backend)
            return F.pad(signal, [n for overhang in reversed(self._overhang) for n in (0, -overhang)])
        if size is None and any(self.output_padding):
            axes = code.shape[-self.axes :], self.stride, self.kernel_size, self._padding, self.output_padding
            size = [(n - 1) * s + k - 2 * p + extra for n, s, k, p, extra in zip(*axes, strict=True)]
        return synthesize(code, weight, size, stride=self.stride, padding=self._padding, backend=self.backend)

    def _check_shape(self, tensor: Tensor, name: str, channels: int) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if tensor.dim() - self.axes not in (1, 2) or tensor.shape[-1 - self.axes] != channels:
            axes = f"{channels}, {'length' if self.axes == 1 else 'height, width'}"
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (batch, {axes}) or ({axes})")

    def _thresholds(self, x: Tensor, noise_level: Tensor | float | None) -> Tensor | Stack:
        threshold, slope = self._gather("threshold"), self._gather("threshold_slope")
        if self._bias_rows is not None:  # `relu(v + step_size * bias - threshold)`.
            threshold = threshold - self.step_size().unsqueeze(-1) * self._gather_bias(self._bias_rows)
        if slope is None:
            if noise_level is not None:
                raise ValueError("noise_level is given; expected none, since the layer has no threshold_slope")
            return _by_step(threshold, 1)
        if noise_level is None:
            raise ValueError("noise_level is None; expected one, since the layer has a threshold_slope")
        if isinstance(noise_level, float | int):
            return _by_step(threshold + noise_level * slope, 1)
        if not isinstance(noise_level, Tensor):
            noise_level = torch.as_tensor(noise_level, dtype=slope.dtype, device=slope.device)
        batch = x.shape[0] if x.dim() == self.axes + 2 else 1
        if noise_level.numel() == 1:
            return _by_step(threshold + noise_level.reshape(()) * slope, 1)
        if noise_level.numel() != batch or noise_level.shape[0] != batch:
            shape = tuple(noise_level.shape)
            raise ValueError(f"noise_level has shape {shape}; expected one value, or one for each of {batch} samples")
        thresholds = torch.addcmul(threshold.unsqueeze(-2), noise_level.reshape(batch, 1), slope.unsqueeze(-2))
        return _by_step(thresholds.reshape(*thresholds.shape, *[1] * self.axes), self.axes + 2)

    def _widened(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        inside = x.new_ones(x.shape[-self.axes :])
        if mask is not None:
            check_broadcasts(tuple(mask.shape), tuple(x.shape), "mask")
            inside = inside * mask
        zeros = [n for overhang in reversed(self._overhang) for n in (0, overhang)]
        return F.pad(x, zeros), F.pad(inside, zeros)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to(memory_format=torch.channels_last)` refuses five axes, so it is shown a stack as one long weight."""

        def convert(tensor: Tensor) -> Tensor:
            if tensor.dim() < 5:
                return fn(tensor)
            weight = tensor.flatten(0, 1)
            converted = fn(weight)
            return tensor if converted is weight else converted.view(tensor.shape)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        geometry = f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding!r}"
        unusual = {
            "shared=False": self.weight.dim() > self.axes + 2,
            "tied=False": self.synthesis is not None,
            "own_decoder=True": self.decoder is not None,
            "momentum=True": self.momentum,
            "normalize=False": self.norm is None,
            f"backend={self.backend!r}": self.backend != "auto",
        }
        usual = f"{self.in_channels}, {self.out_channels}, {geometry}, iterations={self.iterations}"
        return ", ".join([usual, f"shrink={self.shrink!r}", *(text for text, holds in unusual.items() if holds)])


def _by_step(value: Tensor, axes: int) -> Tensor | Stack:
    """A tensor of this many axes serves all steps, and a stack of them has one for each."""
    return Stack(value) if value.dim() > axes else value


def _stored_step(step_size: Setting | None, steps: int, bound: float | None) -> dict[str, Tensor]:
    if step_size is None:
        step_size = 0.9 if bound == 1 else 1.0
    return {
        "step" if bound is None else "step_logit": compute_stored_step(setting_of(step_size, "step_size", steps), bound)
    }
