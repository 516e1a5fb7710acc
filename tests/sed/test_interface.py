import numpy as np
import pytest
import soundfile
import torch

import sed
from sed import synthetic


@pytest.fixture(scope="module")
def detector(trained):
    return sed.load(str(trained), device="cpu")


@pytest.fixture(scope="module")
def clip(data):
    return data / synthetic.TEST_AUDIO / "test_000.wav"


def test_arrays_in_every_layout_give_the_events_of_the_file(detector, clip):
    expected, (samples, rate) = detector.detect(clip), soundfile.read(clip)
    stereo = np.stack([2 * samples, 0 * samples])
    assert expected and detector.detect(str(clip)) == expected
    for array in (
        samples,
        stereo,
        stereo.T,
        torch.tensor(stereo).requires_grad_(),
        soundfile.read(clip, dtype="int16")[0],
    ):
        assert detector.detect(array, rate) == expected


def test_probabilities_have_a_row_a_class_and_follow_the_sample_rate(detector, clip):
    samples, rate = soundfile.read(clip)
    assert detector.probabilities(samples, rate / 3).shape == (
        len(detector.classes),
        round(15 / detector.frame_seconds),
    )
    event = detector.detect(clip)[0]
    row = detector.probabilities(clip)[detector.classes.index(event.label)]
    assert event.onset <= row.argmax() * detector.frame_seconds < event.offset


def test_silence_and_a_single_sample_have_no_events(detector):
    assert detector.detect(np.zeros(200_000), 16_000) == detector.detect([0.0], 16_000) == []
    assert detector.detect(torch.zeros(9, dtype=torch.bfloat16), 16_000) == []


def test_a_picture_takes_the_place_of_no_other_kind_of_file(detector, clip, tmp_path):
    with pytest.raises(sed.InputError, match="name of a picture"):
        detector.plot(clip, out=tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(9), None, "an array needs its rate"),
        (np.zeros(9), 0, "an array needs its rate"),
        ("a.wav", 16_000, "a file has its own"),
        ("a.wav", None, "does not exist"),
        (np.zeros((2, 2, 9)), 16_000, "shape"),
        (np.zeros(9, np.int64), 16_000, "dtype int64"),
        (np.array([0.0, -9000.0]), 16_000, "reaches 9000; expected floats from -1 to 1"),
        ((np.zeros(9), 16_000), 16_000, "neither a path nor an array"),
        (np.zeros(0), 44_100, "no samples"),
        (np.full(9000, np.nan), 44_100, "not finite"),
    ],
)
def test_the_cause_of_bad_audio_is_named(detector, audio, rate, message):
    with pytest.raises(sed.InputError, match=message):
        detector.detect(audio, rate)
