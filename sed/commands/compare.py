"""`lobcod-sed compare`"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sed.alignment import align_labels
from sed.commands.train import Request, plan_for, train
from sed.errors import InputError
from sed.events import EventsByFile
from sed.files import exists, is_file
from sed.folders import each_usable, locate
from sed.interface import SoundDetector
from sed.metrics import Scores, score
from sed.models import SYSTEMS
from sed.outputs import OutputWriter
from sed.runs import Run
from sed.tables import aligned, format_events, format_table, read_events
from sed.training.passes import read_progress
from sed.training.team import Team, join_team

log = logging.getLogger(__name__)

_TEST_SETS = ("test", "eval")  # The challenge's development and evaluation sets.
_TABLE_HEADINGS = {
    "overall": "macro averages, and the speed of training",
    "event_f1": "event F1 % by class",
    "error_rate": "error rate by class",
}

Table = list[list[str]]


class _TestSet(NamedTuple):
    name: str
    table: Path
    truth: EventsByFile
    files: dict[str, Path]


class _Result(NamedTuple):
    scores: Scores
    clips: int


def main(
    data: Path,
    out: Path,
    *,
    systems: Sequence[str] | None = None,
    recipes: Sequence[str] | None = None,
    overwrite: bool = False,
    device: str = "auto",
    **common: Any,
) -> None:
    requests = _requests(systems or list(SYSTEMS), recipes or ["default"], common)
    with join_team(device) as team:
        # What can fail does so before the hours of training.
        test_sets = team.by_leader(lambda: _find_test_sets(data))
        team.by_leader(lambda: _check_folder(out, requests, team))
        inputs = (path for test_set in test_sets for path in (test_set.table, *test_set.files.values()))
        writer = OutputWriter(inputs, overwrite)
        team.by_leader(lambda: writer.check_paths(_list_existing_tables(out, list(requests), test_sets)))
        for number, (name, request) in enumerate(requests.items(), start=1):
            log.info("[%d/%d] %s", number, len(requests), name)
            train(data, Run(out / name), request, team)
        team.by_leader(lambda: _report(out, list(requests), test_sets, team, writer))


def _requests(systems: Sequence[str], recipes: Sequence[str], common: dict[str, Any]) -> dict[str, Request]:
    """Each system with each recipe, by the name of its row and folder."""
    requests: dict[str, Request] = {}
    for system in systems:
        for recipe in recipes:
            name = system if recipe == "default" else f"{system}+{Path(recipe).stem}"
            if name in requests:
                raise InputError(f"two runs would be named {name}; list each system and each recipe's name once")
            requests[name] = Request(system, recipe, **common)
    return requests


def _check_folder(out: Path, requests: dict[str, Request], team: Team) -> None:
    is_taken = exists(out) and not all(Run(path).is_vacant() for path in out.iterdir())
    if is_taken and not any(request.resume for request in requests.values()):
        raise InputError(f"{out} is not empty; add --resume to go on with a comparison there, or choose another --out")
    plans = {name: plan_for(Run(out / name), request, team.device) for name, request in requests.items()}
    if len({plan.minutes for plan in plans.values()}) > 1:
        raise InputError(f"the runs in {out} would not all train for the same time; repeat --minutes or --epochs")


def _find_test_sets(data: Path) -> list[_TestSet]:
    test_sets = []
    for name in _TEST_SETS:
        table, folder = data / "metadata" / name / f"{name}.csv", data / "audio" / name
        if is_file(table):
            truth = read_events(table)
            files = locate(folder, truth)
            if any(truth[clip] and is_file(path) for clip, path in files.items()):
                align_labels(truth, {})  # Raises for labels that cannot be scored.
                test_sets.append(_TestSet(name, table, truth, files))
            else:
                log.warning("%s is left out, since %s holds none of its events", table, folder)
    if not test_sets:
        raise InputError(f"{data} has nothing to score on; it needs metadata/test/test.csv and its clips in audio/test")
    return test_sets


def _get_table_path(directory: Path, test_set: _TestSet, stem: str) -> Path:
    return directory / f"{test_set.name}_{stem}.tsv"


def _list_existing_tables(out: Path, names: Sequence[str], test_sets: Sequence[_TestSet]) -> list[Path]:
    locations = [*((out, stem) for stem in _TABLE_HEADINGS), *((out / name, "events") for name in names)]
    paths = (_get_table_path(directory, test_set, stem) for test_set in test_sets for directory, stem in locations)
    return list(filter(exists, paths))


def _report(out: Path, names: Sequence[str], test_sets: Sequence[_TestSet], team: Team, writer: OutputWriter) -> None:
    for test_set in test_sets:
        results = {name: _result(out / name, test_set, team, writer) for name in names}
        for stem, table in _tables(out, results).items():
            writer.write_file(_get_table_path(out, test_set, stem), format_table(table))
            print(f"{test_set.name}: {_TABLE_HEADINGS[stem]}\n{aligned(table)}\n", flush=True)


def _result(run: Path, test_set: _TestSet, team: Team, writer: OutputWriter) -> _Result:
    """Clips that a download lacks are left out of the reference, as no system could find their events."""
    detector = SoundDetector(run, str(team.device))
    events = dict(each_usable(test_set.files, lambda _, path: detector.detect(path), f"{run.name} on {test_set.name}"))
    table = _get_table_path(run, test_set, "events")
    writer.write_file(table, format_events(events))
    # As `evaluate` would read them: the table's rounding decides for an event that lies on the collar.
    return _Result(score({clip: test_set.truth[clip] for clip in events}, read_events(table)), len(events))


def _tables(out: Path, results: dict[str, _Result]) -> dict[str, Table]:
    overall = [
        ["system", "event F1 %", "micro", "error rate", "segment F1 %", "test clips", "minutes", "steps", "clips/s"]
    ]
    for name, (scores, test_clips) in results.items():
        passes = read_progress(Run(out / name))
        seconds, steps, clips = (
            sum(getattr(each, field) for each in passes) for field in ("seconds", "steps", "clips")
        )
        accuracy = [_percent(scores.event_f1_macro), _percent(scores.event_f1_micro), f"{scores.error_rate:.2f}"]
        training = [f"{seconds / 60:.1f}", str(steps), f"{clips / seconds:.1f}"]
        overall.append([name, *accuracy, _percent(scores.segment_f1_macro), str(test_clips), *training])

    f1, errors = [["class", *results]], [["class", *results]]
    for label in next(iter(results.values())).scores.classes:
        of_class = [result.scores.classes[label] for result in results.values()]
        f1.append([label, *(_percent(scores.event_f1) for scores in of_class)])
        errors.append([label, *(f"{scores.error_rate:.2f}" for scores in of_class)])
    return dict(zip(_TABLE_HEADINGS, (overall, f1, errors), strict=True))


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"
