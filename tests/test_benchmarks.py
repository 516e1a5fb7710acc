"""The benchmark harness, on a workload small enough to take no time. Nothing here depends on a timing."""

import itertools
import json
from unittest import mock

import pytest
import torch

import lobcod_ops
from benchmarks import report, run, sweep
from benchmarks.harness import Result, Settings, compare, measure
from benchmarks.interfaces import INTERFACES
from benchmarks.workloads import WORKLOADS, Layer, Workload, build, density
from lobcod_ops import reference

SMALL = Workload((64, 1, 20, 24), (Layer(16, (3, 4), 2, (1, 2), 0.3), Layer(24, (3, 3), 1, 1, 0.1)), 2, "relu", 3, 2)
SETTINGS = Settings(torch.device("cpu"), "float32", rivals=("eager", "eager_channels_last"))


@pytest.fixture(scope="module")
def inputs():
    return build(SMALL)


def test_inputs_have_the_stated_densities_and_norm(inputs):
    assert [density(code) for code in inputs.codes()] == pytest.approx([0.3, 0.1], abs=0.02)
    impulses = torch.eye(20 * 24).view(-1, 1, 20, 24)
    matrix = torch.conv2d(impulses, inputs.weights[0], None, 2, (1, 2)).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2) == pytest.approx(1, abs=0.01)


def test_the_ratio_is_against_the_fastest_rival_and_ignores_a_wrong_result():
    times = {"eager": 9.0, "compiled_graph": 6.0, "ours": 3.0, "ours_graph": 2.0}
    assert Result("small", "train", 2, median_ms=times).ratio == 3
    assert Result("small", "train", 2, median_ms=times, failures={"ours_graph": "wrong"}).ratio == 2


@pytest.mark.parametrize("mode", ["forward", "train"])
def test_a_wrong_result_gets_no_ratio(inputs, mode):
    right = lobcod_ops.ml_lobcod
    with mock.patch("lobcod_ops.ml_lobcod", lambda *args, **kwargs: [1.001 * c for c in right(*args, **kwargs)]):
        result = measure("small", inputs, mode, SETTINGS, rounds=1)
    assert result.ours_failed
    assert result.ratio is None
    assert "ours failed" in report.table([result], SETTINGS)


def test_a_rival_that_raises_is_recorded(inputs):
    settings = Settings(torch.device("cpu"), "float32", rivals=("eager", "compiled"))
    with mock.patch("torch.compile", side_effect=RuntimeError("no compiler")):
        result = measure("small", inputs, "forward", settings, rounds=1)
    assert result.failures == {"compiled": "RuntimeError: no compiler"}
    assert set(result.median_ms) == {"eager", "ours"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["host", "gpu"])
def test_the_command_writes_every_contender(device, tmp_path, capsys):
    options = ["--device", device, "--workloads", "small", "--rivals", "eager", "--rounds", "1"]
    with mock.patch.dict(WORKLOADS, small=SMALL):
        assert run.main([*options, "--out", str(tmp_path / "results.json")]) == 0
    data = json.loads((tmp_path / "results.json").read_text())
    assert data["hardware"] in capsys.readouterr().out
    assert [result["mode"] for result in data["results"]] == ["forward", "train"]
    graphed = {"eager_graph", "ours_graph"} if device == "cuda" else set()
    for result in data["results"]:
        assert result["failures"] == {}
        assert set(result["median_ms"]) == {"eager", "ours"} | graphed


def test_the_sweep_draws_the_same_cases_and_covers_what_it_claims():
    cases = [sweep.draw_case(family, number) for family in sweep.FAMILIES for number in range(16)]
    assert cases[-1] == sweep.draw_case("any", 15) != sweep.draw_case("any", 15, seed=1)
    assert {(case.interface, case.channels_last, case.threads) for case in cases} == set(
        itertools.product(INTERFACES, (False, True), (1, 2))
    )
    assert {case.workload.layers[0].density for case in cases} == set(sweep.DENSITIES)


@pytest.mark.parametrize("interface", INTERFACES)
def test_each_interface_is_checked_before_it_is_timed(interface):
    line = build(Workload((2, 3, 40), (Layer(8, (5,), 2, 2, 0.3),), 1, "soft"))
    with mock.patch("benchmarks.harness.time_in_turn", return_value={"eager": 6, "eager_channels_last": 4, "ours": 2}):
        assert compare(line, interface, "train", SETTINGS, 1, "ours_channels_last")["ratio"] == 2
        wrong = mock.patch.dict(reference.SHRINKS, soft=reference.SHRINKS["relu"])
        with wrong, pytest.raises(ArithmeticError, match="differs from PyTorch"):
            compare(line, interface, "forward", SETTINGS, 1)
