import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from examples.classification import data, models, report
from examples.classification.__main__ import main
from examples.classification.training import Recipe, accuracy, train

DOCS = Path(__file__).parents[1] / "docs" / "networks.md"


def made_up(count, shape=(28, 28)):
    """Each class is a bright row at a height of its own, on noise."""
    labels = np.arange(count) % 10
    pixels = np.random.default_rng(count).integers(64, size=(count, *shape), dtype=np.uint8)
    pixels[np.arange(count), 4 + 2 * labels] = 255
    return pixels, labels


def save(path, **changes):
    arrays = dict(zip(("x_train", "y_train", "x_test", "y_test"), (*made_up(120), *made_up(20)), strict=True)) | changes
    np.savez(path / "images.npz", **{name: array for name, array in arrays.items() if array is not None})
    return str(path / "images.npz")


def test_the_command_learns_and_its_results_reach_the_table_and_the_plot(tmp_path, capsys):
    out, picture = str(tmp_path / "results.jsonl"), tmp_path / "plot.png"
    options = ["--models", "ML-LoBCoD-NET", "--batch", "10", "--shift", "0", "--rate", "0.002", "--out", out]
    main(["mnist", save(tmp_path), *options, "--epochs", "2", "--reports", "4"])
    main(["mnist", save(tmp_path, x_test=None), *options, "--epochs", "0.5", "--batch", "50", "--validate"])
    tested, validated = map(json.loads, Path(out).read_text().splitlines())
    assert [epochs for epochs, _ in tested["curve"]] == [0.5, 1, 1.5, 2]
    assert tested["curve"][-1][1] >= 90
    assert (validated["split"], validated["curve"][-1][0]) == ("validation", 0.5)

    report.main([out, "--plot", str(picture)])
    assert f"| ML-LoBCoD-NET | 99.15 | {tested['curve'][-1][1]:.2f} | 2 | 83.53 | – | – |" in capsys.readouterr().out
    assert picture.stat().st_size > 0
    (line,) = report.plot(report.latest_runs(Path(out))).axes[0].lines
    assert line.get_xydata().tolist() == tested["curve"]


@pytest.mark.parametrize("name", models.ENCODERS)
def test_training_reaches_every_parameter_and_measuring_changes_nothing(name):
    torch.manual_seed(0)
    pixels, labels = made_up(8, (32, 32, 3))
    images, model = data.Images(torch.from_numpy(pixels), torch.from_numpy(labels)), models.cifar10(name)
    assert list(train(model, images, Recipe(epochs=1, rate=1e-3, shift=2, mirror=True, batch=4), seed=0)) == [0.5, 1]
    assert all(parameter.grad.any() for parameter in model.parameters())
    state = {key: value.clone() for key, value in model.state_dict().items()}
    accuracy(model, images)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_folder_of_pictures_gives_its_images_by_class(tmp_path):
    pixels, labels = made_up(10, (32, 32, 3))
    for split, chosen in (("train", range(10)), ("test", [3, 7])):
        for index in chosen:
            (folder := tmp_path / split / f"class {labels[index]}").mkdir(parents=True)
            Image.fromarray(pixels[index]).save(folder / "image.png")
            (folder / "._image.png").write_text("macOS leaves these in archives")
    found = data.load(tmp_path, "test", (32, 32, 3))
    assert found.labels.tolist() == [3, 7]
    assert np.array_equal(found.pixels, pixels[[3, 7]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_train": made_up(120)[0] / 255}, "float64 .* expected uint8"),
        ({"x_test": made_up(20, (32, 32, 3))[0]}, r"each of \(28, 28, 1\)"),
        ({"y_train": made_up(120)[1] + 1}, "from 0 to 9"),
        ({"y_train": made_up(119)[1]}, "one for each image"),
        ({}, "the batch is 128"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_the_cause(tmp_path, capsys, changes, message):
    with pytest.raises(SystemExit):
        main(["mnist", save(tmp_path, **changes)])
    assert re.search(message, capsys.readouterr().err)


def test_held_out_images_are_not_trained_on():
    kept, held = data.hold_out(data.Images(torch.arange(60), torch.arange(60)))
    assert len(held.labels) == 10
    assert sorted([*kept.pixels.tolist(), *held.pixels.tolist()]) == list(range(60))


def test_augmenting_gives_every_shift_and_mirror_image_and_no_other():
    pixels = torch.zeros(300, 7, 9, 1, dtype=torch.uint8)
    pixels[:, 3, 2] = 255
    for mirror, columns in ((False, [1, 2, 3]), (True, [1, 2, 3, 5, 6, 7])):
        moved = data.augment(pixels, 1, mirror, torch.Generator().manual_seed(0)).nonzero()
        assert moved[:, 0].tolist() == list(range(300))
        assert set(map(tuple, moved[:, 1:3].tolist())) == {(row, column) for row in (2, 3, 4) for column in columns}


def test_the_guides_table_is_that_of_the_saved_results():
    assert report.table(report.latest_runs(report.RESULTS)) in DOCS.read_text("utf-8")


def test_the_guides_code_runs():
    (code,) = re.findall(r"```python\n(.*?)```", DOCS.read_text("utf-8"), re.DOTALL)
    exec(code, names := {})
    torch.testing.assert_close(names["one"], names["code"][0])
