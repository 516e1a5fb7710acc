"""A path in a directory that cannot be searched is reported as unreadable, not as missing."""

import errno
import os

import pytest

import sed


@pytest.fixture
def locked_directory(tmp_path, monkeypatch):
    """Simulates mode 000, which does not bind a test that runs as root."""
    directory, stat = tmp_path / "locked", os.stat
    directory.mkdir()

    def stat_with_permission_check(path, **options):
        if os.path.realpath(path).startswith(f"{directory}/"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_with_permission_check)
    return directory


@pytest.mark.parametrize(
    "command",
    [
        "detect {run} {locked}/a.wav --out {out}/events.tsv",
        "train {data} --out {out} --recipe {locked}/recipe.toml",
        "train {data} --out {locked}/run",
        "train {locked} --out {out}",
        "compare {locked} --out {out}",
        "demo --out {locked}/demo",
    ],
)
def test_command_reports_a_permission_error(command, trained, data, locked_directory, tmp_path, error_of):
    paths = {"run": trained, "data": data, "locked": locked_directory, "out": tmp_path / "out"}
    assert error_of(*[word.format(**paths) for word in command.split()]).endswith(": Permission denied")


def test_train_reports_an_unreadable_table_of_unlabelled_clips(few_clips, locked_directory, tmp_path, error_of):
    table = few_clips / "metadata/train/unlabel_in_domain.csv"
    table.unlink()
    table.symlink_to(locked_directory / "unlabelled.csv")
    assert error_of("train", few_clips, "--out", tmp_path / "run").endswith(": Permission denied")


def test_detector_reports_a_permission_error(trained, locked_directory):
    with pytest.raises(sed.InputError, match=r"a\.wav cannot be read: Permission denied"):
        sed.load(trained).detect(locked_directory / "a.wav")
