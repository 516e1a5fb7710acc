"""The LoBCoD kernel on signals of many tiles: each instruction set and number of threads."""

import _thread
import os
import random
import threading

import pytest
import torch

from equivalence import require
from lasso import normal, objectives, unit_atoms
from lobcod_ops import reference, solve
from lobcod_ops.solvers import lobcod

MANY_TILES = {
    "image": (normal(1, 1, 200, 190), unit_atoms(11, 1, 4, 3), 1.5, {}),
    "masked_batch": (normal(3, 3, 70, 75), unit_atoms(17, 3, 5, 5), 1.2, {"stride": 2, "mask": normal(70, 75)}),
    "wide": (normal(1, 130, 27, 30), unit_atoms(9, 130, 5, 5), 1.5, {"padding": 2}),
    "long_atoms": (normal(1, 1, 12000), unit_atoms(3, 1, 300), 2.0, {"padding": 100}),
    "column": (normal(1, 1, 1500, 2), unit_atoms(4, 1, 6, 1), 1.0, {}),
}


@pytest.fixture(autouse=True)
def kernel():
    require("cpu")


def check_certificate(x, weight, lam, mask=None, **geometry):
    """The optimality conditions over the whole code, in float64, which show that no skipped needle was needed."""
    solution = solve(x, weight, lam, mask=mask, method="lobcod", tolerance=1e-6, **geometry)
    code, importance = solution.code.double(), None if mask is None else mask.double() ** 2
    pull = reference.step(x.double(), code, weight.double(), 0.0, shrink="none", mask=importance, **geometry) - code
    assert solution.converged
    assert pull.abs().max() < 1.02 * lam
    assert ((pull - lam * code.sign()) * (code != 0)).abs().max() < 0.02 * lam
    found = float(objectives(x, weight, lam, code, mask=mask, **geometry).sum())
    assert solution.objective == pytest.approx(found, rel=1e-5)


@pytest.fixture(params=["avx512", "avx2", "portable", "emulated512"])
def instruction_set(request, monkeypatch):
    from lobcod_ops.backends.cpu import INSTRUCTION_SETS

    if request.param not in INSTRUCTION_SETS:
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setenv("LOBCOD_CPU_ISA", request.param)


def random_problems(count):
    draw = random.Random(0).randint
    for _ in range(count):
        kernel, channels = (draw(1, 9), draw(1, 19)), draw(1, 4)
        x = normal(draw(1, 2), channels, *(n + draw(0, 40) for n in kernel))
        options = {"stride": (draw(1, 4), draw(1, 4)), "padding": (draw(0, 3), draw(0, 1) * draw(0, 20))}
        options["mask"] = normal(*x.shape, seed=2) if draw(0, 1) else None
        yield x, unit_atoms(draw(1, 20), channels, *kernel), 1.3, options


def test_every_instruction_set(instruction_set):
    for x, weight, lam, options in [*MANY_TILES.values(), *random_problems(25)]:
        check_certificate(x, weight, lam, **options)


def test_a_few_sweeps_lower_the_objective_and_report_it(instruction_set, monkeypatch):
    """Short enough to run under the sanitizers."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for x, weight, lam, options in [MANY_TILES["image"], *random_problems(15)]:
        cold = solve(x, weight, lam, method="lobcod", max_iterations=1, **options)
        warm = solve(x, weight, lam, method="lobcod", max_iterations=5, code=cold.code, **options)
        assert warm.objective < cold.objective or cold.converged
        assert warm.objective == pytest.approx(float(objectives(x, weight, lam, warm.code, **options).sum()), rel=1e-5)


@pytest.mark.parametrize("case", MANY_TILES)
def test_threads_and_pauses_change_no_bit(monkeypatch, case):
    x, weight, lam, options = MANY_TILES[case]
    expected = solve(x, weight, lam, method="lobcod", **options)
    for threads, seconds in (1, 0.0), (2, 0.0), (3, 0.001), (7, 1.0):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr(lobcod, "_SECONDS_A_CALL", seconds)
        found = solve(x, weight, lam, method="lobcod", **options)
        assert torch.equal(found.code, expected.code)
        assert found[1:4] == expected[1:4]


def test_a_sample_does_not_depend_on_its_batch():
    x, weight, lam, options = MANY_TILES["masked_batch"]
    assert torch.equal(solve(x, weight, lam, **options).code[2], solve(x[2], weight, lam, **options).code)


@pytest.mark.parametrize(("lam", "method"), [(0.1, "fista"), (2.0, "lobcod")])
def test_auto_leaves_dense_codes_of_large_atoms_to_fista(lam, method):
    x, weight = normal(2, 32, 8, 8), unit_atoms(16, 32, 3, 3)
    assert torch.equal(solve(x, weight, lam).code, solve(x, weight, lam, method=method).code)


def test_ctrl_c_ends_an_endless_solve():
    x, weight, _, _ = MANY_TILES["image"]
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        solve(x, weight, 1e-4, method="lobcod", tolerance=0, max_iterations=10**30)


@pytest.mark.skipif(not os.environ.get("LOBCOD_TEST_HUGE"), reason="needs 10 GB; set LOBCOD_TEST_HUGE=1")
def test_a_code_with_more_than_2_to_the_31_elements():
    x, weight = torch.zeros(1, 1, 2**23 + 1024), unit_atoms(256, 1, 32)
    x[..., -100:-68] = 3 * weight[200]
    code = solve(x, weight, 1.0, method="lobcod").code
    assert code[0, 200, -69] == pytest.approx(2, abs=0.05)
