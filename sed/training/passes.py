"""Trains a system from start to end: in one pass, or in the two of the challenge's baseline."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from sed.models import SYSTEMS, predict
from sed.runs import CHECKPOINT, PLAN, Plan, Run
from sed.training.batches import Clips, hold_out, in_chunks
from sed.training.loop import Trainer
from sed.training.progress import Progress
from sed.training.team import Team

log = logging.getLogger(__name__)

_TAGGER = "tagger"  # The first pass is a run of its own, in this folder of the second's.


def train_system(run: Run, plan: Plan, clips: Clips, team: Team) -> None:
    """Each of two passes has half of the minutes, or all of the epochs."""
    clips, validation = hold_out(clips, plan.recipe.training.validation_share, plan.seed)
    tagger_system = SYSTEMS[plan.system].tagger
    if tagger_system is not None:
        tagger = Run(run.folder / _TAGGER)
        if team.by_leader(lambda: run.has(CHECKPOINT) and tagger.has(PLAN)):  # The tags stay once they are in use.
            tagger_plan = team.by_leader(tagger.read_plan)
        else:
            log.info("pass 1 of 2: a tagger, from the weak clips")
            team.by_leader(lambda: run.write_plan(plan))
            tagger_plan = replace(plan, system=tagger_system, minutes=plan.minutes / 2, decoding={})
        Trainer(tagger, tagger_plan, clips, team, validation).train()  # Of a finished one, this only mends the model.
        log.info("pass 2 of 2: frames, from the tags of the weak clips and the tagger's tags of the unlabelled")
        if len(clips.unlabelled):
            clips = clips.with_tagged_unlabelled(team.by_leader(lambda: _tag_unlabelled(tagger, clips, team.device)))
    Trainer(run, plan, clips, team, validation).train()


def read_progress(run: Run) -> list[Progress]:
    """Of each pass that has a checkpoint."""
    passes = []
    for of_pass in (Run(run.folder / _TAGGER), run):
        if of_pass.has(CHECKPOINT):
            with of_pass.reading(CHECKPOINT):
                passes.append(Progress.from_json(of_pass.read_tensors(CHECKPOINT)[1]))
    return passes


def _tag_unlabelled(tagger: Run, clips: Clips, device: torch.device) -> Tensor:
    plan = tagger.read_plan()
    ensemble = [detector.to(device) for detector in tagger.read_ensemble(plan)]
    thresholds = torch.tensor([plan.decoding_of(label).threshold for label in plan.classes])
    tags = torch.empty(len(clips.unlabelled), len(plan.classes))  # In one piece, for the reason in `FrontEnd.fit`.
    done = 0
    for chunk in in_chunks(clips.unlabelled):
        tags[done : done + len(chunk)] = predict(ensemble, [chunk]).tags > thresholds
        done += len(chunk)
    return tags
