"""One recipe for all six models: AdamW on a one-cycle rate."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from examples.classification.data import Images, augment, shuffled_batches
from examples.classification.models import Classifier
from lobcod_ops.nn.networks import MLLoBCoDNet


class Recipe(NamedTuple):
    epochs: float
    rate: float
    """The peak of the learning rate."""
    shift: int
    mirror: bool
    batch: int = 128
    threshold: float = 0.0
    """What the thresholds start from. Too high a one silences a code for good."""
    smoothing: float = 0.1
    weight_decay: float = 0.05
    warm_up: float = 0.15
    """The share of the steps over which the rate rises."""
    reports: int = 8
    """How often during training the accuracy is measured."""


def train(model: Classifier, images: Images, recipe: Recipe, seed: int) -> Iterator[float]:
    """Train, and pause `recipe.reports` times, the last at the end, to yield the number of epochs done."""
    generator, device = torch.Generator().manual_seed(seed), next(model.parameters()).device
    steps_per_epoch = len(images.labels) // recipe.batch
    steps = math.ceil(recipe.epochs * steps_per_epoch)
    pauses = {math.ceil(steps * report / recipe.reports) for report in range(1, recipe.reports + 1)}
    weights, others = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    groups = [{"params": weights, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, recipe.rate, steps, pct_start=recipe.warm_up, anneal_strategy="linear", cycle_momentum=False
    )
    batches = itertools.islice(shuffled_batches(images, recipe.batch, generator), steps)
    for step, (pixels, labels) in enumerate(batches, 1):
        if isinstance(model.encoder, MLLoBCoDNet):
            model.encoder.beta = step / steps
        logits = model.train()(augment(pixels, recipe.shift, recipe.mirror, generator).to(device))
        optimizer.zero_grad()
        F.cross_entropy(logits, labels.to(device), label_smoothing=recipe.smoothing).backward()
        optimizer.step()
        schedule.step()
        if step in pauses:
            yield step / steps_per_epoch


@torch.no_grad()
def accuracy(model: Classifier, images: Images) -> float:
    """In %."""
    model.eval()
    device = next(model.parameters()).device
    guesses = torch.cat([model(pixels.to(device)).argmax(1) for pixels in images.pixels.split(500)])
    return 100 * int((guesses.cpu() == images.labels).sum()) / len(guesses)
