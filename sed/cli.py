"""The command line, `lobcod-sed`."""

import argparse
import contextlib
import importlib
import io
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sed.errors import InputError

_SYSTEMS = "mrnn-att, mcrnn-att, crnn-att or gcrnn-att, each also with -mt for a mean teacher; or baseline"
_RECIPES = "default, paper, lu, or a TOML file"
_ALLOCATION_FAILURE = re.compile("allocate memory|out of memory|bad_alloc")  # torch raises these as RuntimeError.


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may be more than the terminal can show.
    try:
        # Imported late, so that --help is instant and `evaluate` does not load torch.
        command = importlib.import_module(f"sed.commands.{options.pop('command')}")
        with _messages_on_stderr():
            command.main(**options)
    except InputError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        return _fail(f"{error.name} is not installed; lobcod-sed needs the extra lobcod[sed]")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _ALLOCATION_FAILURE.search(str(error)):
            raise
        return _fail("out of memory; in training, reduce training.weak_batch or the recipe's features and network")
    except KeyboardInterrupt:
        print("lobcod-sed: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lobcod-sed", description="Sound event detection, learned from clip tags.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = command("demo", "train on synthetic sounds, detect, score, draw, and time the kernels")
    demo.add_argument("--out", type=Path, metavar="FOLDER", help="a new folder for it all (default: a temporary one)")
    demo.add_argument("--minutes", type=_positive(float), metavar="N", default=2.0, help="of training (default: 2)")

    train = command("train", "learn a detector from tagged clips, and from unlabelled ones")
    train.add_argument("--out", type=Path, metavar="RUN", required=True, help="the folder to save the run in")
    train.add_argument("--system", metavar="NAME", help=f"{_SYSTEMS} (default: mrnn-att-mt)")
    train.add_argument("--recipe", metavar="NAME|FILE", help=_RECIPES)

    compare = command("compare", "train several systems alike, and print a table of their scores")
    compare.add_argument("--out", type=Path, metavar="FOLDER", required=True, help="for the runs and the tables")
    compare.add_argument("--systems", metavar="NAME", nargs="+", help=f"{_SYSTEMS} (default: all)")
    compare.add_argument("--recipes", metavar="NAME|FILE", nargs="+", help=f"{_RECIPES}; each system takes each")

    for training in (train, compare):
        training.add_argument("data", type=Path, metavar="DATA", help="a folder in the layout of DCASE 2018 Task 4")
        length = training.add_mutually_exclusive_group()
        length.add_argument("--epochs", type=_positive(int), metavar="N", help="passes over the weak clips")
        length.add_argument("--minutes", type=_positive(float), metavar="N", help="wall time of a training loop")
        training.add_argument("--seed", type=int, metavar="N", help="(default: 0)")
        training.add_argument("--resume", action="store_true", help="go on with what --out holds, if anything")

    ensemble = command("ensemble", "join runs into one, which detects with their mean output")
    ensemble.add_argument("runs", type=Path, metavar="RUN", nargs="+")
    ensemble.add_argument("--out", type=Path, metavar="RUN", required=True, help="a new folder")

    detect = command("detect", "list the events in recordings")
    detect.add_argument("run", type=Path, metavar="RUN", help="the folder that train wrote")
    detect.add_argument("audio", type=Path, metavar="AUDIO_OR_FOLDER", nargs="+")
    detect.add_argument("--out", type=Path, metavar="events.tsv", required=True, help="the table to write")
    detect.add_argument("--plot", type=Path, metavar="FOLDER", help="draw a picture of each recording there")
    detect.add_argument("--audacity", type=Path, metavar="FOLDER", help="write a label track of each recording there")
    detect.add_argument("--resume", action="store_true", help="keep the files that --out has, and add the others")

    atoms = command("atoms", "draw the atoms that a run has learned")
    atoms.add_argument("run", type=Path, metavar="RUN", help="the folder that train wrote")
    atoms.add_argument("--out", type=Path, metavar="atoms.png", required=True, help="the picture to write")

    evaluate = command("evaluate", "score estimated events as DCASE 2018 Task 4 did")
    evaluate.add_argument("reference", type=Path, metavar="REFERENCE", help="the table of true events")
    evaluate.add_argument("estimate", type=Path, metavar="ESTIMATE", help="the table of detected events")
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object, with fractions")

    for writing in (compare, detect, atoms):
        writing.add_argument("--overwrite", action="store_true", help="replace files that are not unedited output")
    for computing in (demo, train, compare, detect):
        computing.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


@contextlib.contextmanager
def _messages_on_stderr() -> Iterator[None]:
    from tqdm.contrib.logging import logging_redirect_tqdm  # Part of the extra, whose absence `main` reports.

    log, handler = logging.getLogger("sed"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with logging_redirect_tqdm([log]):
            yield
    finally:
        log.removeHandler(handler)


def _fail(message: str) -> int:
    print(f"lobcod-sed: error: {message}", file=sys.stderr)
    return 1
