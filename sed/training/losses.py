"""The losses on tags, and those of the mean teacher. The weak clips come first in a batch."""

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, mse_loss

from sed.models import Prediction
from sed.recipes import Training
from sed.training.labelling import UNKNOWN

_EPSILON = 1e-7


def tag_loss(student: Prediction, tags: Tensor) -> Tensor:
    return _cross_entropy(student.tags[: len(tags)], tags)


def copied_tag_loss(student: Prediction, tags: Tensor) -> Tensor:
    """Every frame should have the tags of its clip."""
    return _cross_entropy(student.frames[: len(tags)], tags[:, None])


def frame_loss(student: Prediction, labels: Tensor) -> Tensor:
    """Against labels of (clips, classes, the features' frames), where they are known."""
    is_known, is_present = (
        adaptive_avg_pool1d(flags.float(), student.frames.shape[1]).mT for flags in (labels != UNKNOWN, labels == 1)
    )
    return _cross_entropy(student.frames, is_present, is_known)


def consistency_loss(student: Prediction, teacher: Prediction, weak: int, settings: Training) -> Tensor:
    """The distance to the teacher's frames and to its tags.

    The paper's is between probabilities, on the weak and on the unlabelled clips each. Lu's is between logits, on all.
    """
    if settings.consistency_on == "logits":
        frames, tags = (
            mse_loss(own.logit(_EPSILON), target.detach().logit(_EPSILON))
            for own, target in zip(student, teacher, strict=True)
        )
        return settings.frame_consistency * frames + settings.tag_consistency * tags
    total = student.tags.new_zeros(())
    for clips in (slice(weak), slice(weak, None)):
        if len(student.tags[clips]):
            frames = mse_loss(student.frames[clips], teacher.frames[clips].detach())
            tags = _cross_entropy(student.tags[clips], teacher.tags[clips].detach())
            total = total + settings.frame_consistency * frames + settings.tag_consistency * tags
    return total


def _cross_entropy(probabilities: Tensor, targets: Tensor, counted: Tensor | float = 1.0) -> Tensor:
    """Binary. torch's own would abort on the NaN of a diverged run, which the loop has better words for."""
    present, absent = (probabilities + _EPSILON).log(), (1 - probabilities + 2 * _EPSILON).log()
    return -(targets * present + (counted - targets) * absent).mean()
