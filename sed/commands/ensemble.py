"""`lobcod-sed ensemble`"""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from sed.errors import InputError
from sed.recipes import Decoding
from sed.runs import Plan, Run

log = logging.getLogger(__name__)


def main(runs: Sequence[Path], out: Path) -> None:
    """The new run has the detectors of all the others, and the mean of their decoding settings."""
    if not Run(out).is_vacant():
        raise InputError(f"{out} is not empty; choose another --out")
    plans = [Run(run).read_plan() for run in runs]
    for run, plan in zip(runs, plans, strict=True):
        if differing := [name for name, value in _build(plan).items() if value != _build(plans[0])[name]]:
            raise InputError(f"{runs[0]} and {run} differ in their {differing[0]}, which an ensemble must share")
    members = [member for run, plan in zip(runs, plans, strict=True) for member in Run(run).read_ensemble(plan)]
    decoding = {}
    for label in plans[0].classes:
        settings = (astuple(plan.decoding_of(label)) for plan in plans)
        decoding[label] = Decoding(*map(statistics.mean, zip(*settings, strict=True)))
    Run(out).write_ensemble([member.state_dict() for member in members])
    Run(out).write_plan(replace(plans[0], decoding=decoding))
    log.info("saved %d detectors as %s", len(members), out)


def _build(plan: Plan) -> dict[str, object]:
    sections = {name: getattr(plan.recipe, name) for name in ("features", "encoder", "cnn", "head")}
    return {"system": plan.system, "classes": plan.classes} | sections
