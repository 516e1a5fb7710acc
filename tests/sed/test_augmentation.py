import math
from dataclasses import replace

import pytest
import torch

from sed.recipes import PAPER
from sed.training.augmentation import Labelled, augment
from sed.training.labelling import UNKNOWN


def changed(log_mels, tags=None, frames=None, **settings):
    torch.manual_seed(0)
    clips = Labelled(
        log_mels, log_mels[:, :0, 0] if tags is None else tags, log_mels[:, :0] if frames is None else frames
    )
    return augment(clips, replace(PAPER.augmentation, **settings))


def test_the_papers_recipe_changes_nothing():
    log_mels = torch.randn(3, 8, 20)
    assert torch.equal(changed(log_mels).log_mels, log_mels)


def test_mixing_adds_powers_and_joins_labels():
    frames = torch.tensor([[[0, 1, UNKNOWN, UNKNOWN]], [[0, 0, 0, 1]]])
    mixed = changed(torch.zeros(2, 3, 4), torch.eye(2), frames, mix_share=1)
    torch.testing.assert_close(mixed.log_mels, torch.full((2, 3, 4), 10 * math.log10(2)))
    assert mixed.tags.all()
    assert mixed.frames.tolist() == [[[0, 1, UNKNOWN, 1]]] * 2


def test_labels_follow_their_sound_through_time():
    frames = (torch.rand(8, 1, 50) < 0.3).float()
    moved = changed(100 * frames.expand(-1, 4, -1), frames=frames, roll=True, stretch=0.3, mix_share=0.5)
    assert not torch.equal(moved.frames, frames)
    assert torch.equal(moved.log_mels[:, :1] > 50, moved.frames == 1)


def test_a_sound_that_is_stretched_out_of_its_clip_takes_its_tag_along():
    frames = torch.zeros(64, 1, 50).index_fill(2, torch.tensor([45, 46]), 1)
    moved = changed(100 * frames, torch.ones(64, 1), frames, stretch=0.3)
    assert not moved.tags.all()
    assert torch.equal(moved.tags == 1, moved.log_mels.amax(2) > 50)


def test_a_tag_stays_where_the_teacher_found_no_frame():
    nothing = torch.zeros(64, 1, 50)
    assert changed(nothing, torch.ones(64, 1), nothing, stretch=0.3).tags.all()


def test_a_tone_moves_by_at_most_the_shift():
    tone = torch.zeros(64, 16, 1).index_fill(1, torch.tensor(8), 1)
    centres = changed(tone, mel_shift=2.5).log_mels[..., 0] @ torch.arange(16.0)
    assert 2 < (centres - 8).abs().max() <= 2.5


def test_contrast_leaves_the_noise_floor():
    log_mels = torch.zeros(32, 2, 64).index_fill(2, torch.tensor(9), 23)
    found = changed(log_mels, contrast=math.log(2)).log_mels
    assert not found[..., :9].any()
    assert 13 <= found[..., 9].min() < 16 and 37 < found[..., 9].max() <= 43


@pytest.mark.parametrize(("settings", "most"), [({"mel_mask": 5}, 5), ({"low_pass_share": 1}, 6)])
def test_only_some_neighbouring_bands_go_missing(settings, most):
    log_mels = torch.zeros(64, 20, 64).index_fill(2, torch.tensor(9), 30)
    is_missing = changed(log_mels, **settings).log_mels[..., 9] < 30
    assert is_missing.sum(1).max() == most
    assert is_missing.diff(dim=1).sum(1).max() <= 2
