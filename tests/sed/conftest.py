"""Imports no audio library at the top, so that test_gpu.py runs on a machine that has none."""

import shutil

import pytest
import torch

from sed.cli import main
from sed.recipes import Augmentation, Cnn, Encoder, Features, Head, Recipe, Training
from sed.training.batches import Clips

RECIPE = """
features = {mels = 32, hop = 800, frames = 100}
encoder = {atoms = [8, 16], strides = [[2, 2], [2, 1]], kernels = [[4, 4], [4, 3]]}
cnn = {filters = [4, 8, 16], poolings = [[2, 2], [2, 1], [2, 1]]}
head = {filters = [16], gru_units = 16}
training = {weak_batch = 6, unlabelled_batch = 2}
"""


@pytest.fixture(scope="session", autouse=True)
def own_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOBCOD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def small_recipe():
    return Recipe(
        Features(mels=16, frames=48),
        Encoder(atoms=(8, 16)),
        Cnn(filters=(4, 8, 16)),
        Head(filters=(16,), gru_units=16),
        augmentation=Augmentation(mel_shift=1, mel_mask=2),
        training=Training(epochs=2, weak_batch=6, unlabelled_batch=2),
    )


@pytest.fixture
def make_clips(small_recipe):
    """Spectrograms of noise, with a burst in the low bands, the high bands, both or neither."""

    def make(count, seed=0):
        generator = torch.Generator().manual_seed(seed)
        mels, frames = small_recipe.features.mels, small_recipe.features.frames
        log_mels = torch.randn(2 * count, mels, frames, generator=generator) - 40
        tags = torch.rand(2 * count, 2, generator=generator) < 0.4
        for clip, label in tags.nonzero().tolist():
            start = int(torch.randint(frames - 16, (), generator=generator))
            log_mels[clip].chunk(2)[label][2:-2, start : start + 16] += 25
        return Clips(("low", "high"), log_mels[:count], tags[:count].float(), log_mels[count:], torch.arange(count))

    return make


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Synthetic soundscapes, and beside them recipe.toml for a small detector."""
    from sed import synthetic

    folder = tmp_path_factory.mktemp("data")
    synthetic.write_dataset(folder, weak=90, unlabelled=20, test=20)
    (folder / "recipe.toml").write_text(RECIPE)
    return folder


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory, own_feature_cache):
    run = tmp_path_factory.mktemp("run")
    assert main(["train", str(data), "--out", str(run), "--recipe", str(data / "recipe.toml"), "--epochs", "15"]) == 0
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def few_clips(tmp_path):
    """Like `data`, to change at will."""
    from sed import synthetic

    synthetic.write_dataset(tmp_path / "data", weak=12, unlabelled=4, test=3)
    (tmp_path / "data" / "recipe.toml").write_text(RECIPE)
    return tmp_path / "data"


@pytest.fixture
def lobcod_sed(capsys):
    """Runs a command that must succeed, and returns its output."""

    def succeed(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return succeed


@pytest.fixture
def error_of(lobcod_sed):
    def fail(*arguments):
        output = lobcod_sed(*arguments, status=1)
        assert not output.out
        return output.err.splitlines()[-1]

    return fail
