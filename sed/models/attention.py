"""The head that lets clip tags teach frames."""

from typing import NamedTuple

from torch import Tensor, nn

_SMALLEST_WEIGHT = 1e-7


class Prediction(NamedTuple):
    frames: Tensor  # Probabilities, (clips, frames, classes).
    tags: Tensor  # Probabilities, (clips, classes).


class AttentionHead(nn.Module):
    """A clip's tag is a weighted mean of its frames' probabilities.

    The weights are a second layer's softmax over "classes" or over "time", the softmax over classes of the "shared"
    first layer, each frame's own "probability" (linear softmax), or equal, for a plain "mean".
    """

    def __init__(self, width: int, classes: int, attention: str) -> None:
        super().__init__()
        self.attention = attention
        self.classify = nn.Linear(width, classes)
        nn.init.constant_(self.classify.bias, -2.0)  # Most classes are absent from most frames.
        if attention in ("classes", "time"):
            self.attend = nn.Linear(width, classes)

    def forward(self, frames: Tensor) -> Prediction:
        logits = self.classify(frames)
        probabilities = logits.sigmoid()
        match self.attention:
            case "mean":
                return Prediction(probabilities, probabilities.mean(1))
            case "probability":
                weights = probabilities
            case "shared":
                weights = logits.softmax(2)
            case _:
                weights = self.attend(frames).softmax(1 if self.attention == "time" else 2)
        weights = weights.clamp_min(_SMALLEST_WEIGHT)
        return Prediction(probabilities, (probabilities * weights).sum(1) / weights.sum(1))
