"""Trains for a number of epochs or minutes, showing progress and saving the run as it goes."""

import contextlib
import dataclasses
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from sed.errors import InputError
from sed.models import SYSTEMS, predict
from sed.outputs import write_with_backup
from sed.runs import CHECKPOINT, CURVES_TABLE, Plan, Run, State, copied, joined, part
from sed.tables import format_table
from sed.training import schedules
from sed.training.batches import Clips, draw_batch, in_chunks, seed_for
from sed.training.calibration import choose_decoding, tagging_f1
from sed.training.learner import Learner
from sed.training.progress import Kept, Point, Progress
from sed.training.team import Team

log = logging.getLogger(__name__)

SAVE_SECONDS = 30.0
_CURVE_POINTS = 100


class Trainer:
    """Goes on from the run's checkpoint where it has one."""

    def __init__(self, run: Run, plan: Plan, clips: Clips, team: Team, validation: Clips | None = None) -> None:
        self.run, self.plan, self.clips, self.team, self.validation = run, plan, clips, team, validation
        system, settings = SYSTEMS[plan.system], plan.recipe.training
        self.minutes = plan.minutes / 2 if system.tagger else plan.minutes
        # Without unlabelled clips, weak ones fill the batch.
        self.unlabelled_batch = settings.unlabelled_batch if system.mean_teacher and len(clips.unlabelled) else 0
        self.weak_batch = settings.weak_batch + settings.unlabelled_batch - self.unlabelled_batch
        self.batches_an_epoch = math.ceil(len(clips.weak) / self.weak_batch)

        torch.manual_seed(plan.seed % 2**64)
        student = plan.new_detector()
        student.front_end.fit(in_chunks(clips.weak))
        self.learner = Learner(student, plan.recipe, system, team)
        self.progress = Progress()
        self.kept: dict[int, State] = {}  # The weights of `progress.kept`, by their steps.
        if checkpoint := team.by_leader(lambda: run.read_tensors(CHECKPOINT) if run.has(CHECKPOINT) else None):
            tensors, notes = checkpoint
            with run.reading(CHECKPOINT):
                self.learner.restore(part(tensors, "learner"))
                self.progress = Progress.from_json(notes)
            self.kept = {steps: part(tensors, f"kept.{steps}") for _, steps in self.progress.kept}
        self.progress.resize_epochs(self.batches_an_epoch)

    @property
    def epochs_done(self) -> float:
        return self.progress.batches / self.batches_an_epoch

    @property
    def share_done(self) -> float:
        if self.minutes:
            return min(1.0, self.progress.seconds / (60 * self.minutes))
        return min(1.0, self.progress.batches / (self.plan.recipe.training.epochs * self.batches_an_epoch))

    def train(self) -> Progress:
        """Train to the end, and write the model and its decoding. Ctrl-C or SIGTERM saves first and then interrupts."""
        if self.share_done < 1:
            self.plan = dataclasses.replace(self.plan, decoding={})
            self.team.by_leader(lambda: self.run.write_plan(self.plan))
            with _deferred_stop() as stop:
                self._loop(stop)
            if self.team.largest(stop.is_set())[0]:
                raise KeyboardInterrupt
        self.team.by_leader(self._finish)
        return self.progress

    def step(self) -> Tensor:
        progress, seed = self.progress, self.plan.seed
        number = progress.batches + self.team.rank
        torch.manual_seed(seed_for(seed + 1, number))  # So there is no generator's state to save.
        unlabelled = self.unlabelled_batch if schedules.teaches(self.share_done, self.plan.recipe.training) else 0
        batch = draw_batch(self.clips, self.weak_batch, unlabelled, number, seed)
        losses = self.learner.step(batch, progress.steps, self.share_done)
        progress.steps += 1
        progress.batches += self.team.size
        progress.clips += self.team.size * (self.weak_batch + unlabelled)
        return losses

    def _loop(self, stop: threading.Event) -> None:
        progress, team = self.progress, self.team
        start, last_save = time.monotonic() - progress.seconds, progress.seconds
        since_point, since_save = [], []  # The losses of the steps.
        layout = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(total=1.0, initial=self.share_done, bar_format=layout, disable=team.rank or None, leave=False) as bar:
            while self.share_done < 1:
                epochs_before, share_before = int(self.epochs_done), self.share_done
                since_point.append(self.step())
                since_save.append(since_point[-1])
                # With one clock for the team, its schedules agree and it saves and ends at the same step.
                progress.seconds, must_stop = team.largest(time.monotonic() - start, stop.is_set())
                bar.update(self.share_done - bar.n)

                is_last = self.share_done == 1
                validates = self.validation is not None and (is_last or int(self.epochs_done) > epochs_before)
                if validates or int(_CURVE_POINTS * self.share_done) > int(_CURVE_POINTS * share_before):
                    if team.rank == 0:
                        self._record(torch.stack(since_point).mean(0), validates)
                    since_point.clear()
                if is_last or must_stop or progress.seconds - last_save >= SAVE_SECONDS:
                    team.by_leader(self._save)
                    self._report(torch.stack(since_save)[:, 0].mean().item())
                    last_save, since_save = progress.seconds, []
                if must_stop:
                    break

    def _record(self, losses: Tensor, validates: bool) -> None:
        settings, learner = self.plan.recipe.training, self.learner
        tag_loss, consistency_loss = losses.tolist()
        point = Point(
            self.epochs_done,
            self.progress.seconds,
            tag_loss,
            consistency_loss if learner.teacher else None,
            schedules.learning_rate(self.share_done, settings),
            next((network.beta for network in learner.student.sparse_networks()), None),
            self._validate(self.validation) if self.validation and validates else None,
        )
        self.progress.curves.append(point)

    def _validate(self, clips: Clips) -> float:
        """The macro average of tagging F1 over the classes that occur. The best epochs by it are kept."""
        progress, predictor = self.progress, self.learner.predictor
        found = clips.by_recording(predict([predictor], in_chunks(clips.weak)).tags) > 0.5
        truth = clips.by_recording(clips.tags)
        f1 = tagging_f1(found, truth)[truth.any(0)].mean().nan_to_num().item()
        ranked = sorted([*progress.kept, Kept(f1, progress.steps)], reverse=True)
        progress.kept = ranked[: self.plan.recipe.training.keep_best]
        self.kept = {steps: self.kept.get(steps) or copied(predictor.state_dict()) for _, steps in progress.kept}
        return f1

    def _save(self) -> None:
        """The checkpoint comes first: whenever a kill strikes, the other files can be made again from it."""
        if not all(parameter.isfinite().all() for parameter in self.learner.parameters()):
            raise InputError("training diverged; lower training.learning_rate or set encoder.normalize in the recipe")
        tensors = joined({"learner": self.learner.snapshot(), "kept": joined(self.kept)})
        self.run.write_tensors(CHECKPOINT, tensors, vars(self.progress))
        self._export()

    def _report(self, tag_loss: float) -> None:
        progress = self.progress
        report = f"{self.share_done:4.0%}  epoch {self.epochs_done:.1f}  tag loss {tag_loss:.3f}"
        report += f"  {progress.clips / progress.seconds:.0f} clips/s"
        if progress.kept:
            report += f"  best validation tagging F1 {progress.kept[0].tagging_f1:.1%}"
        log.info("%s", report)

    def _export(self) -> None:
        self.run.write_ensemble(list(self.kept.values()) or [self.learner.predictor.state_dict()])
        rows = [["" if value is None else f"{value:.5g}" for value in point] for point in self.progress.curves]
        write_with_backup(self.run.folder / CURVES_TABLE, format_table([Point._fields, *rows]))

    def _finish(self) -> None:
        """Only a finished run has a decoding for each class. Once there, it is the user's to edit."""
        if self.plan.decoding:
            try:
                self.run.read_ensemble(self.plan)
            except InputError:
                self._export()
            return
        self._export()
        ensemble = [detector.to(self.team.device) for detector in self.run.read_ensemble(self.plan)]
        decoding = choose_decoding(ensemble, self.validation or self.clips, self.plan.recipe)
        self.plan = dataclasses.replace(self.plan, decoding=decoding)
        self.run.write_plan(self.plan)


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event, so that no step is left half done. A second Ctrl-C interrupts at once."""
    stop = threading.Event()

    def ask_to_stop(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, ask_to_stop))
        yield stop
