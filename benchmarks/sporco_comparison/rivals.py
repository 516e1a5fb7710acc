"""SPORCO's solvers, in float32, on torch's number of threads or on CuPy. `NoBndryCross` makes their problem ours."""

import importlib
import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sporco.fft
import torch
from sporco.dictlrn import cbpdndl, onlinecdl
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from benchmarks.sporco_comparison.cases import Case

Settings = dict[str, float]

# The settings of each solver, and where their tuning starts. `relax` is 2 less SPORCO's `RelaxParam`. What has
# `pixel` in its name is multiplied or divided by the size of a signal, so that it carries over from a crop.
STARTS: dict[str | None, dict[str, Settings]] = {
    None: {
        "ADMM": {"rho": 4, "relax": 0.1},
        "ADMM, adaptive rho": {},
        "PGM": {"L": 200},
        "PGM, backtracking": {"L": 8},
    },
    "batch": {
        "ADMM and PGM": {"rho": 3, "L_per_pixel": 0.01},
        "ADMM and consensus": {"rho": 3, "sigma_per_pixel": 5e-4},
    },
    "stochastic": {"online": {"eta_pixels": 4e4, "inner": 16, "rho": 5}},
}

# No statistics and no stopping test, for which SPORCO would otherwise pay in every iteration.
_BARE = {"FastSolve": True, "RelStopTol": 0.0}


class Rival(NamedTuple):
    solver: str
    settings: Settings
    iterations: int
    """Those of the pursuit, also where they are spread over the images of online learning."""

    def run(self, case: Case, is_done: Callable[[Tensor], bool] | None = None) -> Tensor:
        """The code, or for learning the weight. `is_done` sees a pursuit's code after each iteration."""
        sporco.fft.pyfftw_threads = torch.get_num_threads()
        # SPORCO's axes are (space, channels, samples or atoms), with no channel axis for one channel.
        arrays = importlib.import_module("cupy") if case.x.is_cuda else np
        x, weight = (
            arrays.from_dlpack(tensor.movedim((0, 1), (-1, -2)).squeeze(-2).contiguous())
            for tensor in (case.x, case.weight)
        )
        if case.learning is None:
            return self._pursue(case, x[..., 0], weight, is_done)
        learned = (self._learn if case.learning == "batch" else self._learn_online)(x, weight, case.lam)
        return torch.from_numpy(learned.squeeze()).movedim(-1, 0)[:, None].float()

    def _pursue(self, case: Case, x: Any, weight: Any, is_done: Callable[[Tensor], bool] | None) -> Tensor:
        size, kernel = case.x.shape[2:], case.weight.shape[2:]
        package = "sporco.cupy" if case.x.is_cuda else "sporco"
        admm, pgm, backtrack = (
            pkgutil.resolve_name(f"{package}.{name}") for name in ("admm.cbpdn", "pgm.cbpdn", "pgm.backtrack")
        )

        def code_of(solver: Any) -> Tensor:
            whole = from_dlpack(solver.getcoef()).reshape(1, *size, -1).movedim(-1, 1)
            for axis, (n, k) in enumerate(zip(size, kernel, strict=True), 2):
                whole = whole.narrow(axis, 0, n - k + 1)
            return whole

        options: dict[str, Any] = _BARE | {"NoBndryCross": True, "MaxMainIter": self.iterations}
        if is_done is not None:
            options["Callback"] = lambda solver: is_done(code_of(solver))
        if self.solver == "ADMM":
            options |= _fixed(self.settings["rho"]) | {"HighMemSolve": True}
            options["RelaxParam"] = 2 - self.settings["relax"]
        elif "L" in self.settings:
            options["L"] = self.settings["L"]
            options["Backtrack"] = None if self.solver == "PGM" else backtrack.BacktrackRobust()
        kind = (admm if self.solver.startswith("ADMM") else pgm).ConvBPDN
        solver = kind(weight, x, case.lam, kind.Options(options), dimK=0, dimN=len(size))
        solver.solve()
        return code_of(solver)

    def _learn(self, x: Any, weight: Any, lam: float) -> Any:
        pixels = math.prod(x.shape[:2])
        if self.solver == "ADMM and PGM":
            method, update = "pgm", {"L": self.settings["L_per_pixel"] * pixels}
        else:
            method, update = "cns", _fixed(self.settings["sigma_per_pixel"] * pixels)
        options = {"MaxMainIter": self.iterations, "CBPDN": self._coding(), "CCMOD": _BARE | update}
        kind = cbpdndl.ConvBPDNDictLearn
        return kind(weight, x, lam, kind.Options(options, dmethod=method), dmethod=method).solve()

    def _learn_online(self, x: Any, weight: Any, lam: float) -> Any:
        inner, kind = max(1, round(self.settings["inner"])), onlinecdl.OnlineConvBPDNDictLearn
        coding = self._coding() | {"MaxMainIter": inner, "HighMemSolve": True}
        learner = kind(
            weight, lam, kind.Options({"eta_a": self.settings["eta_pixels"] / math.prod(x.shape[:2]), "CBPDN": coding})
        )
        for step in range(max(1, self.iterations // inner)):
            learner.solve(np.ascontiguousarray(x[..., step % x.shape[-1]]))
        return learner.getdict()

    def _coding(self) -> dict[str, Any]:
        return _BARE | _fixed(self.settings["rho"]) | {"NoBndryCross": True}


def _fixed(rho: float) -> dict[str, Any]:
    return {"rho": rho, "AutoRho": {"Enabled": False}}
