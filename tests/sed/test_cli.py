import json
import shutil
import signal

import numpy as np
import pytest

import sed
from sed import kernel_check, synthetic
from sed.commands import demo
from sed.tables import read_events
from sed.training.loop import Trainer

PNG = b"\x89PNG"


def test_tags_alone_teach_when_sounds_occur(data, trained, tmp_path, lobcod_sed):
    lobcod_sed("detect", trained, data / synthetic.TEST_AUDIO, "--out", tmp_path / "events.tsv")
    scores = json.loads(lobcod_sed("evaluate", data / synthetic.TEST_EVENTS, tmp_path / "events.tsv", "--json").out)
    assert scores["event_f1_macro"] > 0.4 and scores["segment_f1_macro"] > 0.7


def test_a_run_has_its_curves_and_shows_its_atoms(trained, tmp_path, lobcod_sed):
    curves = np.genfromtxt(trained / "curves.tsv", delimiter="\t", names=True)
    assert curves["epoch"][-1] == 15 and curves["tag_loss"][-1] < curves["tag_loss"][0] / 2
    lobcod_sed("atoms", trained, "--out", tmp_path / "atoms.png")
    assert all(path.read_bytes().startswith(PNG) for path in (trained / "curves.png", tmp_path / "atoms.png"))


def test_detect_exports_odd_names_and_skips_what_is_no_audio(data, trained, tmp_path, lobcod_sed):
    name = "Küche/é $^{$ 犬.WAV"
    (tmp_path / "Küche").mkdir()
    shutil.copy(data / synthetic.TEST_AUDIO / "test_000.wav", tmp_path / name)
    (tmp_path / "broken.wav").write_text("no audio")
    exports = ["--out", tmp_path / "events.tsv", "--plot", tmp_path / "plots", "--audacity", tmp_path / "labels"]
    assert "broken.wav is no readable audio" in lobcod_sed("detect", trained, tmp_path, *exports).err
    events = read_events(tmp_path / "events.tsv")
    assert list(events) == [name]
    assert (tmp_path / "plots" / f"{name}.png").read_bytes().startswith(PNG)
    track = [line.split("\t") for line in (tmp_path / "labels" / f"{name}.txt").read_text().splitlines()]
    assert [(float(onset), float(offset), label) for onset, offset, label in track] == events[name]


@pytest.mark.parametrize(("system", "recipe"), [("mrnn-att", "paper"), ("gcrnn-att-mt", "lu"), ("baseline", "paper")])
def test_the_papers_recipes_train_on_an_incomplete_download(tmp_path, lobcod_sed, system, recipe):
    synthetic.write_dataset(tmp_path, weak=4, unlabelled=1, test=0)
    (tmp_path / "audio/train/weak/weak_001.wav").unlink()
    (tmp_path / "small.toml").write_text(f'base = "{recipe}"\ntraining = {{weak_batch = 1, unlabelled_batch = 1}}')
    options = ["--system", system, "--recipe", tmp_path / "small.toml", "--minutes", 1e-6]
    messages = lobcod_sed("train", tmp_path, "--out", tmp_path / "run", *options).err
    assert "weak_001.wav does not exist" in messages and "validation tagging F1" in messages


def test_compare_goes_on_after_ctrl_c_and_scores_the_clips_there_are(few_clips, lobcod_sed, error_of, monkeypatch):
    out, step, steps = few_clips.parent / "out", Trainer.step, []
    command = ["compare", few_clips, "--out", out, "--systems", "crnn-att", "baseline", "--epochs", 2]
    command += ["--recipes", few_clips / "recipe.toml"]
    (few_clips / synthetic.TEST_AUDIO / "test_001.wav").unlink()

    def step_with_ctrl_c(trainer):
        steps.append(trainer.progress.steps)
        if len(steps) == 6:
            signal.raise_signal(signal.SIGINT)
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", step_with_ctrl_c)
    lobcod_sed(*command, status=130)
    assert "add --resume" in error_of(*command)
    printed = lobcod_sed(*command, "--resume").out
    assert steps == [0, 1, 2, 3] * 3
    header, *rows = (line.split("\t") for line in (out / "test_overall.tsv").read_text().splitlines())
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert columns["system"] == ("crnn-att+recipe", "baseline+recipe")
    assert (columns["test clips"], columns["steps"]) == (("2", "2"), ("4", "8"))
    assert "error rate by class" in printed and "beep" in printed
    lobcod_sed(*command, "--resume")
    (out / "test_overall.tsv").write_text("notes")
    assert "test_overall.tsv exists and is not unedited output" in error_of(*command, "--resume")
    lobcod_sed(*command, "--resume", "--overwrite")
    assert (out / "test_overall.tsv").read_text().startswith("system")
    assert "no atoms" in error_of("atoms", out / "crnn-att+recipe", "--out", out / "atoms.png")


