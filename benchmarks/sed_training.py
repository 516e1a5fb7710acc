"""Where the time of a training step goes, and clips a second beside the same model on the reference back end.

python -m benchmarks.sed_training [--recipe NAME|FILE] [--system NAME] [--run RUN] [--data DATA] [--out FILE]
"""

import argparse
import copy
import dataclasses
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Settings, time_in_turn
from benchmarks.report import save
from lobcod_ops.backends.base import tf32_allowed
from lobcod_ops.nn import Dictionary
from sed import synthetic
from sed.cache import FeatureCache
from sed.dataset import load_clips
from sed.devices import choose_device
from sed.models import SYSTEMS, predict
from sed.models.encoders import NetworkEncoder, SparseEncoder
from sed.recipes import load_recipe
from sed.runs import Plan, Run
from sed.training.augmentation import Labelled, augment
from sed.training.batches import Batch, draw_batch
from sed.training.loop import Trainer
from sed.training.team import Team

Job = Callable[[], Any]
STEP, PREDICTION, EAGER, REFERENCE = "whole step", "prediction", ", no graph", ", reference backend"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--system", default="mrnn-att-mt", choices=SYSTEMS)
    parser.add_argument("--run", type=Path, help="time this run's system, recipe and weights, which are left unchanged")
    parser.add_argument("--data", type=Path, help="by default, synthetic clips")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options, Path(scratch))


def measure(options: argparse.Namespace, scratch: Path) -> None:
    device, run = choose_device(options.device), Run(options.run or scratch)
    plan = run.read_plan() if options.run else Plan(options.system, recipe=load_recipe(options.recipe, options.system))
    if options.data is None:
        synthetic.write_dataset(scratch, weak=48, unlabelled=16, test=0)
    start = time.perf_counter()
    cache = FeatureCache(plan.recipe.features, scratch / "features", device)
    clips = load_clips(options.data or scratch, cache, SYSTEMS[plan.system].mean_teacher)
    feature_seconds = time.perf_counter() - start
    plan = dataclasses.replace(plan, classes=plan.classes or clips.classes)

    def create_trainer(backend: str, use_graph: bool = True) -> Trainer:
        trainer = Trainer(run, plan, clips, Team(device))
        trainer.learner.graph = trainer.learner.graph if use_graph else None
        for detector in (trainer.learner.student, trainer.learner.predictor):
            for network in detector.sparse_networks():
                network.backend = backend
        return trainer

    ours, reference = create_trainer("auto"), create_trainer("reference")
    jobs = {STEP: whole_step(ours), STEP + REFERENCE: whole_step(reference)}
    if device.type == "cuda":
        jobs[STEP + EAGER] = whole_step(create_trainer("auto", use_graph=False))
        jobs[STEP + EAGER + REFERENCE] = whole_step(create_trainer("reference", use_graph=False))
    jobs |= {PREDICTION: create_prediction_job(ours), PREDICTION + REFERENCE: create_prediction_job(reference)}
    jobs |= parts(create_trainer("auto", use_graph=False))
    settings = Settings(device, "tf32" if device.type == "cuda" and tf32_allowed() else "float32")
    for job in jobs.values():
        for _ in range(4 if settings.on_gpu else 1):  # On a GPU, graphs are captured in the first runs.
            job()
    median_ms = time_in_turn(jobs, settings, options.rounds)
    ratios = {name: median_ms[name + REFERENCE] / median_ms[name] for name in jobs if name + REFERENCE in jobs}

    batch = ours.weak_batch + ours.unlabelled_batch
    print(f"{plan.system} on {device}, {torch.get_num_threads()} threads, {batch} clips a step")
    print(f"features, made once: {len(clips.weak) + len(clips.unlabelled)} clips in {feature_seconds:.1f} s")
    for name, median in median_ms.items():
        rate = f"{1000 * batch / median:7.1f} clips/s" if name.startswith((STEP, PREDICTION)) else ""
        print(f"{name:42} {median:8.2f} ms {rate}" + (f"  {ratios[name]:.2f}×" if name in ratios else ""))
    if options.out:
        description = {"system": plan.system, "recipe": str(options.run or options.recipe), "clips_per_step": batch}
        save(options.out, settings, **description, median_ms=median_ms, ratios=ratios)


def whole_step(trainer: Trainer) -> Job:
    """A step from late in training, where β is 1."""
    trainer.progress.batches = int(0.9 * trainer.plan.recipe.training.epochs * trainer.batches_an_epoch)
    trainer.progress.seconds = 0.9 * 60 * trainer.minutes

    def run_step() -> None:
        trainer.step()
        trainer.progress.batches -= 1

    return run_step


def create_prediction_job(trainer: Trainer) -> Job:
    """The network's part of detection, on a batch that comes from the CPU and returns to it."""
    detector, batch = copy.deepcopy(trainer.learner.predictor).eval(), next_batch(trainer)
    for network in detector.sparse_networks():
        network.beta = 1.0
    log_mels = torch.cat([batch.weak, batch.unlabelled]).float()
    return lambda: predict([detector], [log_mels])


def next_batch(trainer: Trainer) -> Batch:
    return draw_batch(trainer.clips, trainer.weak_batch, trainer.unlabelled_batch, number=0, seed=0)


def parts(trainer: Trainer) -> dict[str, Job]:
    """Each part alone, with as many passes as a step makes of it. On a GPU these are launched eagerly."""
    learner, recipe = trainer.learner, trainer.plan.recipe
    model = learner.student
    learner.step(next_batch(trainer), step=0, progress=0.99)

    def load() -> Tensor:
        batch = next_batch(trainer)
        log_mels = torch.cat([batch.weak, batch.unlabelled]).to(learner.device).float()
        unlabelled = Labelled(log_mels, log_mels[:, :0, 0], log_mels[:, :0])
        features: Tensor = model.front_end(augment(unlabelled, recipe.augmentation).log_mels)
        return features

    def passes(forward: Callable[[], Tensor]) -> Job:
        def run() -> None:
            output = forward()
            torch.autograd.backward(output, torch.ones_like(output))
            if learner.teacher is not None:
                with torch.no_grad():
                    forward()

        return run

    features = load()

    def parts_of(encoder: NetworkEncoder) -> dict[str, Job]:
        name = "ML-LoBCoD-NET" if isinstance(encoder, SparseEncoder) else "CNN"
        jobs = {name: passes(lambda: encoder.network(features))}
        if layers := [layer for layer in encoder.modules() if isinstance(layer, Dictionary)]:
            jobs["  of which spectral norms"] = passes(lambda: torch.stack([layer.atoms().sum() for layer in layers]))
        code = encoder.network(features).detach().requires_grad_()
        return jobs | {f"from {name} to frames": passes(lambda: encoder.bands(code))}

    encoders = [module for module in model.modules() if isinstance(module, NetworkEncoder)]
    frames = model.encoder(features).detach().requires_grad_()
    return {
        "loading, augmentation, front end": load,
        **{name: job for encoder in encoders for name, job in parts_of(encoder).items()},
        "GRU": passes(lambda: model.gru(frames)),
        "  torch.nn.GRU would take": passes(lambda: model.gru.gru(frames)[0]),
        "optimisers": lambda: [optimizer.step() for optimizer in learner.optimizers],
    }


if __name__ == "__main__":
    main()
