import re
from dataclasses import replace

import pytest

from sed.errors import InputError
from sed.recipes import PAPER, RECIPES, load_recipe
from sed.runs import Plan, Run


def test_a_file_changes_its_base(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text('base = "paper"\n[encoder]\nkernels = [[8, 4], [12, 3], [12, 3]]\n')
    assert load_recipe(str(path), "mrnn-att") == replace(
        PAPER, encoder=replace(PAPER.encoder, kernels=((8, 4), (12, 3), (12, 3)))
    )


def test_a_file_keeps_what_its_base_sets_for_the_system(tmp_path):
    (tmp_path / "recipe.toml").write_text('base = "paper"')
    assert load_recipe(str(tmp_path / "recipe.toml"), "baseline").features.frame_seconds == 0.02


@pytest.mark.parametrize("name", RECIPES)
def test_a_plan_comes_back_unchanged(tmp_path, name):
    plan = Plan("mrnn-att", ("007", "犬"), RECIPES[name], seed=5, minutes=2.5, decoding={"犬": PAPER.decoding})
    Run(tmp_path).write_plan(plan)
    assert Run(tmp_path).read_plan() == plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nrate = 1", "training.rate is no setting"),
        ("[training]\nepochs = 1.5", "training.epochs is 1.5; expected a whole number"),
        ("[features]\nhop = 0", "features.hop is 0; expected 1 to 65536"),
        ("[encoder]\nkernels = [[4]]", "encoder.kernels[0] is [4]; expected 2 entries"),
        ("[head]\nattention = 'max'", "expected one of: classes, time, shared"),
        ("[training]\nkeep_best = 5", "needs a validation_share"),
        ("head = 3", "head is 3; expected a table"),
        ("base = 'other'", "base is 'other'"),
        ("epochs: 3", "no valid TOML"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    path = tmp_path / "recipe.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe(str(path), "mrnn-att")
