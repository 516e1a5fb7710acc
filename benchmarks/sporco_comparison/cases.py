"""The problems. Images and trained atoms come from Set12 and from SPORCO's own package."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sporco.signal import tikhonov_filter
from sporco.util import ExampleImages, convdicts
from torch import Tensor

import lobcod_ops


class Case(NamedTuple):
    x: Tensor
    weight: Tensor
    """For learning, the atoms to start from."""
    lam: float
    learning: str | None = None
    """None for a pursuit, or else "batch" or "stochastic"."""

    def cropped(self) -> "Case":
        """A small piece of the middle, on which many settings can be tried."""
        x, side = self.x, 64 if self.x.dim() == 4 else 4096
        for axis in range(2, x.dim()):
            x = x.narrow(axis, (x.shape[axis] - side) // 2, side)
        return self._replace(x=x.contiguous())

    def objective(self, code: Tensor) -> float:
        residual = self.x - lobcod_ops.synthesize(code, self.weight)
        return float(residual.square().sum() / 2 + self.lam * code.abs().sum())

    def quality(self, weight: Tensor) -> float:
        """The objective that a dictionary allows."""
        return lobcod_ops.solve(self.x, weight, self.lam).objective


def cases(set12: Path) -> dict[str, Case]:
    """`set12` is an .npz file of uint8 images named "01" to "12"."""
    with np.load(set12) as file:
        grey = {name: torch.from_numpy(file[name])[None] / 255 for name in sorted(file)}
    generator = torch.Generator().manual_seed(0)
    random, trained = _create_dictionaries(generator)
    crops = torch.cat([_detail(image)[..., 64:192, 64:192] for image in grey.values()])
    return {
        **{f"cameraman, lam {lam}": Case(_detail(grey["01"]), trained, lam) for lam in (0.01, 0.05, 0.2)},
        **{f"butterfly, random atoms, lam {lam}": Case(_detail(grey["05"]), random, lam) for lam in (0.05, 0.2)},
        "house, unfiltered, random atoms, lam 0.1": Case(grey["02"][None], random, 0.1),
        "Barbara, lam 0.1": Case(_detail(grey["09"]), trained, 0.1),
        **_create_colour_and_1d_cases(generator),
        "batch learning": Case(crops[:4], random, 0.1, "batch"),
        "stochastic learning": Case(crops, random, 0.1, "stochastic"),
    }


def create_gpu_cases() -> dict[str, Case]:
    """Pursuits that need no data but SPORCO's own."""
    barbara, monarch = (
        torch.from_numpy(ExampleImages().image(name, scaled=True, gray=True, idxexp=crop)).float()[None]
        for name, crop in (("barbara.png", np.s_[:512, :512]), ("monarch.png", np.s_[128:384, 256:512]))
    )
    generator = torch.Generator().manual_seed(0)
    random, trained = _create_dictionaries(generator)
    tiles = _detail(barbara).unfold(2, 128, 128).unfold(3, 128, 128).reshape(16, 1, 128, 128)
    return {
        **{f"monarch, lam {lam}": Case(_detail(monarch), trained, lam) for lam in (0.01, 0.05, 0.2)},
        "monarch, random atoms, lam 0.05": Case(_detail(monarch), random, 0.05),
        "Barbara, lam 0.1": Case(_detail(barbara), trained, 0.1),
        "Barbara in 16 tiles, lam 0.1": Case(tiles, trained, 0.1),
        **_create_colour_and_1d_cases(generator),
    }


def _create_dictionaries(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """81 random and 81 trained atoms of 8×8."""
    random = _unit(torch.randn(81, 1, 8, 8, generator=generator))
    return random, _unit(torch.from_numpy(convdicts()["G:8x8x96"]).movedim(2, 0)[:81, None])


def _create_colour_and_1d_cases(generator: torch.Generator) -> dict[str, Case]:
    parrots = ExampleImages().image("kodim23.png", scaled=True, idxexp=np.s_[160:416, 60:316])
    colour = torch.from_numpy(parrots).float().movedim(2, 0)
    trained_rgb = _unit(torch.from_numpy(convdicts()["RGB:8x8x3x64"]).permute(3, 2, 0, 1))
    return {
        "colour, lam 0.05": Case(_detail(colour), trained_rgb, 0.05),
        "1-D, lam 0.1": Case(_ringing(2**17, generator), _gabor_atoms(), 0.1),
    }


def _detail(image: Tensor) -> Tensor:
    """A batch of one image, high-passed as in SPORCO's examples."""
    return torch.from_numpy(tikhonov_filter(image.movedim(0, 2).numpy(), 5, 16)[1]).float().movedim(2, 0)[None]


def _unit(weight: Tensor) -> Tensor:
    return F.normalize(weight.float().flatten(1)).view(weight.shape).contiguous()


def _ringing(length: int, generator: torch.Generator) -> Tensor:
    """Noise through a resonance, swelling and fading."""
    taps = torch.arange(64.0)
    noise = torch.randn(1, 1, length + 63, generator=generator)
    rung = F.conv1d(noise, ((-taps / 12).exp() * (taps / 2).cos()).view(1, 1, -1))
    return rung * (torch.arange(length) / 900).sin().abs() / 10


def _gabor_atoms() -> Tensor:
    angles = torch.outer(torch.logspace(-1, 0.4, 16), torch.arange(64.0))
    return _unit(torch.hann_window(64, periodic=False) * torch.cat([angles.cos(), angles.sin()])[:, None])
