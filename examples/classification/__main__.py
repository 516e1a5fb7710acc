"""Train a CNN and five sparse coding networks to classify images, and print their accuracy as they go."""

import argparse
import json
import math
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from examples.classification import data
from examples.classification.models import ENCODERS
from examples.classification.tasks import TASKS
from examples.classification.training import Recipe, accuracy, train


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    task = TASKS[options.task]
    changes = {name: value for name, value in vars(options).items() if name in Recipe._fields and value is not None}
    for name, value in changes.items():
        if not (0 < value < math.inf or (value == 0 and name in ("shift", "threshold"))):
            parser.error(f"--{name} is {value}; expected a positive number")
    recipe = task.recipe._replace(**changes)
    try:
        images = data.load(options.data, "train", task.shape)
        images, unseen = (
            data.hold_out(images) if options.validate else (images, data.load(options.data, "test", task.shape))
        )
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"{options.data}: {error}")
    if not 2 <= recipe.batch <= len(images.labels):
        parser.error(f"the batch is {recipe.batch}; expected from 2 to all {len(images.labels)} training images")

    split = "validation" if options.validate else "test"
    for name in options.models:
        torch.manual_seed(options.seed)
        model, curve, start = task.build(name, recipe.threshold).to(options.device), [], time.process_time()
        for epochs in train(model, images, recipe, options.seed):
            curve.append((round(epochs, 3), accuracy(model, unseen)))
            print(f"{name}, epoch {epochs:.2f}: {curve[-1][1]:.2f}% of the {split} images", flush=True)
        if options.out:
            run: dict[str, Any] = {"task": options.task, "model": name, "split": split, "seed": options.seed}
            run |= {"recipe": recipe._asdict(), "cpu_seconds": round(time.process_time() - start), "curve": curve}
            print(json.dumps(run), file=options.out, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.classification", description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument(
        "data", type=Path, help="an .npz of x_train, y_train, x_test and y_test, or a folder of SPLIT/CLASS/IMAGE.png"
    )
    parser.add_argument("--models", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--epochs", type=float, help="may be a fraction")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rate", type=float, help="the peak of the learning rate")
    parser.add_argument("--shift", type=int, help="the largest random shift, in pixels")
    parser.add_argument("--threshold", type=float, help="what the thresholds start from")
    parser.add_argument("--reports", type=int, help="how often during training the accuracy is measured")
    parser.add_argument("--validate", action="store_true", help="measure on a sixth of the training images, held out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=argparse.FileType("a"), help="a file that gains a line of JSON as each run ends")
    return parser


if __name__ == "__main__":
    main()
