"""What one layer of sparse coding learns."""

import math
from numbers import Real

import torch
from torch import Tensor, nn

from lobcod_ops.geometry import Extent
from lobcod_ops.nn.arguments import check_counts, extent_of
from lobcod_ops.nn.normalized import Constraint, Normalized, compute_step_size
from lobcod_ops.nn.spectral_norm import SpectralNorm, initialize_atoms

# A step diverges from 2 on. The margin is for the norm, which a grid of frequencies underestimates.
MAX_STEP_SIZE = 1.8


class Dictionary(Normalized):
    """A layer's atoms, thresholds and step size, kept where its steps converge.

    Attributes:
        weight: The atoms as learned. The steps use `atoms()`.
        threshold: One for each atom.
    """

    def __init__(
        self,
        channels: int,
        atoms: int,
        kernel_size: Extent,
        stride: Extent = 1,
        padding: Extent = 0,
        *,
        axes: int = 2,
        threshold: float = 0.0,
        normalize: bool = True,
        learn_step_size: bool = True,
        max_step_size: float = MAX_STEP_SIZE,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if axes not in (1, 2):
            raise ValueError(f"axes is {axes!r}; expected 1 or 2")
        check_counts(channels=channels, atoms=atoms)
        self.kernel_size = extent_of(kernel_size, axes, "kernel_size", least=1)
        self.stride = extent_of(stride, axes, "stride", least=1)
        self.padding = extent_of(padding, axes, "padding", least=0)
        if not isinstance(threshold, float | Real):
            raise TypeError(f"threshold is {threshold!r}; expected a number")
        self.initial_threshold, self.max_step_size = threshold, max_step_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(atoms, channels, *self.kernel_size)
        self.threshold = parameter(atoms)
        self.step_logit = parameter(1) if learn_step_size else None
        self.norm = SpectralNorm(self.stride) if normalize else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Random atoms of spectral norm 1 and a step size of 1, so that even without `normalize` it starts stable."""
        initialize_atoms(self.weight, self.stride)
        self.refit_norm()
        self.threshold.fill_(self.initial_threshold)
        if self.step_logit is not None:
            start = min(1.0, 0.9 * self.max_step_size)  # Near the bound, the sigmoid would have no slope.
            self.step_logit.fill_(-math.log(self.max_step_size / start - 1))

    def atoms(self) -> Tensor:
        """The weight that the steps use."""
        return self.weight if self.norm is None else self.norm.normalize(self.weight)

    def step_size(self) -> Tensor | float:
        return 1.0 if self.step_logit is None else compute_step_size(self.step_logit, self.max_step_size)

    def _get_step_storage(self) -> tuple[Tensor | None, float | None]:
        return self.step_logit, self.max_step_size

    def _list_constraints(self) -> list[Constraint]:
        """For `atoms()` and `step_size()`."""
        if not self._has_methods_of(Dictionary, "atoms", "step_size"):
            return [(self.atoms(), None), (self.step_size(), None)]
        logit = self.step_logit
        return [(self.weight, self.norm), (1.0, None) if logit is None else (logit, self.max_step_size)]

    def extra_repr(self) -> str:
        atoms, channels = self.weight.shape[:2]
        return f"{channels}, {atoms}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
