"""Nothing is lost, whatever ends a training."""

import itertools
import json
import os
import shutil
from dataclasses import replace

import pytest

from sed.files import PARTIAL
from sed.recipes import Decoding
from sed.runs import CHECKPOINT, MODEL, PLAN, Plan, Run
from sed.training import loop
from sed.training.passes import read_progress


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def tensor_bytes(folder, name):
    tensors, _ = Run(folder).read_tensors(name)
    return {key: tensor.numpy().tobytes() for key, tensor in tensors.items()}


def test_a_run_is_never_overwritten(data, run, lobcod_sed, error_of):
    before = contents(run)
    assert "add --resume" in error_of("train", data, "--out", run)
    assert "another --system" in error_of("train", data, "--out", run, "--resume", "--system", "mrnn-att")
    assert "another --recipe" in error_of("train", data, "--out", run, "--resume", "--recipe", "paper")
    assert "another --seed" in error_of("train", data, "--out", run, "--resume", "--seed", 1)
    assert "is no run" in error_of("train", data, "--out", run.parent)
    assert "name of a table" in error_of("detect", run, data, "--out", run / PLAN)
    with Run(run).locked():
        assert "another training" in error_of("train", data, "--out", run, "--resume", "--epochs", 99)
    lobcod_sed("train", data, "--out", run, "--resume", "--recipe", data / "recipe.toml")
    assert contents(run) == before


def test_resume_trains_on_for_more_epochs(data, run, lobcod_sed):
    lobcod_sed("train", data, "--out", run, "--resume", "--epochs", 16)
    assert Run(run).read_plan().recipe.training.epochs == 16
    assert read_progress(Run(run))[0].steps == 16 * 15


def test_resume_counts_the_epochs_done_when_clips_are_lost_or_added(few_clips, tmp_path, lobcod_sed):
    train = ["train", few_clips, "--recipe", few_clips / "recipe.toml", "--out", tmp_path / "run", "--resume"]
    table = few_clips / "metadata/train/weak.csv"
    header, *rows = table.read_text().splitlines()
    lobcod_sed(*train, "--epochs", 1)
    table.write_text("\n".join([header, *rows[:6], *(f"gone_{row}" for row in rows[6:])]))
    assert "an epoch had 2 batches, and has 1" in lobcod_sed(*train, "--epochs", 2).err
    assert read_progress(Run(tmp_path / "run"))[0].steps == 2 + 1
    finished = contents(tmp_path / "run")
    table.write_text("\n".join([header, *rows]))
    lobcod_sed(*train)
    assert contents(tmp_path / "run") == finished


def test_a_disk_that_fills_at_any_write_loses_nothing(few_clips, tmp_path, lobcod_sed, error_of, monkeypatch):
    """A kill leaves the same files, and perhaps a partial one."""
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr("sed.commands.train.plot_curves", lambda *_: None)
    train = ["train", few_clips, "--recipe", few_clips / "recipe.toml", "--epochs", 1, "--resume", "--out"]
    writes = []
    monkeypatch.setattr(os, "fsync", writes.append)
    lobcod_sed(*train, tmp_path / "whole")
    assert len(writes) > 8

    for room in range(len(writes)):
        run, count = tmp_path / str(room), itertools.count()

        def fill_up(descriptor, count=count, room=room):
            if next(count) >= room:
                raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fill_up)
            assert "No space left" in error_of(*train, run)
        (run / f".killed{PARTIAL}").write_text("half")
        lobcod_sed(*train, run)
        assert tensor_bytes(run, MODEL) == tensor_bytes(tmp_path / "whole", MODEL)
        assert Run(run).read_plan() == Run(tmp_path / "whole").read_plan()
        assert not list(run.glob(f"*{PARTIAL}"))


