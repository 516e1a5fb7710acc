"""Adam, and Muon (Jordan et al., 2024), which learns more from each batch."""

from typing import Any

import torch
from torch import Tensor, nn

from sed.models import Detector
from sed.recipes import Training

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Five rounds of this odd quintic take singular values to near 1.
_ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to the size of Adam's, so that one rate serves both.
_MAX_BATCHED_SHAPE = (128, 1024)  # Beyond it, padding the other matrices would cost more than the launches.


def optimizers_for(detector: Detector, settings: Training) -> list[torch.optim.Optimizer]:
    """Only the hidden layers' weights decay or take Muon."""
    hidden: list[nn.Parameter] = []
    thresholds: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in detector.named_parameters():
        is_hidden = parameter.dim() > 1 and "weight" in name and not name.startswith("head.")
        (hidden if is_hidden else thresholds if name.endswith(".threshold") else others).append(parameter)
    groups: list[dict[str, Any]] = [{"params": others}, {"params": thresholds, "share": settings.threshold_rate}]
    return [
        Muon(hidden, settings.learning_rate, settings.weight_decay)
        if settings.optimizer == "muon"
        else torch.optim.AdamW(hidden, settings.learning_rate, weight_decay=settings.weight_decay, fused=True),
        torch.optim.Adam(groups, settings.learning_rate, fused=True),
    ]


def set_rate(optimizer: torch.optim.Optimizer, rate: Tensor | float) -> None:
    """A CUDA graph needs `rate` as a tensor on the GPU."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group["share"] if "share" in group else rate
        # Fused Adam is always capturable, but raises or warns unless this flag matches.
        group["capturable"] = isinstance(rate, Tensor) and rate.is_cuda and torch.cuda.is_current_stream_capturing()


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum. torch's own takes no atoms, and its bfloat16 is slow on many CPUs."""

    def __init__(self, parameters: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parameters = group["params"]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta, grads = [self.state[p]["momentum"] for p in parameters], [p.grad for p in parameters]
        torch._foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        matrices = [update.flatten(1) for update in torch._foreach_lerp(grads, momenta, _MOMENTUM)]
        scales = [max(matrix.shape) ** 0.5 for matrix in matrices]
        rate = group["lr"] * _ADAM_UPDATE_RMS
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        if parameters[0].is_cpu and not isinstance(rate, Tensor):
            for parameter, matrix, scale in zip(parameters, matrices, scales, strict=True):
                parameter.sub_(_orthogonalized(matrix).reshape_as(parameter), alpha=rate * scale)
            return
        directions = [d.reshape_as(p) for d, p in zip(orthogonalize_in_batch(matrices), parameters, strict=True)]
        torch._foreach_mul_(directions, scales)
        torch._foreach_mul_(directions, rate)
        torch._foreach_sub_(parameters, directions)


def orthogonalize_in_batch(matrices: list[Tensor]) -> list[Tensor]:
    """Small matrices share their launches. They are padded with zeros, which leave the iteration unchanged."""

    def transpose_if_tall(matrix: Tensor, original: Tensor) -> Tensor:
        return matrix.T if original.shape[0] > original.shape[1] else matrix

    small = {
        index: transpose_if_tall(matrix, matrix)
        for index, matrix in enumerate(matrices)
        if min(matrix.shape) <= _MAX_BATCHED_SHAPE[0] and max(matrix.shape) <= _MAX_BATCHED_SHAPE[1]
    }
    results = {}
    if small:
        batch = matrices[0].new_zeros(len(small), *(max(m.shape[axis] for m in small.values()) for axis in (0, 1)))
        for padded, matrix in zip(batch, small.values(), strict=True):
            padded[: matrix.shape[0], : matrix.shape[1]] = matrix
        for padded, (index, matrix) in zip(_orthogonalized(batch), small.items(), strict=True):
            results[index] = transpose_if_tall(padded[: matrix.shape[0], : matrix.shape[1]], matrices[index])
    return [(results[i] if i in results else _orthogonalized(m)).contiguous() for i, m in enumerate(matrices)]


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Of a matrix, or of each in a batch."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return _orthogonalized(matrix.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    add_product = torch.addmm if matrix.dim() == 2 else torch.baddbmm
    matrix = matrix / (torch.linalg.matrix_norm(matrix, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.mT
        matrix = add_product(matrix, add_product(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
