"""The stages of a comparison. Each takes a case and its results so far, and returns more."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.sporco_comparison.cases import Case
from benchmarks.sporco_comparison.rivals import Rival
from benchmarks.sporco_comparison.tuning import Match, tune

Row = dict[str, Any]
# The target is met to within rounding, which differs with FFTW's plan and the number of threads.
ROUNDING = 1e-4


def tuned(case: Case, row: Row) -> Row:
    match = tune(case)
    return {"shape": list(case.x.shape), **match._asdict(), "rival": match.rival._asdict()}


def weighed(case: Case, row: Row) -> Row:
    """Each side runs in a fresh process, so that neither finds memory that the other has left."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {f"{side}_mb": pool.apply(_peak_megabytes, (case, row, side)) for side in ("sporco", "ours")}


def timed(case: Case, row: Row) -> Row:
    """SPORCO first runs briefly, so that FFTW's planning is not counted against it. Ours runs before and after."""
    match = _match(row)

    def seconds(run: Callable[[Case], Tensor]) -> float:
        start = time.perf_counter()
        result = run(case)
        elapsed = time.perf_counter() - start
        reached = case.objective(result) if case.learning is None else case.quality(result)
        if not reached <= match.target * (1 + ROUNDING):
            raise RuntimeError(f"{run.__qualname__} reached {reached}; expected {match.target}")
        return elapsed

    match.rival._replace(iterations=1).run(case)
    ours = [seconds(match.run_ours) for _ in range(3)]
    theirs = seconds(match.rival.run)
    median = statistics.median(ours + [seconds(match.run_ours) for _ in range(2)])
    return {"threads": torch.get_num_threads(), "sporco_s": theirs, "ours_s": median, "ratio": theirs / median}


def _match(row: Row) -> Match:
    return Match(Rival(**row["rival"]), row["target"], row["epochs"])


def _peak_megabytes(case: Case, row: Row, side: str) -> float:
    """How far a run raises the resident set, on Linux."""

    def megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    match = _match(row)
    # SPORCO's peak comes in its first iterations.
    rival = match.rival._replace(iterations=3 * round(match.rival.settings.get("inner", 1)))
    before = megabytes("VmRSS")
    (match.run_ours if side == "ours" else rival.run)(case)
    return megabytes("VmHWM") - before


STAGES = {"tune": tuned, "memory": weighed, "time": timed}
