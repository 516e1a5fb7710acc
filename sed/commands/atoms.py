"""`lobcod-sed atoms`"""

import logging
from pathlib import Path

from sed.errors import InputError
from sed.outputs import OutputWriter
from sed.plots.atoms import plot_atoms
from sed.runs import Run

log = logging.getLogger(__name__)


def main(run: Path, out: Path, *, overwrite: bool = False) -> None:
    if out.suffix.lower() != ".png":
        raise InputError(f"--out is {out}; expected the name of a picture, such as atoms.png")
    plan = Run(run).read_plan()
    networks = Run(run).read_ensemble(plan)[0].sparse_networks()
    if not networks:
        raise InputError(f"{run} is a {plan.system}, which has no ML-LoBCoD-NET and so no atoms")
    with OutputWriter(Run(run).list_essential_files(), overwrite).stage_file(out) as staged_path:
        plot_atoms(staged_path, networks[0], plan.recipe.features.frame_seconds)
    log.info("wrote %s", out)
