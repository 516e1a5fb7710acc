"""The rules of the race, with made-up back ends and a made-up clock."""

import pytest
import torch

from lobcod_ops.backends.plain import PlainKernels
from lobcod_ops.backends.race import Trial, first_sound, race
from lobcod_ops.geometry import fit

CPU = torch.device("cpu")
TRIAL = Trial(fit((2, 3, 9, 9), (5, 3, 3, 3), (1, 1), (1, 1), "x", "weight"), torch.float32, CPU)


def contestant(label, change=lambda code: code):
    class Contestant(PlainKernels):
        name = label

        def analysis(self, signal, weight, epilogue):
            return change(super().analysis(signal, weight, epilogue))

    return Contestant


def run(able, *laps):
    """`laps` are the forward and backward times of PyTorch's operators, then of each back end that gets timed."""
    times = iter(time for lap in laps for time in lap)
    return race(able, TRIAL, lambda work: next(times))


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ((5, 9), (6, 9), "first"),
        ((5, 9), (6, 7), "second"),
        ((9, 30), (11, 20), "reference"),
        ((11, 1), (9, 19), "second"),  # The first would slow inference down.
    ],
)
def test_the_fastest_training_step_wins_unless_its_forward_loses_to_pytorch(first, second, winner):
    choice = run([contestant("first"), contestant("second")], (10, 20), first, second)
    assert choice.name == winner
    assert "reference 10 + 20" in choice.reason


def no_compiler(code):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda code: 1.01 * code, "differs"), (lambda code: code * torch.nan, "differs"), (no_compiler, "no C compiler")],
)
def test_a_faulty_back_end_is_left_out_with_the_cause(change, cause):
    with pytest.warns(UserWarning, match=f"faulty back end failed its trial.*{cause}"):
        choice = run([contestant("faulty", change), contestant("sound")], (10, 20), (5, 5))
    assert choice.name == "sound"
    assert cause in choice.reason


def test_deterministic_mode_takes_the_first_sound_back_end():
    faulty = contestant("faulty", no_compiler)
    with pytest.warns(UserWarning, match="no C compiler"):
        assert first_sound([faulty, contestant("second"), contestant("third")], TRIAL).name == "second"
        assert first_sound([faulty], TRIAL).name == "reference"


@pytest.mark.parametrize("signal", [(10**6, 1, 8, 8), (1, 1, 3000, 4000), (2, 1, 1, 10**8)])
def test_a_trial_is_small_and_leaves_the_random_state_alone(signal):
    before = torch.get_rng_state()
    trial = Trial(fit(signal, (16, 1, 1, 3), (1, 2), (0, 1), "x", "weight"), torch.float32, CPU)
    assert 2**23 <= trial.code.numel() <= 2**24
    assert torch.equal(torch.get_rng_state(), before)
