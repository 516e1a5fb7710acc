"""Runs that release 0.1.0 saved, in format 3, detect and resume."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sed
from sed.tables import read_events

HALF_FRAME_SECONDS = 0.0125


@pytest.fixture(autouse=True)
def enter_copy_of_stored_data(tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns("modules", "exported")
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored", tmp_path / "stored", ignore=ignore))


@pytest.fixture
def assert_detects(lobcod_sed):
    def compare_events(run_name, expected_table, tolerance_seconds=HALF_FRAME_SECONDS):
        lobcod_sed("detect", run_name, "recording.wav", "--out", "events.tsv")
        actual, expected = (
            sorted((event.label, event.onset, event.offset) for event in read_events(Path(table))["recording.wav"])
            for table in ("events.tsv", expected_table)
        )
        assert expected
        assert actual == [pytest.approx(event, abs=tolerance_seconds) for event in expected]

    return compare_events


def read_curves(run_name):
    with Path(run_name, "curves.tsv").open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read_decoding(run_name):
    return json.loads(Path(run_name, "run.json").read_text())["decoding"]


@pytest.mark.parametrize("run_name", ["finished_run", "interrupted_run"])
def test_stored_run_reproduces_its_probabilities_and_events(run_name, assert_detects):
    detector = sed.load(run_name, device="cpu")
    assert tuple(detector.classes) == ("Chirp", "Hum")
    actual = torch.from_numpy(detector.probabilities("recording.wav"))
    torch.testing.assert_close(actual, load_file("probabilities.safetensors")[run_name], rtol=0, atol=1e-3)
    assert_detects(run_name, f"{run_name}_events.tsv")


def test_resuming_the_finished_run_keeps_its_edited_decoding(lobcod_sed, assert_detects):
    expected = read_decoding("finished_run")
    lobcod_sed("train", "data", "--out", "finished_run", "--resume")
    actual = read_decoding("finished_run")
    assert {label: {key: actual[label][key] for key in expected[label]} for label in expected} == expected
    assert_detects("finished_run", "finished_run_events.tsv")


def test_interrupted_run_resumes_from_its_checkpoint(lobcod_sed, assert_detects):
    expected = read_curves("interrupted_run")
    lobcod_sed("train", "data", "--out", "interrupted_run", "--resume")
    rows = read_curves("interrupted_run")
    assert [{key: row[key] for key in expected[0]} for row in rows[: len(expected)]] == expected
    assert float(rows[-1]["epoch"]) == 60
    assert_detects("interrupted_run", "finished_run_events.tsv", tolerance_seconds=0.2)
