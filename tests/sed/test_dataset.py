import os
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from sed.cache import CachedClips, FeatureCache
from sed.dataset import UNLABELLED, WEAK, audio_folder, load_clips, table_path
from sed.errors import InputError
from sed.features import Recording
from sed.recipes import Features

ONE_SECOND = Features(mels=16, frames=40)


def write_noise(path, seconds=1.0, gain=0.1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, gain * np.random.default_rng(0).standard_normal(round(16_000 * seconds)), 16_000)
    return path


def read(cache, audio):
    clips = CachedClips(cache, cache.clips_of(audio))
    return clips[torch.arange(len(clips))].float()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.fixture
def cache(tmp_path):
    return FeatureCache(ONE_SECOND, tmp_path / "cache")


def test_audio_is_read_only_once_and_its_folder_is_left_alone(tmp_path, cache, monkeypatch):
    audio = write_noise(tmp_path / "data" / "a.wav")
    first = read(cache, audio)
    torch.testing.assert_close(first[0], torch.cat(list(Recording.of_file(audio, ONE_SECOND)), 1), atol=0.03, rtol=0)
    monkeypatch.delattr(Recording, "of_file")
    assert torch.equal(read(cache, audio), first)
    assert files_in(audio.parent) == [audio]


def test_changed_audio_is_noticed_even_with_the_same_size_and_date(tmp_path, cache):
    audio = write_noise(tmp_path / "a.wav")
    before, status = read(cache, audio), audio.stat()
    while audio.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock may tick slowly.
        os.utime(write_noise(audio, gain=0.01), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (before - read(cache, audio)).mean() == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize("change", [{"sample_rate": 8000}, {"window": 512}, {"hop": 500}, {"mels": 8}, {"frames": 50}])
def test_changed_settings_are_noticed(tmp_path, cache, change):
    audio, settings = write_noise(tmp_path / "a.wav"), replace(ONE_SECOND, **change)
    read(cache, audio)
    assert torch.equal(*(read(FeatureCache(settings, folder), audio) for folder in (cache.folder, tmp_path / "new")))


@pytest.mark.parametrize("spoil", [lambda b: b"", lambda b: bytes(4), lambda b: b[:-4], lambda b: bytes(9) + b[9:]])
def test_a_damaged_entry_is_made_again(tmp_path, cache, spoil):
    audio = write_noise(tmp_path / "a.wav")
    before, (entry,) = read(cache, audio), files_in(cache.folder)
    entry.write_bytes(spoil(entry.read_bytes()))
    assert torch.equal(read(cache, audio), before)


def test_audio_that_fails_half_way_leaves_no_entry(tmp_path, cache):
    audio = write_noise(tmp_path / "a.flac", seconds=50)
    audio.write_bytes(audio.read_bytes()[: audio.stat().st_size // 2])
    with pytest.raises(InputError, match="no readable audio"):
        read(cache, audio)
    assert not files_in(cache.folder)


def test_only_entries_that_nobody_asks_for_are_removed(tmp_path, cache):
    used, unused = (write_noise(tmp_path / name) for name in ("a.wav", "b.wav"))
    clips = [cache.clips_of(audio)[0] for audio in (used, unused)]
    other = write_noise(clips[0][0].with_name("other.wav"))
    for path in files_in(cache.folder):
        os.utime(path, (0, 0))
    cache.clips_of(used)
    cache.remove_unused()
    assert set(files_in(cache.folder)) == {clips[0][0], other}
    with pytest.raises(InputError, match="cleared during training"):
        cache.read(*clips[1])


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch, caplog):
    audio = write_noise(tmp_path / "a.wav")
    with pytest.raises(OSError, match="set LOBCOD_CACHE"):
        read(FeatureCache(ONE_SECOND, audio), audio)
    monkeypatch.delenv("LOBCOD_CACHE")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: audio / name)
    assert len(read(FeatureCache(ONE_SECOND), audio)) == 1 and "features are not kept" in caplog.text


def test_a_class_that_is_never_absent_is_named(tmp_path, cache, caplog):
    for name in "ab":
        write_noise(audio_folder(tmp_path, WEAK) / f"{name}.wav")
    table_path(tmp_path, WEAK).parent.mkdir(parents=True)
    table_path(tmp_path, WEAK).write_text("filename\tevent_labels\na.wav\thum,dog\nb.wav\thum\n")
    load_clips(tmp_path, cache, with_unlabelled=False)
    assert "every clip is tagged hum;" in caplog.text


@pytest.mark.parametrize("begin_at", [0, 0.5])
def test_long_short_silent_and_missing_clips(tmp_path, cache, caplog, begin_at):
    folder = audio_folder(tmp_path, WEAK)
    for name, seconds, gain in [("long", 2.5, 0.1), ("short", 1e-4, 0.1), ("silent", 1, 0)]:
        write_noise(folder / "sub" / f"{name}.wav", seconds, gain)
    table_path(tmp_path, WEAK).parent.mkdir(parents=True)
    table_path(tmp_path, WEAK).write_text("filename,event_labels\nlong.wav,a\ngone.wav,A\nshort.wav,b\nsilent.wav,\n")
    table_path(tmp_path, UNLABELLED).write_text("filename\ngone.wav\n")

    clips = load_clips(tmp_path, cache, with_unlabelled=True, begin_at=begin_at)
    assert clips.classes == ("A", "a", "b") and clips.recordings.tolist() == [0, 0, 0, 1, 2]
    assert clips.tags.tolist() == [[0, 1, 0]] * 3 + [[0, 0, 1], [0, 0, 0]]
    assert clips.weak[torch.arange(5)].isfinite().all() and not len(clips.unlabelled)
    for message in ("skipped 1 of 4", "no usable clip is tagged A", "are two classes", "skipped all unlabelled"):
        assert message in caplog.text
