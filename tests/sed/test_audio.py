import librosa
import numpy as np
import pytest
import soundfile
import torch

from sed import audio, soundfiles
from sed.audio import array_blocks
from sed.errors import InputError
from sed.features import Recording
from sed.folders import find_audio, locate
from sed.recipes import Features


def log_mel(path):
    return torch.cat(list(Recording.of_file(path, Features())), dim=1)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(("window", "hop"), [(1024, 400), (511, 365), (256, 700)])
@pytest.mark.parametrize("cuts", [[], [1, 2, 2, 700, 5000]])
def test_log_mel_is_librosas_however_the_blocks_fall(window, hop, cuts):
    samples = np.random.default_rng(0).standard_normal(8100).astype(np.float32)
    power = librosa.feature.melspectrogram(y=samples, sr=16_000, n_fft=window, hop_length=hop, n_mels=32)
    blocks = Recording("noise", np.split(samples, cuts), Features(window=window, hop=hop, mels=32))
    np.testing.assert_allclose(torch.cat(list(blocks), dim=1), librosa.power_to_db(power, top_db=None), atol=1e-3)


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 8000, 1), ("flac", 44_100, 2), ("ogg", 48_000, 3), ("mp3", 44_100, 2)]
)
def test_a_file_read_in_blocks_is_the_file_read_whole(tmp_path, monkeypatch, suffix, rate, channels):
    path, time = tmp_path / f"tones.{suffix}", np.arange(2 * rate) / rate
    soundfile.write(path, 0.3 * np.sin(2 * np.pi * np.outer(time, [440, 1000, 1500][:channels])), rate)
    whole = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(1)
    monkeypatch.setattr(soundfiles, "_BLOCK_SECONDS", 0.3)
    blocks = list(audio.file_blocks(path, 16_000))
    assert len(blocks) > 5
    np.testing.assert_allclose(
        np.concatenate(blocks), librosa.resample(whole, orig_sr=rate, target_sr=16_000), atol=1e-4
    )


@pytest.mark.parametrize(
    ("samples", "message"), [([], "has no samples"), ([0.1, np.nan], "not finite"), ([1e30, 0.1], "absurdly large")]
)
def test_the_cause_of_unusable_samples_is_named(tmp_path, samples, message):
    soundfile.write(tmp_path / "a.wav", samples, 16_000, subtype="FLOAT")
    with pytest.raises(InputError, match=message):
        log_mel(tmp_path / "a.wav")


def test_a_name_in_another_encoding_is_read(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.ones(1600) / 2, 16_000)
    path = (tmp_path / "a.wav").rename(tmp_path / "k\udcfcche\t1.wav")
    assert find_audio([tmp_path]) == {r"k\xfcche\t1.wav": path}
    assert log_mel(path).shape == (64, 4)


def test_files_are_named_by_their_path_below_the_folder(tmp_path, caplog):
    touch(tmp_path, "one/a.WAV", "two/a.WAV", "two/b.m4a")
    assert list(find_audio([tmp_path])) == ["one/a.WAV", "two/a.WAV"]
    assert "ignored 1 " in caplog.text
    with pytest.raises(InputError, match="would both be listed"):
        find_audio([tmp_path / "one", tmp_path / "two"])


def test_linked_folders_are_entered_once(tmp_path):
    touch(tmp_path, "top/real/a.wav", "elsewhere/b.wav")
    for link, target in {"alias": "top/real", "loop": "top", "far": "elsewhere", "far2": "elsewhere"}.items():
        (tmp_path / "top" / link).symlink_to(tmp_path / target)
    assert list(find_audio([tmp_path / "top"])) == ["far/b.wav", "real/a.wav"]


def test_a_table_finds_files_by_a_similar_name_where_that_is_certain(tmp_path):
    found = {"a.wav": "deep/er/A.WAV", "caf\xe9.wav": "cafe\u0301.wav", "x\\b.wav": "x/b.wav", "y/c.wav": "y/c.wav"}
    touch(tmp_path, *found.values(), "x/twice.wav", "y/twice.wav")
    expected = found | {name: name for name in ("twice.wav", "c.wav", "y/b.wav")}
    assert locate(tmp_path, expected) == {name: tmp_path / path for name, path in expected.items()}


@pytest.mark.parametrize(
    ("gains", "expected_gain"), [([1, -1], 1), ([-0.5, 1], 0.75), ([0, 1, -0.5], 0.5), ([1, 0.5], 0.75)]
)
def test_channels_in_opposite_phase_do_not_cancel(gains, expected_gain):
    samples = np.concatenate([np.zeros(1_500_000), np.random.default_rng(0).uniform(-1, 1, 1_500_000)])
    blocks = list(array_blocks(np.outer(samples, gains), 16_000, 16_000))
    assert not blocks[0].any()
    np.testing.assert_allclose(np.concatenate(blocks), expected_gain * samples, atol=1e-6)
