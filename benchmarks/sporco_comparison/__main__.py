"""Three stages, each of which adds to a file of results: tune SPORCO, measure peak memory, and time both sides."""

import argparse
import importlib.metadata
import json
import re
from pathlib import Path

import torch

from benchmarks.harness import Settings
from benchmarks.report import hardware_name
from benchmarks.sporco_comparison.cases import cases
from benchmarks.sporco_comparison.stages import STAGES


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sporco_comparison", description=__doc__)
    parser.add_argument("set12", type=Path, help='an .npz file of uint8 images named "01" to "12"')
    parser.add_argument("results", type=Path, help="a JSON file, which is read if it exists")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    arguments = parser.parse_args()

    rows = json.loads(arguments.results.read_text())["results"] if arguments.results.exists() else {}
    versions = {name: importlib.metadata.version(name) for name in ("torch", "sporco", "pyfftw", "numpy")}
    hardware = hardware_name(Settings(torch.device("cpu"), "float32"))
    for name, case in cases(arguments.set12).items():
        for stage in arguments.stages if re.search(arguments.only, name) else ():
            if stage != "tune" and name not in rows:
                parser.error(f'{arguments.results} has no settings for "{name}"; run the stage "tune" first')
            found = STAGES[stage](case, rows.get(name, {}))
            print(f"{name}: {found}", flush=True)
            rows[name] = found if stage == "tune" else rows[name] | found
            data = {"hardware": hardware, "precision": "float32", "versions": versions, "results": rows}
            arguments.results.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
