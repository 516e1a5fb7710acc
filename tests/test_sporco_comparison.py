"""The rivals of the solvers' benchmark solve the problem that they are scored on."""

import pytest

from lasso import normal, unit_atoms

pytest.importorskip("sporco")

from benchmarks.sporco_comparison.cases import Case
from benchmarks.sporco_comparison.rivals import Rival


@pytest.mark.parametrize(
    ("size", "kernel", "rival"),
    [
        ((1, 12, 16), (1, 3, 4), Rival("ADMM", {"rho": 2, "relax": 0.2}, 100)),
        ((3, 12, 16), (3, 3, 4), Rival("PGM, backtracking", {"L": 8}, 100)),
        ((1, 64), (1, 5), Rival("PGM", {"L": 20}, 300)),
    ],
    ids=["grey", "colour", "line"],
)
def test_sporco_reaches_our_optimum(size, kernel, rival):
    case = Case(normal(1, *size), unit_atoms(4, *kernel), 0.5)
    assert case.objective(rival.run(case)) == pytest.approx(case.quality(case.weight), rel=1e-3)
