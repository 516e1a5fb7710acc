from dataclasses import replace

import pytest
import torch

from sed.models import Prediction
from sed.recipes import Decoding, Features, Recipe, Training
from sed.training import calibration
from sed.training.batches import Clips

RECIPE = Recipe(Features(mels=4, frames=400), decoding=Decoding(threshold=0.5))


@pytest.fixture
def choose(monkeypatch):
    """With a stand-in for a network: a clip's four bands are the logits of four classes."""

    def predict(ensemble, batches):
        frames = torch.cat(list(batches)).mT.sigmoid()
        return Prediction(frames, frames.amax(1))

    monkeypatch.setattr(calibration, "predict", predict)
    tags = torch.zeros(40, 4)
    tags[:20, :3] = tags[:3, 3] = 1
    logits = torch.full((40, 4, 400), -10.0)
    logits[:20, 0, 100:300] = 10  # Long and sure.
    logits[:20, 1, 100:120] = -1  # Short and unsure, at 0.27.
    logits[:20, 2, 100:120], logits[20:, 2, :40] = 0.5, 0.1  # At 0.62, and at 0.52 in clips without it.
    logits[:3, 3, 100:300] = 10  # Rare.
    clips = Clips(("long", "unsure", "restless", "rare"), logits, tags, logits[:0], torch.arange(40))
    return lambda recipe: calibration.choose_decoding([], clips, recipe)


def test_each_class_gets_the_settings_that_its_tags_call_for(choose):
    assert choose(RECIPE) == {
        "long": Decoding(threshold=0.5, tag_threshold=0.7, median_seconds=0.5),
        "unsure": Decoding(threshold=0.25, tag_threshold=0.25, median_seconds=0.25),
        "restless": Decoding(threshold=0.5, tag_threshold=0.6, median_seconds=0.25),
        "rare": RECIPE.decoding,
    }


def test_a_recipe_can_switch_it_off(choose):
    assert set(choose(replace(RECIPE, training=Training(choose_decoding=False))).values()) == {RECIPE.decoding}


def test_a_long_recordings_tags_are_checked_against_its_likeliest_clip():
    clips = Clips((), torch.empty(0), torch.empty(0), torch.empty(0), torch.tensor([7, 7, 2]))
    assert clips.by_recording(torch.tensor([[1.0, 4], [3, 2], [5, 6]])).tolist() == [[5, 6], [3, 4]]


@pytest.mark.parametrize(("recordings", "clips_each", "rare"), [(100, 180, 30), (20_000, 1, 12)])
@pytest.mark.parametrize("rare_tag", [0, 1])
def test_a_large_set_is_sampled_without_losing_what_is_rare(recordings, clips_each, rare, rare_tag):
    numbers = torch.arange(recordings).repeat_interleave(clips_each)
    tags = ((numbers[:, None] < rare) == rare_tag).float()
    sample = calibration._sample(Clips(("a",), tags, tags, tags[:0], numbers))
    assert (sample.by_recording(sample.tags) == rare_tag).sum() >= 10
    assert 2000 <= len(sample.weak) <= 2000 + 20 * clips_each
