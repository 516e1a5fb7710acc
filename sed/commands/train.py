"""`lobcod-sed train`"""

import contextlib
import dataclasses
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sed.cache import FeatureCache
from sed.dataset import load_clips
from sed.errors import InputError
from sed.models import SYSTEMS
from sed.plots.curves import plot_curves
from sed.recipe_limits import check_recipe_size
from sed.recipes import MAX_EPOCHS, load_recipe
from sed.runs import CHECKPOINT, CURVES_PICTURE, MODEL, PLAN, Plan, Run
from sed.training.passes import read_progress, train_system
from sed.training.team import Team, join_team

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    """What is None comes from the run that is resumed, or else from the defaults."""

    system: str | None = None
    recipe: str | None = None
    epochs: int | None = None
    minutes: float | None = None
    seed: int | None = None
    resume: bool = False


def main(data: Path, out: Path, *, device: str = "auto", **request: Any) -> None:
    with join_team(device) as team:
        train(data, Run(out), Request(**request), team)


def train(data: Path, run: Run, request: Request, team: Team) -> None:
    # What is refused leaves no trace, and waits for no features.
    team.by_leader(lambda: plan_for(run, request, team.device))
    with contextlib.ExitStack() as stack:
        team.by_leader(lambda: stack.enter_context(run.locked()))
        # Another training may have come before the lock.
        plan = team.by_leader(lambda: plan_for(run, request, team.device))
        cache, system = FeatureCache(plan.recipe.features, device=team.device), SYSTEMS[plan.system]
        clips = load_clips(data, cache, system.mean_teacher or bool(system.tagger), begin_at=team.rank / team.size)
        if not team.agrees_on(len(clips.weak), len(clips.unlabelled), int(clips.tags.sum())):
            raise InputError(f"the processes do not all find the same clips in {data}")
        if plan.classes and plan.classes != clips.classes:
            raise InputError(f"{data} has other classes than {run.folder} was started with: {', '.join(plan.classes)}")

        log.info("training %s on %s%s", plan.system, team.device, f", in {team.size} processes" * (team.size > 1))
        try:
            train_system(run, replace(plan, classes=clips.classes), clips, team)
        except (KeyboardInterrupt, OSError):
            log.info("to go on from the last checkpoint, repeat the command with --resume")
            if team.rank == 0:
                with contextlib.suppress(OSError):
                    _draw_curves(run, plan)
            raise
        team.by_leader(lambda: _report(run, plan))


def plan_for(run: Run, request: Request, device: torch.device) -> Plan:
    """Refuses what cannot be trained, and whatever would overwrite something."""
    if request.system is not None and request.system not in SYSTEMS:
        raise InputError(f"--system is {request.system!r}; expected one of: {', '.join(SYSTEMS)}")
    if request.epochs is not None and request.epochs > MAX_EPOCHS:
        raise InputError(f"--epochs is {request.epochs}; expected at most {MAX_EPOCHS}")
    earlier = _plan_to_resume(run, request.resume)
    plan = earlier or Plan()
    system = request.system or plan.system
    recipe = earlier.recipe if earlier and not request.recipe else load_recipe(request.recipe or "default", system)
    plan = replace(plan, system=system, recipe=recipe, seed=plan.seed if request.seed is None else request.seed)
    if earlier is not None:
        plan = _with_length(plan, earlier.recipe.training.epochs, earlier.minutes)
        if changed := [name for name in ("system", "recipe", "seed") if getattr(plan, name) != getattr(earlier, name)]:
            raise InputError(f"{run.folder} was started with another --{changed[0]}; leave it out to resume")
    if request.epochs or request.minutes:
        plan = _with_length(plan, request.epochs or plan.recipe.training.epochs, request.minutes or 0.0)
    check_recipe_size(plan.recipe, plan.system, device)
    replace(plan, classes=("any",)).new_detector()
    return plan


def _plan_to_resume(run: Run, resume: bool) -> Plan | None:
    if run.is_vacant():
        return None
    if not run.has(PLAN):
        raise InputError(f"{run.folder} exists and is no run; choose another --out")
    if not resume:
        raise InputError(f"{run.folder} already holds a run; add --resume to go on with it, or choose another --out")
    if run.has(MODEL) and not run.has(CHECKPOINT):
        raise InputError(f"{run.folder} has a model but no {CHECKPOINT} to resume from; choose another --out")
    plan = run.read_plan()
    read_progress(run)  # Tells of a damaged checkpoint.
    return replace(plan, decoding={}) if run.is_calibration_pending() else plan


def _with_length(plan: Plan, epochs: int, minutes: float) -> Plan:
    recipe = replace(plan.recipe, training=replace(plan.recipe.training, epochs=epochs))
    return replace(plan, recipe=recipe, minutes=minutes)


def _draw_curves(run: Run, plan: Plan) -> None:
    if passes := [progress.curves for progress in read_progress(run) if progress.curves]:
        plot_curves(run.folder / CURVES_PICTURE, plan.system, passes)


def _report(run: Run, plan: Plan) -> None:
    _draw_curves(run, plan)
    passes = read_progress(run)
    steps, seconds = sum(progress.steps for progress in passes), sum(progress.seconds for progress in passes)
    log.info("%s is finished, after %d steps in %.0f s", run.folder, steps, seconds)
