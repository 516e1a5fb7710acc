"""How the Triton backend selects a layer's configuration. The clock is simulated."""

import pytest
import torch

pytest.importorskip("triton")

from equivalence import convolution_precision
from lobcod_ops.backends import race
from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.backends.triton import TritonKernels, tuning
from lobcod_ops.backends.triton.kernels.arithmetic import FLOAT32, TF32
from lobcod_ops.backends.triton.launch import Card, card_of
from lobcod_ops.backends.triton.plans import Configuration, Method
from lobcod_ops.geometry import fit

CPU = torch.device("cpu")
HOPPER = Card(90, 2, 227 << 10)
LAYER = fit((2, 64, 8, 32), (64, 64, 3, 3), (1, 1), (1, 1), "x", "weight")
LARGE_LAYER = LAYER._replace(batch=64)


def search(monkeypatch, get_cost, get_error=lambda configuration, signal: 0.0):
    """The selected configuration and the verdict, where PyTorch's operators take a configuration's cost and error."""
    monkeypatch.setattr(tuning, "_MIN_MULTIPLY_COUNT_FOR_METHODS", 0)
    configurations = []

    class FakeKernels(PlainKernels):
        def __init__(self, geometry, dtype, device, configuration):
            super().__init__(geometry, dtype, device)
            configurations.append(configuration)

        def analysis(self, signal, weight, epilogue):
            return super().analysis(signal, weight, epilogue) * (1 + get_error(configurations[-1], signal))

    trial = race.Trial(LAYER, torch.float32, CPU)
    verdict = tuning.Tuner(FakeKernels, trial, HOPPER, lambda _: get_cost(configurations[-1])).run_search()
    return tuning.parse_configuration(verdict.name), verdict


def get_cost_favouring_tma(configuration):
    return 100 - 10 * configuration.analysis - 10 * configuration.synthesis


def test_search_selects_each_choice_separately(monkeypatch):
    def get_cost(configuration):
        analysis, synthesis, correlates_strips = configuration
        return (50, 40, 30, 35)[analysis] + (50, 40, 45, 30)[synthesis] - 10 * correlates_strips

    assert search(monkeypatch, get_cost)[0] == Configuration(Method.STRIPS, Method.TMA, correlates_strips=True)


def test_default_stays_unless_clearly_slower(monkeypatch):
    assert search(monkeypatch, lambda configuration: 100 - (configuration != tuning.DEFAULT))[0] == tuning.DEFAULT


def test_inaccurate_method_is_not_selected(monkeypatch):
    with pytest.warns(UserWarning, match="failed its trial"):
        selected, verdict = search(monkeypatch, get_cost_favouring_tma, lambda c, _: 0.01 * (c.analysis == Method.TMA))
    assert selected == Configuration(Method.STRIPS, Method.TMA)
    assert verdict.has_failure


def test_inaccurate_fallback_is_not_selected(monkeypatch):
    with pytest.warns(UserWarning, match="failed its trial"):
        selected, _ = search(monkeypatch, get_cost_favouring_tma, lambda _, signal: float(signal.abs().max() < 1e-20))
    assert selected == tuning.DEFAULT


@pytest.mark.parametrize(
    ("geometry", "card", "precision", "is_deterministic", "is_tuned"),
    [
        (LARGE_LAYER, HOPPER, TF32, False, True),
        (LARGE_LAYER, HOPPER, TF32, True, False),
        (LARGE_LAYER, HOPPER, FLOAT32, False, False),
        (LARGE_LAYER, HOPPER._replace(capability=80), TF32, False, False),
        (LARGE_LAYER._replace(atoms=68), HOPPER, TF32, False, False),
        (LAYER, HOPPER, TF32, False, False),
    ],
    ids=["wide", "deterministic", "ieee", "ampere", "unaligned", "small"],
)
def test_only_large_tf32_layers_on_hopper_are_tuned(monkeypatch, geometry, card, precision, is_deterministic, is_tuned):
    monkeypatch.setattr(tuning, "card_of", lambda _: card)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    monkeypatch.setattr(race, "get_verdict", lambda *_: race.Verdict("[1, 3, true]", ""))
    expected = Configuration(Method.COPIES, Method.TMA, correlates_strips=True) if is_tuned else tuning.DEFAULT
    assert tuning.select_configuration(PlainKernels, geometry, precision.value, CPU) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [((32, 64, 32, 32), (128, 64, 3, 3), (1, 1), (1, 1)), ((8, 64, 31, 432), (64, 64, 3, 12), (2, 2), (0, 5))]
)
def test_every_candidate_matches_float64_on_hopper(layer):
    device, geometry = torch.device("cuda", 0), fit(*layer, "x", "weight")
    if not tuning.is_tunable(geometry, card_of(device)):
        pytest.skip("needs Hopper")
    with convolution_precision(tf32=True):
        trial = race.Trial(geometry, torch.float32, device)
        verdict = tuning.Tuner(TritonKernels, trial, card_of(device), race.measure_microseconds).run_search()
    assert not verdict.has_failure, verdict.reason
