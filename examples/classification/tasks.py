"""The two data sets, each with its models, our recipe and the published results."""

from collections.abc import Callable
from typing import NamedTuple

from examples.classification import models
from examples.classification.training import Recipe


class Task(NamedTuple):
    title: str
    shape: tuple[int, int, int]
    build: Callable[[str, float], models.Classifier]
    recipe: Recipe
    """Chosen with `--validate`."""
    published: tuple[float, ...]
    """Test accuracy in %, in the order of `models.ENCODERS`."""


TASKS = {
    "mnist": Task(
        "MNIST",
        (28, 28, 1),
        models.mnist,
        Recipe(epochs=2, rate=8e-3, shift=1, mirror=False),
        (98.74, 99.11, 99.16, 98.80, 99.19, 99.15),
    ),
    "cifar10": Task(
        "CIFAR-10",
        (32, 32, 3),
        models.cifar10,
        Recipe(epochs=1, rate=1e-3, shift=0, mirror=True),
        (79.00, 82.93, 82.79, 82.68, 80.73, 83.53),
    ),
}
