import pytest
import torch

from sed.models import Prediction
from sed.recipes import Recipe, Training
from sed.training.labelling import UNKNOWN, label_frames


def during(*spans):
    flags = torch.zeros(400)
    for start, end in spans:
        flags[start:end] = 1
    return flags


def labels(low, belief, high=0.0, tag=None, audible_share=0.4):
    """Of one class in one clip, whose low and high bands rise by so many dB. With a `tag`, it is unlabelled."""
    log_mels = torch.full((1, 8, 400), -50.0)
    log_mels[0, :4] += low
    log_mels[0, 4:] += high
    teacher = Prediction(belief[None, :, None], torch.tensor([[tag or 0.0]]))
    recipe = Recipe(training=Training(audible_share=audible_share))
    return label_frames(log_mels, teacher, torch.ones(int(tag is None), 1), recipe)[0, 0]


def test_a_pause_ends_a_label_and_a_dip_does_not():
    sound, belief = 20 * during((100, 140), (144, 180), (200, 240)), 0.9 * during((90, 250))
    assert torch.equal(labels(sound, belief), during((100, 180), (200, 240)))
    assert torch.equal(labels(sound, belief, audible_share=0), during((90, 250)))


def test_a_faint_suspicion_is_enough_but_loudness_alone_is_not():
    belief = 0.001 + 0.03 * during((100, 200)) + 0.07 * during((100, 120))
    assert torch.equal(labels(20 * during((100, 200), (300, 320)), belief), during((100, 200)))


@pytest.mark.parametrize(
    ("sure_until", "faint", "ends"),
    [(150, 0.2, (150, 150)), (150, 0.3, (300, 150)), (220, 0.2, (300, 300)), (220, 0.1, (300, 220))],
)
@pytest.mark.parametrize("other_tag", [0.0, 1.0])
def test_a_brief_sound_and_an_overlapped_one_need_more_belief(sure_until, faint, ends, other_tag):
    log_mels = (20 * during((100, 300)) - 50).expand(1, 8, -1)
    frames = torch.stack(
        [during((100, sure_until)) + faint * during((sure_until, 300)), 0.9 * during((140, 300))], dim=1
    )[None]
    found = label_frames(log_mels, Prediction(frames, torch.ones(1, 2)), torch.tensor([[1.0, other_tag]]), Recipe())
    assert torch.equal(found[0], torch.stack([during((100, ends[int(other_tag)])), other_tag * during((140, 300))]))


def test_a_sound_in_other_bands_does_not_fill_a_pause():
    belief = 0.3 * during((100, 300)) + 0.7 * during((100, 180))
    assert torch.equal(labels(30 * during((100, 180)), belief, high=10 * during((250, 270))), during((100, 180)))


def test_a_sound_that_never_rises_above_the_floor_is_labelled_only_where_the_teacher_is_sure():
    belief = 0.5 * during((100, 300)) + 0.4 * during((100, 200))
    assert torch.equal(labels(0.0, belief), during((100, 200)).clamp_min(UNKNOWN))


def test_a_sound_that_fills_its_clip_is_not_absent_outside_another():
    """Nor are its quiet frames present, since a teacher that fires through a sound's pauses looks the same."""
    found = labels(0.0, 0.9 * torch.ones(400), high=30 * during((100, 180)))
    assert torch.equal(found, during((100, 180)).clamp_min(UNKNOWN))


@pytest.mark.parametrize(("tag", "values"), [(0.1, [0]), (0.5, [UNKNOWN]), (0.9, [0, 1])])
def test_an_unlabelled_clip_teaches_only_where_the_teacher_is_sure(tag, values):
    assert labels(20 * during((100, 200)), 0.9 * during((100, 200)), tag=tag).unique().tolist() == values
