"""A file is read to its end or named as unreadable, whatever its header says."""

import io
import struct

import numpy as np
import pytest
import soundfile

from sed.audio import file_blocks
from sed.errors import InputError

RATE, SECONDS, CLICK_SECONDS = 44_100, 6, 5.8
ID3V1, ID3V2 = b"TAG" + bytes(125), b"ID3\3\0\0\0\1\0\0" + bytes(2**14)
PICTURE = np.random.default_rng(1).bytes(20_000)


def encoded(suffix):
    """Noise, which takes many bits, and then a tone, which takes few, with a click near its end."""
    samples = 0.1 * np.sin(0.05 * np.arange(SECONDS * RATE))
    samples[:RATE] = 0.1 * np.random.default_rng(0).standard_normal(RATE)
    samples[round(CLICK_SECONDS * RATE)] = 0.95
    soundfile.write(content := io.BytesIO(), samples, RATE, format=suffix)
    return content.getvalue()


def without_length(mp3):
    return mp3[mp3.index(mp3[:2], 4) :]


def build_ape_tag(has_header):
    item = struct.pack("<II", len(PICTURE), 2) + b"Cover Art (Front)\0" + PICTURE
    header, footer = (
        struct.pack("<8s4I8x", b"APETAGEX", 2000, len(item) + 32, 1, has_header << 31 | is_header << 29)
        for is_header in (True, False)
    )
    return header * has_header + item + footer


@pytest.fixture
def read(tmp_path):
    def samples_of(suffix, content):
        (tmp_path / f"a.{suffix}").write_bytes(content)
        return np.concatenate(list(file_blocks(tmp_path / f"a.{suffix}", RATE)))

    return samples_of


@pytest.mark.parametrize(
    ("prefix", "suffix"), [(b"", b""), (ID3V2, b""), (b"", build_ape_tag(True))], ids=["bare", "tagged", "ape"]
)
def test_an_mp3_without_a_length_is_read_to_its_end_and_keeps_time(read, prefix, suffix):
    samples = read("mp3", prefix + without_length(encoded("mp3")) + suffix)
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.06)
    assert samples.argmax() / RATE == pytest.approx(
        CLICK_SECONDS, abs=0.03
    )  # The encoder's delay is not stated either.


@pytest.mark.parametrize("suffix_tag", [b"", ID3V1], ids=["last", "before_id3v1"])
@pytest.mark.parametrize("has_header", [True, False])
def test_mp3_with_a_large_ape_tag_is_read_at_every_length(read, has_header, suffix_tag):
    # At a few lengths in each frame of 1152 samples, the decoder leaves the last frame unread.
    for sample_count in range(23_000, 24_152, 32):
        soundfile.write(content := io.BytesIO(), 0.1 * np.sin(0.05 * np.arange(sample_count)), RATE, format="mp3")
        assert len(read("mp3", content.getvalue() + build_ape_tag(has_header) + suffix_tag)) == sample_count


@pytest.mark.parametrize("between", [b"", ID3V1 + ID3V2, build_ape_tag(True)], ids=["bare", "tagged", "ape"])
def test_joined_mp3s_are_read_one_after_another(read, between):
    mp3 = encoded("mp3")
    np.testing.assert_allclose(read("mp3", mp3 + between + mp3), np.tile(read("mp3", mp3), 2), atol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "change"),
    [
        ("flac", lambda content: content + ID3V1),
        ("mp3", lambda content: content + b"APETAGEX" + PICTURE),
        ("mp3", lambda content: content + ID3V2),
        ("mp3", lambda content: content + b"\xff" * 9000),
        ("mp3", lambda content: ID3V2 + bytes(500) + content),
        ("wav", lambda content: content + b"id3 " + len(PICTURE).to_bytes(4, "little") + PICTURE),
        ("wav", lambda content: content + bytes(9000)),
    ],
)
def test_tags_and_padding_change_nothing(read, suffix, change):
    content = encoded(suffix)
    np.testing.assert_allclose(read(suffix, change(content)), read(suffix, content), atol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("wav", lambda content: content[:40] + (2 * RATE).to_bytes(4, "little") + content[44:], "after the 1.0 s"),
        ("flac", lambda content: 2 * content, "goes on after the 6.0 s"),
        ("ogg", lambda content: content + encoded("ogg"), "goes on after the 6.0 s"),
        ("ogg", lambda content: content[:10_000] + bytes(500) + content[10_500:], "s of it cannot be decoded"),
        ("mp3", lambda content: b"<html>Not found</html>" * 99, "Format not recognised"),
        ("raw", lambda content: content[44:], "Format not recognised"),
    ],
)
def test_what_cannot_be_read_whole_is_named(read, suffix, change, message):
    with pytest.raises(InputError, match=message):
        read(suffix, change(encoded(suffix.replace("raw", "wav"))))
