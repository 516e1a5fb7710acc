import gc
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from sed.errors import InputError
from sed.models import SYSTEMS, Detector, predict
from sed.models.attention import AttentionHead
from sed.models.encoders import ContextGate
from sed.models.front_end import FrontEnd
from sed.models.gru import BidirectionalGRU
from sed.recipes import PAPER, Features, load_recipe


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(3, 11, 5), (1, 1, 5)])
def test_gru_equals_torchs_in_values_and_gradients(shape):
    ours = BidirectionalGRU(5, 4, layers=2).double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    found, expected = ours(x), ours.gru(x)[0]
    torch.testing.assert_close(found, expected)
    seed, inputs = torch.randn_like(expected), [x, *ours.parameters()]
    torch.testing.assert_close(torch.autograd.grad(found, inputs, seed), torch.autograd.grad(expected, inputs, seed))


@pytest.mark.parametrize("attention", ["classes", "time", "shared", "probability", "mean"])
def test_tags_are_the_weighted_mean_of_the_frames(attention):
    head, x = AttentionHead(6, 3, attention), torch.randn(2, 9, 6)
    frames, tags = head(x)
    weights = {
        "classes": lambda: head.attend(x).softmax(2),
        "time": lambda: head.attend(x).softmax(1),
        "shared": lambda: frames.logit().softmax(2),
        "probability": lambda: frames,
        "mean": lambda: torch.ones_like(frames),
    }[attention]()
    torch.testing.assert_close(tags, (frames * weights).sum(1) / weights.sum(1))


def test_paper_recipe_has_the_sizes_of_the_paper():
    detector = Detector(SYSTEMS["mrnn-att"], PAPER, classes=10)
    with torch.no_grad():
        codes = detector.encoder.network.codes(torch.zeros(1, 1, 64, 864))
    assert [code.shape[1:] for code in codes] == [(64, 31, 432), (64, 15, 216), (64, 7, 108)]


@pytest.mark.parametrize(
    ("recipe", "system", "width", "frames", "gru_layers"),
    [
        ("paper", "mrnn-att", 448, 108, 2),
        ("paper", "mcrnn-att-mt", 448 + 64, 108, 2),
        ("paper", "crnn-att", 64, 108, 2),
        ("paper", "baseline", 64, 500, 1),
        ("lu", "gcrnn-att-mt", 128, 160, 2),
        ("lu", "mcrnn-att", 1536 + 128, 160, 2),
        ("default", "mcrnn-att", 256, 100, 2),
        ("default", "baseline", 128, 100, 1),
    ],
)
def test_sizes_of_the_systems(recipe, system, width, frames, gru_layers):
    recipe = load_recipe(recipe, system)
    detector = Detector(SYSTEMS[system], recipe, classes=10)
    clip = torch.zeros(1, recipe.features.mels, recipe.features.frames)
    assert predict([detector], [clip]).frames.shape == (1, frames, 10)
    assert (detector.gru.gru.input_size, detector.gru.gru.num_layers) == (width, gru_layers)
    assert any(isinstance(module, ContextGate) for module in detector.modules()) == system.startswith("g")


def test_context_gate():
    gate, x = ContextGate(3), torch.randn(2, 3, 4, 5)
    logits = torch.einsum("oc,ncmt->nomt", gate.gate.weight[..., 0, 0], x) + gate.gate.bias[:, None, None]
    torch.testing.assert_close(gate(x), logits.sigmoid() * x)


@pytest.mark.parametrize(
    ("poolings", "message"),
    [
        (((2, 2), (2, 2), (2, 2)), "gives 12 frames and its cnn 6"),
        (((4, 2), (4, 2), (4, 1)), "leave 0 bands"),
        (((2, 2),), "one of its poolings for each"),
    ],
)
def test_a_cnn_that_does_not_fit_is_refused(small_recipe, poolings, message):
    with pytest.raises(InputError, match=message):
        Detector(SYSTEMS["mcrnn-att"], replace(small_recipe, cnn=replace(small_recipe.cnn, poolings=poolings)), 2)


def test_front_end_standardises_and_ignores_gain_in_its_second_channel():
    front_end, log_mels = FrontEnd(Features(mels=4)), 7 * torch.randn(300, 4, 40) - 30
    front_end.fit(log_mels.split(64))
    features = front_end(log_mels)
    torch.testing.assert_close(
        torch.std_mean(features[:, 0]), (torch.tensor(1.0), torch.tensor(0.0)), rtol=0, atol=1e-3
    )
    torch.testing.assert_close(front_end(log_mels + 20)[:, 1], features[:, 1])


def test_front_end_keeps_no_tensor_for_each_batch():
    """They would be small, but they fragment the heap by gigabytes on a large set."""
    alive = []

    def batches():
        for number in range(20):
            if number in (2, 19):
                gc.collect()
                alive.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            yield torch.randn(3, 4, 40)

    FrontEnd(Features(mels=4)).fit(batches())
    assert alive[1] <= alive[0]


def test_training_and_detection_import_no_audio_library():
    script = (
        "import sys, sed.training.loop, sed.detection;"
        "assert not {'librosa', 'soundfile', 'sed_eval', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
