"""Print the table of accuracies beside the published ones, and plot accuracy over training."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from examples.classification.models import ENCODERS
from examples.classification.tasks import TASKS

RESULTS = Path(__file__).parent / "results" / "all-models.jsonl"
PLOTTED = {"ML-LoBCoD-NET": "o-", "ML-ISTA": "s--", "ML-FISTA": "^:"}

Runs = dict[tuple[str, str], Any]
"""By task and model."""


def latest_runs(path: Path) -> Runs:
    """The last run of each model that was measured on the test images."""
    runs = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return {(run["task"], run["model"]): run for run in runs if run["split"] == "test"}


def table(runs: Runs) -> str:
    """In Markdown. Ours is the accuracy at the end of training, not the best on the way."""
    rows = [["model"], *([model] for model in ENCODERS)]
    for name, task in TASKS.items():
        rows[0] += [f"{task.title}, published", "ours", "epochs"]
        for row, model, published in zip(rows[1:], ENCODERS, task.published, strict=True):
            row.append(f"{published:.2f}")
            run = runs.get((name, model))
            row += [f"{run['curve'][-1][1]:.2f}", f"{run['recipe']['epochs']:g}"] if run else ["–", "–"]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(runs: Runs) -> Figure:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for index, (name, task) in enumerate(TASKS.items(), 1):
        axes = figure.add_subplot(1, len(TASKS), index, title=task.title, xlabel="epochs", ylabel="test accuracy (%)")
        axes.grid(alpha=0.3)
        for number, (model, style) in enumerate(PLOTTED.items()):
            if run := runs.get((name, model)):
                axes.plot(*zip(*run["curve"], strict=True), style, color=f"C{number}", markersize=4, label=model)
                axes.legend(loc="lower right")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.classification.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS, help="as written by --out; by default ours")
    parser.add_argument("--plot", type=Path, help="a .png or .svg file to draw")
    options = parser.parse_args(arguments)
    try:
        runs = latest_runs(options.results)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{options.results} holds no results that can be read: {error!r}")
    print(table(runs))
    if options.plot:
        plot(runs).savefig(options.plot)


if __name__ == "__main__":
    main()
