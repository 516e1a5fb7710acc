import sys

import numpy as np
import pytest
import torch
from PIL import Image

from examples import inpainting

ROWS, COLUMNS = np.mgrid[:112, :96]
STRIPES = (128 + 100 * np.sin(0.9 * ROWS + 1.3 * COLUMNS)).astype(np.uint8)


def test_stripes_are_filled_in_and_drawn(tmp_path, monkeypatch, capsys):
    Image.fromarray(STRIPES).save(tmp_path / "stripes.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["inpainting", "stripes.png", "--epochs", "15"])
    inpainting.main()
    assert float(capsys.readouterr().out.split("PSNR ")[1].split()[0]) > 17  # The shading alone gives 14 dB.
    with Image.open("inpainting.png") as drawn:
        assert drawn.width > 3 * drawn.height


@pytest.mark.parametrize("out", ["stripes", "stripes.png", "missing/out.png"])
def test_an_output_that_would_overwrite_or_fail_is_refused_first(tmp_path, monkeypatch, capsys, out):
    Image.fromarray(STRIPES).save(tmp_path / "stripes.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["inpainting", "stripes.png", "--out", out])
    with pytest.raises(SystemExit):
        inpainting.main()
    assert "--out is" in capsys.readouterr().err


def test_hidden_pixels_are_not_read():
    image, known = torch.from_numpy(STRIPES)[None, None, :16, :16] / 255, torch.arange(16) % 3 > 0
    known = known.expand(image.shape)
    assert torch.equal(inpainting.inpaint(image, known, 2)[0], inpainting.inpaint(image * known, known, 2)[0])


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("colour.png", np.dstack([STRIPES] * 3)),
        ("deep.png", STRIPES.astype(np.uint16) * 257),
        ("float.tiff", STRIPES / np.float32(255)),
    ],
)
def test_other_depths_give_the_same_image(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert inpainting.read_grey(tmp_path / name).squeeze().numpy() == pytest.approx(STRIPES / 255, abs=1e-6)
