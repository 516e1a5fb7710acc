"""A detector is a front end, an encoder, a bidirectional GRU and the attention head."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lobcod_ops.nn import MLLoBCoDNet
from sed.models.attention import AttentionHead, Prediction
from sed.models.encoders import CnnEncoder, Encoder, FusedEncoder, SparseEncoder
from sed.models.front_end import FrontEnd
from sed.models.gru import BidirectionalGRU
from sed.recipes import Recipe


class System(NamedTuple):
    encoder: Callable[[int, Recipe], Encoder]
    mean_teacher: bool = False
    tagger: str | None = None  # The system of a first pass, whose tags this one learns at every frame.


_ENCODERS: dict[str, Callable[[int, Recipe], Encoder]] = {
    "mrnn-att": SparseEncoder,
    "mcrnn-att": FusedEncoder,
    "crnn-att": CnnEncoder,
    "gcrnn-att": functools.partial(CnnEncoder, gated=True),
}
SYSTEMS = {
    name + suffix: System(encoder, mean_teacher=bool(suffix))
    for name, encoder in _ENCODERS.items()
    for suffix in ("", "-mt")
} | {"baseline": System(CnnEncoder, tagger="crnn-att")}


class Detector(nn.Module):
    def __init__(self, system: System, recipe: Recipe, classes: int) -> None:
        super().__init__()
        head = recipe.head
        width = 2 * head.gru_units
        self.front_end = FrontEnd(recipe.features)
        self.encoder = system.encoder(self.front_end.channels, recipe)
        self.dropout = nn.Dropout(head.dropout)
        self.gru = BidirectionalGRU(self.encoder.width, head.gru_units, head.gru_layers)
        self.shortcut = nn.Linear(self.encoder.width, width, bias=False) if head.gru_shortcut else None
        self.head = AttentionHead(width, classes, head.attention)

    def forward(self, log_mels: Tensor, noise: float = 0.0) -> Prediction:
        """Predict for (clips, mels, frames) in dB, with Gaussian `noise` on the standardised features."""
        features = self.front_end(log_mels)
        if noise:
            features = features + noise * torch.randn_like(features)
        frames = self.dropout(self.encoder(features))
        context = self.gru(frames)
        if self.shortcut is not None:
            context = context + self.shortcut(frames)
        prediction: Prediction = self.head(context)
        return prediction

    def sparse_networks(self) -> list[MLLoBCoDNet]:
        return [module for module in self.modules() if isinstance(module, MLLoBCoDNet)]


@torch.no_grad()
def predict(ensemble: Sequence[Detector], batches: Iterable[Tensor]) -> Prediction:
    """The mean output of some detectors in eval mode, for all clips of the batches, from and to the CPU."""
    training = [detector for detector in ensemble if detector.training]
    for detector in training:
        detector.eval()
    parts = []
    for batch in batches:
        outputs = [detector(batch.to(detector.front_end.mean)) for detector in ensemble]
        parts.append([torch.stack(field).mean(0).cpu() for field in zip(*outputs, strict=True)])
    for detector in training:
        detector.train()
    return Prediction(*(torch.cat(field) for field in zip(*parts, strict=True)))