def changed_plan(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (PLAN, changed_plan(format_version=99), "upgrade lobcod"),
        (PLAN, changed_plan(decoding={"hiss": {"threshold": 2}}), "decoding.hiss.threshold is 2; expected 0 to 1"),
        (PLAN, changed_plan(decoding={"his": {}}), "decoding names 'his'"),
        (PLAN, changed_plan(system="crnn-att"), "does not fit the system"),
        (PLAN, lambda content: content.replace(b'"classes"', b'"labels"'), "classes is missing"),
        (PLAN, lambda content: content.replace(b'"hop": 800,', b""), "recipe.features.hop is missing"),
        (PLAN, lambda content: content[:20], "run.json is damaged"),
        (MODEL, lambda content: b"", "model.safetensors is damaged"),
        (MODEL, lambda content: content[:-9], "model.safetensors is damaged"),
        (MODEL, lambda content: content[:-4096] + bytes(4096), "checksum does not match; train --resume"),
    ],
)
def test_a_damaged_or_newer_run_gets_a_message(data, run, error_of, name, spoil, message):
    (run / name).write_bytes(spoil((run / name).read_bytes()))
    assert message in error_of("detect", run, data, "--out", run / "events.tsv")


def test_the_baselines_tagger_is_made_again_too(few_clips, tmp_path, lobcod_sed):
    run = tmp_path / "run"
    train = ["train", few_clips, "--recipe", few_clips / "recipe.toml", "--system", "baseline", "--out", run]
    lobcod_sed(*train, "--epochs", 1)
    before = tensor_bytes(run / "tagger", MODEL)
    (run / "tagger" / MODEL).write_text("damaged")
    lobcod_sed(*train, "--epochs", 2, "--resume")
    assert tensor_bytes(run / "tagger", MODEL) == before


def test_a_model_is_made_again_from_its_checkpoint_but_never_the_reverse(data, run, lobcod_sed, error_of):
    before = tensor_bytes(run, MODEL)
    (run / MODEL).write_text("damaged")
    lobcod_sed("train", data, "--out", run, "--resume")
    shutil.copy(run / PLAN, run / CHECKPOINT)
    assert "checkpoint.safetensors is damaged" in error_of("train", data, "--out", run, "--resume")
    (run / CHECKPOINT).unlink()
    assert "no checkpoint.safetensors to resume" in error_of("train", data, "--out", run, "--resume")
    assert tensor_bytes(run, MODEL) == before


@pytest.mark.parametrize("successful_write_count", [1, 3, 5])
def test_failed_resume_keeps_the_decoding(data, run, lobcod_sed, monkeypatch, successful_write_count):
    """The last failure is that of the write of the new decoding."""
    monkeypatch.setattr("sed.commands.train.plot_curves", lambda *_: None)
    monkeypatch.setattr(loop, "choose_decoding", lambda *_: {"hiss": Decoding(threshold=0.123)})
    expected, write_indices = Run(run).read_plan().decoding, itertools.count()

    def fsync_until_full(descriptor):
        if next(write_indices) >= successful_write_count:
            raise OSError(28, "No space left on device")

    command = ["train", data, "--out", run, "--resume", "--epochs", 16]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        lobcod_sed(*command, status=1)
    assert Run(run).read_plan().decoding == expected
    lobcod_sed(*command)
    assert Run(run).read_plan().decoding["hiss"].threshold == 0.123


@pytest.mark.parametrize("has_calibration", [True, False])
def test_further_training_keeps_edited_decoding_settings(tmp_path, has_calibration):
    run, plan = Run(tmp_path), Plan(classes=("a",))
    run.write_plan(replace(plan, decoding={"a": Decoding(tag_threshold=0.2)}))
    fields = json.loads((tmp_path / PLAN).read_text())
    fields["decoding"]["a"]["median_seconds"] = 1.5
    if not has_calibration:
        del fields["calibration"]
    (tmp_path / PLAN).write_text(json.dumps(fields))
    for median_seconds in (1.5, 0.7):
        run.write_plan(plan)
        run.write_plan(replace(plan, decoding={"a": Decoding(0.1, 0.3, median_seconds=median_seconds)}))
    assert run.read_plan().decoding == {"a": Decoding(0.1, 0.3 if has_calibration else 0.2, median_seconds=1.5)}
