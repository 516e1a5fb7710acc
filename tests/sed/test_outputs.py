"""Commands replace only their own unedited output, and `detect` keeps what it has finished."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from sed import result_table, synthetic
from sed.errors import InputError
from sed.interface import SoundDetector
from sed.outputs import OutputWriter, read_metadata
from sed.plots.curves import plot_curves
from sed.tables import read_events
from sed.training.progress import Point

NAMES = ["a.wav", "b.wav", "c.wav"]


@pytest.fixture
def detect_command(data, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("audio").mkdir()
    for index, name in enumerate(NAMES):
        shutil.copy(data / synthetic.TEST_AUDIO / f"test_00{index}.wav", Path("audio", name))
    return ["detect", trained, "audio", "--out", "events.tsv", "--audacity", "tracks"]


@pytest.fixture
def record_detections(monkeypatch):
    """Returns the list of the names that are detected from then on. `callback` runs before each."""
    detect = SoundDetector.detect

    def start_recording(callback=lambda name: None):
        names = []

        def detect_and_record(detector, path):
            callback(path.name)
            names.append(path.name)
            return detect(detector, path)

        monkeypatch.setattr(SoundDetector, "detect", detect_and_record)
        return names

    return start_recording


@pytest.mark.parametrize(
    ("name", "content"), [("events.tsv", "corrected"), ("tracks/c.wav.txt", "corrected"), ("tracks/c.wav.txt", "")]
)
def test_detect_replaces_an_edited_output_only_with_overwrite(detect_command, lobcod_sed, error_of, name, content):
    lobcod_sed(*detect_command)
    lobcod_sed(*detect_command)
    expected = Path(name).read_text()
    Path(name).write_text(content)
    assert f"{name} exists and is not unedited output" in error_of(*detect_command)
    assert Path(name).read_text() == content
    lobcod_sed(*detect_command, "--overwrite")
    assert Path(name).read_text() == expected


def test_plots_do_not_replace_other_images(detect_command, trained, error_of):
    Path("b.wav.png").write_text("photo")
    assert "b.wav.png exists" in error_of(*detect_command, "--plot", ".")
    assert "b.wav.png exists" in error_of("atoms", trained, "--out", "b.wav.png")
    assert Path("b.wav.png").read_text() == "photo" and not Path("events.tsv").exists()


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize("target", ["audio/b.wav", "run/run.json"])
def test_detect_never_replaces_an_input(detect_command, run, error_of, create_link, target):
    create_link(target, "events.tsv")
    assert "would replace the input" in error_of("detect", run, *detect_command[2:], "--overwrite")


def test_detect_rejects_two_outputs_at_one_path(detect_command, error_of):
    assert "are the same file" in error_of(*detect_command, "--out", "tracks/a.wav.txt")


def test_python_plot_replaces_an_edited_image_only_with_overwrite(detect_command, trained):
    detector, path = SoundDetector(trained), Path("plot.png")
    for _ in range(2):
        detector.plot("audio/a.wav", out=path)
    path.write_text("annotated")
    with pytest.raises(InputError, match="overwrite=True"):
        detector.plot("audio/a.wav", out=path)
    assert path.read_text() == "annotated"
    detector.plot("audio/a.wav", out=path, overwrite=True)
    assert path.read_bytes().startswith(b"\x89PNG")


def test_curves_keep_a_backup_of_an_edited_file_only(tmp_path):
    (tmp_path / "curves.png").write_text("annotated")
    for system in ("first", "second"):
        plot_curves(tmp_path / "curves.png", system, [[Point(1, 1, 0.5, None, 0.1, None, None)]])
    assert [path.read_text() for path in tmp_path.glob("curves.backup*")] == ["annotated"]


def test_writer_protects_a_copy_of_its_output(tmp_path):
    writer = OutputWriter([], overwrite=False)
    writer.write_file(tmp_path / "events.tsv", b"rows")
    with pytest.raises(InputError, match="--overwrite"):
        writer.write_file(shutil.copy(tmp_path / "events.tsv", tmp_path / "reference.tsv"), b"other rows")


def test_writer_replaces_an_empty_placeholder(tmp_path):
    (tmp_path / "tmp.x1").touch()
    OutputWriter([], overwrite=False).write_file(tmp_path / "tmp.x1", b"rows")
    assert (tmp_path / "tmp.x1").read_bytes() == b"rows"


def test_writer_recognizes_the_old_content_after_a_failed_write(tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(28, "No space left on device")

    writer, path = OutputWriter([], overwrite=False), tmp_path / "events.tsv"
    writer.write_file(path, b"old", {"version": 1})
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        writer.write_file(path, b"new", {"version": 2})
    assert read_metadata(path) == {"version": 1}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_detect_resumes_to_the_same_table(detect_command, lobcod_sed, record_detections, signal_number):
    lobcod_sed(*detect_command, "--out", "expected.tsv")
    record_detections(lambda name: name == "c.wav" and signal.raise_signal(signal_number))
    assert "--resume" in lobcod_sed(*detect_command, status=130).err
    assert list(read_events(Path("events.tsv"))) == NAMES[:2]
    Path("tracks/a.wav.txt").write_text("corrected")
    detected_names = record_detections()
    lobcod_sed(*detect_command, "--resume")
    assert detected_names == ["c.wav"] and Path("tracks/a.wav.txt").read_text() == "corrected"
    assert Path("events.tsv").read_bytes() == Path("expected.tsv").read_bytes()


def test_detect_saves_while_it_runs(detect_command, lobcod_sed, record_detections, monkeypatch):
    """This is what SIGKILL leaves."""
    monkeypatch.setattr(result_table, "_WORK_TO_SAVE_RATIO", 0)
    saved_names = []
    record_detections(lambda name: name == "c.wav" and saved_names.extend(read_events(Path("events.tsv"))))
    lobcod_sed(*detect_command)
    assert saved_names == NAMES[:2]


def test_resume_detects_only_changed_files_and_missing_exports(detect_command, lobcod_sed, record_detections):
    Path("audio/broken.wav").write_text("no audio")
    lobcod_sed(*detect_command, "--resume")
    assert "broken.wav" in lobcod_sed(*detect_command, "--resume").err
    expected = read_events(Path("events.tsv"))
    Path("audio/broken.wav").unlink()
    Path("audio/a.wav").replace("audio/b.wav")
    os.utime("audio/b.wav", (0, 0))
    Path("tracks/c.wav.txt").unlink()
    detected_names = record_detections()
    lobcod_sed(*detect_command, "--resume")
    assert detected_names == ["b.wav", "c.wav"]
    assert read_events(Path("events.tsv")) == expected | {"b.wav": expected["a.wav"]}


def test_resume_drops_the_rows_of_a_file_that_became_unreadable(detect_command, lobcod_sed):
    lobcod_sed(*detect_command)
    Path("audio/a.wav").write_text("no audio")
    lobcod_sed(*detect_command, "--resume")
    assert list(read_events(Path("events.tsv"))) == NAMES[1:]


def test_resume_rejects_a_table_of_another_decoding(detect_command, run, lobcod_sed, error_of):
    lobcod_sed(*detect_command)
    (run / "run.json").write_text((run / "run.json").read_text().replace('"edge_level": 0.5', '"edge_level": 0.6'))
    assert "another run or decoding" in error_of("detect", run, *detect_command[2:], "--resume")