def test_compare_scores_the_times_that_it_writes(few_clips, lobcod_sed, monkeypatch):
    """Unrounded, this onset lies outside the collar."""
    out = few_clips.parent / "out"
    (few_clips / "metadata/test/test.csv").write_text("filename,onset,offset,event_label\ntest_000.wav,0,1,beep\n")
    monkeypatch.setattr("sed.interface.SoundDetector.detect", lambda *_: [sed.Event(0.2004, 1.0, "beep")])
    options = ["--systems", "crnn-att", "--recipes", few_clips / "recipe.toml", "--epochs", 1]
    lobcod_sed("compare", few_clips, "--out", out, *options)
    assert (out / "test_event_f1.tsv").read_text().splitlines()[1] == "beep\t100.00"


def test_an_ensemble_of_runs_gives_their_mean_output(data, trained, tmp_path, lobcod_sed, error_of):
    other, joint, clip = tmp_path / "other", tmp_path / "joint", data / synthetic.TEST_AUDIO / "test_000.wav"
    lobcod_sed("train", data, "--out", other, "--recipe", data / "recipe.toml", "--minutes", 1e-6)
    lobcod_sed("ensemble", trained, other, "--out", joint)
    first, second, mean = (sed.load(run).probabilities(clip) for run in (trained, other, joint))
    np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-6)
    assert "not empty" in error_of("ensemble", trained, "--out", other)
    (other / "run.json").write_text((other / "run.json").read_text().replace("siren", "alarm"))
    assert "differ in their classes" in error_of("ensemble", trained, other, "--out", tmp_path / "mixed")


def test_bad_input_gets_one_line(data, trained, tmp_path, error_of):
    out, recipe = ["--out", tmp_path / "out"], tmp_path / "recipe.toml"
    recipe.write_text("features = {mels = 2}")
    assert "weak.csv does not exist" in error_of("train", tmp_path, *out)
    assert "encoder cannot be built" in error_of("train", data, *out, "--recipe", recipe)
    recipe.write_text("features = {frames = 7}")
    assert "leaves one frame" in error_of("train", data, *out, "--recipe", recipe)
    assert "neither a file nor" in error_of("train", data, *out, "--recipe", "best")
    assert "--system is 'cnn'" in error_of("train", data, *out, "--system", "cnn")
    assert "--device is 'gpu'" in error_of("train", data, *out, "--device", "gpu")
    assert "no trained run" in error_of("detect", tmp_path, data, "--out", tmp_path / "events.tsv")
    assert "no audio files" in error_of("detect", trained, tmp_path, "--out", tmp_path / "events.tsv")
    assert "no usable audio" in error_of("detect", trained, recipe, "--out", tmp_path / "events.tsv")
    assert "recipe.toml/audio/test: Not a directory" in error_of(
        "detect", trained, data, "--out", tmp_path / "a.tsv", "--audacity", recipe
    )
    assert "nothing to score on" in error_of("compare", tmp_path, *out)
    assert "two runs would be named" in error_of("compare", data, *out, "--systems", "baseline", "baseline")
    assert "name of a picture" in error_of("atoms", trained, "--out", trained / "run.json")
    assert "missing.tsv: No such file" in error_of("evaluate", tmp_path / "missing.tsv", recipe)


def test_demo_runs_from_start_to_end(tmp_path, monkeypatch, lobcod_sed):
    monkeypatch.setattr(demo, "CLIPS", {"weak": 12, "unlabelled": 4, "test": 2})
    monkeypatch.setattr(demo, "_TIMED_BATCH", 1)
    monkeypatch.setattr(kernel_check, "_ROUNDS", 1)
    output = lobcod_sed("demo", "--out", tmp_path, "--minutes", 1e-6, "--device", "cpu").out
    assert "macro average" in output and "speed-up" in output
    assert float(output.split("error against float64:")[1].split()[0]) < 1e-5
    assert (tmp_path / "detection.png").is_file()
