import re

import pytest
import torch

from sed import recipe_limits
from sed.models import SYSTEMS
from sed.recipes import RECIPES, load_recipe
from sed.runs import Plan


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("encoder.iterations = 1_000_000_000", "encoder.iterations is 1000000000; expected 0 to 1000"),
        ("encoder.kernels = [[4, 1_000_000_000], [4, 4]]", r"encoder.kernels\[0\]\[1\] is"),
        ("encoder.paddings = [[1, 1_000_000_000], [1, 1]]", r"encoder.paddings\[0\]\[1\] is"),
        ("encoder.atoms = [4096, 4096]", "parameters; .* reduce encoder.atoms"),
        ("head.gru_units = 4096", "parameters; .* reduce head.gru_units"),
        (f"head.filters = {[8] * 1000}", "head.filters is .*; expected at most 32 layers"),
        ("features = {mels = 4096, frames = 65536}", "GB of memory.*features.frames"),
        ("features = {window = 65536, hop = 1}", "at most 128 hops"),
        ("features = {window = 2, hop = 1}", "at most 10000 frames per second"),
        ("encoder.kernels = [[64, 400], [1, 1]]", "encoder.kernels has .* at most 4096"),
        ("training.weak_batch = 60000", "GB of memory.*training.weak_batch"),
        ("training.learning_rate = 1e300", "training.learning_rate is"),
        (f"augmentation.noise = {10**400}", "augmentation.noise is"),
        ("base = " + "[" * 5000, "no valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_train_rejects_an_excessive_recipe(tmp_path, error_of, monkeypatch, text, expected_error):
    monkeypatch.setattr(recipe_limits, "get_memory_limit", lambda _: 16 * 2**30)
    (tmp_path / "recipe.toml").write_text(text)
    message = error_of("train", tmp_path, "--out", tmp_path / "run", "--recipe", tmp_path / "recipe.toml")
    assert re.search(expected_error, message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "system"), [*(("default", system) for system in SYSTEMS if "-mt" not in system), ("paper", "mcrnn-att")]
)
def test_parameter_estimate_is_a_close_lower_bound(name, system):
    recipe = load_recipe(name, system)
    expected = sum(parameter.numel() for parameter in Plan(system, ("a",), recipe).new_detector().parameters())
    assert 0.6 * expected < recipe_limits._estimate_value_counts(recipe, system)[0].total() <= expected


@pytest.mark.parametrize("name", RECIPES)
def test_named_recipes_pass_with_two_gigabytes(name, monkeypatch):
    monkeypatch.setattr(recipe_limits, "get_memory_limit", lambda _: 2 * 2**30)
    assert recipe_limits.check_recipe_size(RECIPES[name], "mrnn-att-mt", torch.device("cpu")) is None


def test_allocation_failure_is_reported_in_one_line(tmp_path, error_of, monkeypatch):
    monkeypatch.setattr("sed.commands.train.train", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in error_of("train", tmp_path, "--out", tmp_path / "run")
