import warnings

import pytest
import torch
import torch.nn.functional as F

from lobcod_ops.nn import MLLoBCoDNet
from sed.events import Event
from sed.plots import canvas
from sed.plots.atoms import effective_atoms
from sed.plots.detection import Overview, plot_detection
from sed.runs import Plan


@pytest.mark.parametrize(("frames", "block"), [(5, 5), (2001, 200), (70_003, 333)])
def test_an_overview_keeps_the_maxima_in_bounded_room(frames, block):
    overview, rows = Overview(), torch.rand(3, frames, generator=torch.Generator().manual_seed(0))
    for stretch in rows.split(block, dim=1):
        overview(stretch[:2], stretch[2:])
    assert overview.columns().shape[1] <= 2001
    assert torch.equal(torch.from_numpy(overview.columns()), F.max_pool1d(rows, overview.stride, ceil_mode=True))


def test_no_label_is_typeset_or_drawn_as_a_blank_box(tmp_path):
    classes = ("$\\frac{$", "犬", "Собака", "כלב", "\U000e0100" + "long" * 50)
    overview = Overview()
    overview(torch.randn(64, 9000), torch.rand(len(classes), 9000))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of a missing glyph, and of a layout that collapses.
        plot_detection(tmp_path / "a.png", "$_$" * 99, Plan(classes=classes), overview, 225, [Event(1, 2, "犬")])
    assert canvas.legible("Собака $5 \u0378", 30) == ("Собака $5 \\u0378", {"fontfamily": ["DejaVu Sans"]})


def test_an_effective_atom_is_the_pattern_that_its_filters_match():
    torch.manual_seed(0)
    network = MLLoBCoDNet(2, [3, 4], [(4, 3), (3, 2)], [(2, 1), (2, 2)], iterations=0, shrink="none").eval()
    atoms = effective_atoms(network)[-1]
    patch = torch.randn(1, *atoms.shape[1:])
    torch.testing.assert_close(network(patch).flatten(), (atoms * patch).sum((1, 2, 3)))
