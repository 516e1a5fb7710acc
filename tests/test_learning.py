"""`learn_dictionary`, batch and stochastic."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from lasso import normal, objectives, unit_atoms
from lobcod_ops import learn_dictionary, nn, reference, solve
from lobcod_ops.solvers import lobcod

both_ways = pytest.mark.parametrize("batch_size", [None, 3], ids=["batch", "stochastic"])


def planted(weight, *code_size, positive=False, **geometry):
    """Eight signals made of a few placed atoms."""
    code = normal(8, len(weight), *code_size)
    code = code * (code.abs() > 2.5)
    return reference.synthesize(code.abs() if positive else code, weight, **geometry)


def worst_match(truth, learned):
    """Of the true atoms, the least correlation with any learned atom at any shift."""
    convolve = F.conv1d if truth.dim() == 3 else F.conv2d
    return convolve(truth, learned, padding=truth.shape[-1]).abs().flatten(1).amax(1).min()


@both_ways
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("shape", "code_size"), [((3, 2, 6), (300,)), ((2, 1, 4, 4), (20, 20))], ids=["1d", "2d"])
def test_planted_atoms_are_found(batch_size, masked, shape, code_size):
    truth = unit_atoms(*shape)
    x = planted(truth, *code_size)
    mask = normal(*x.shape, seed=5) > -0.8 if masked else None
    x = x.where(mask, math.nan) if masked else x
    options = {"mask": mask, "padding": 3, "epochs": 40, "batch_size": batch_size}
    weight, history = learn_dictionary(x, 2 * shape[0], shape[-1] + 3, 0.4, **options)
    assert worst_match(truth, weight) > 0.97
    assert weight.flatten(1).norm(dim=1).tolist() == pytest.approx([1] * len(weight))
    assert history[-1] == pytest.approx(solve(x, weight, 0.4, mask=mask, padding=3).objective, rel=0.03)


@both_ways
def test_planted_atoms_are_found_by_fista_as_on_a_gpu(monkeypatch, batch_size):
    monkeypatch.setattr(lobcod, "refusal", lambda device: "there is no kernel")
    truth = unit_atoms(3, 2, 6)
    weight = learn_dictionary(planted(truth, 100), 6, 9, 0.4, padding=3, epochs=20, batch_size=batch_size).weight
    assert worst_match(truth, weight) > 0.97


@both_ways
def test_strided_nonnegative_codes_learn_the_atoms_sign(batch_size):
    truth = unit_atoms(1, 2, 6)
    x = planted(truth, 300, positive=True, stride=6)
    weight = learn_dictionary(x, 1, 6, 0.3, stride=6, nonnegative=True, batch_size=batch_size, weight=-truth).weight
    assert (weight * truth).sum() > 0.99


@both_ways
def test_atoms_that_no_signal_uses_are_replaced(batch_size):
    x, lam = planted(unit_atoms(1, 4, 32), 200), 2.2
    start = learn_dictionary(x, 4, 32, lam, epochs=0).weight
    assert not solve(x, start, lam).code.any()
    assert solve(x, learn_dictionary(x, 4, 32, lam, epochs=10, batch_size=batch_size).weight, lam).code.any()


@both_ways
def test_progress_and_repeats(batch_size):
    x, start, seen = normal(5, 1, 40).requires_grad_(), 7 * unit_atoms(3, 1, 5), []
    state = torch.get_rng_state()
    first = learn_dictionary(x, 3, 5, 0.3, epochs=4, batch_size=batch_size, weight=start, progress=seen.append)
    second = learn_dictionary(x, 3, 5, 0.3, epochs=4, batch_size=batch_size, weight=start)
    assert [so_far.objectives for so_far in seen] == [first.objectives[:n] for n in (1, 2, 3, 4)]
    assert not torch.equal(seen[0].weight, first.weight)
    assert torch.equal(first.weight, second.weight)
    assert torch.equal(start, 7 * unit_atoms(3, 1, 5))
    assert torch.equal(state, torch.get_rng_state())
    assert not first.weight.requires_grad


@both_ways
@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float64, 1), (torch.bfloat16, 1), (torch.float32, 1e-25), (torch.float32, 1e25)]
)
def test_dtypes_and_scales(batch_size, dtype, unit):
    x = planted(unit_atoms(2, 1, 6), 100)
    expected = learn_dictionary(x, 2, 6, 0.3, epochs=4, batch_size=batch_size)
    found = learn_dictionary((unit * x).to(dtype), 2, 6, 0.3 * unit, epochs=4, batch_size=batch_size)
    assert found.weight.dtype == dtype
    assert torch.allclose(found.weight.float(), expected.weight, atol=0.03)
    assert found.objectives[-1] / unit**2 == pytest.approx(expected.objectives[-1], rel=0.01)


@both_ways
def test_zero_initial_atoms_get_unit_norm(batch_size):
    weight = learn_dictionary(normal(4, 1, 30), 3, 5, 0, epochs=3, batch_size=batch_size, weight=torch.zeros(3, 1, 5))[
        0
    ]
    assert weight.flatten(1).norm(dim=1).tolist() == pytest.approx([1, 1, 1])


@pytest.mark.parametrize("scale", [1, 1e12])
def test_lam_above_every_patch_norm_raises(scale):
    x, mask, geometry = scale * normal(3, 2, 9, 12), scale * normal(9, 12), {"stride": (2, 3), "padding": (1, 2)}
    max_lam = float(F.unfold(mask.double() ** 2 * x, (3, 4), **geometry).norm(dim=1).max())
    with pytest.raises(ValueError, match=re.escape(f"every code zero; expected lam well below {max_lam:.4g},")):
        learn_dictionary(x, 2, (3, 4), 1.001 * max_lam, mask=mask, **geometry)
    assert learn_dictionary(x, 2, (3, 4), 0.999 * max_lam, mask=mask, epochs=0, **geometry).objectives == []


@both_ways
@pytest.mark.parametrize(("scale", "message"), [(0, "x is zero"), (1, "expected lam well below")])
def test_all_zero_codes_warn(batch_size, scale, message):
    x = normal(3, 1, 300)
    lam = 0.999 * float(x.unfold(2, 16, 1).norm(dim=-1).max())
    with pytest.warns(UserWarning, match=f"every code was zero at lam=.*{message}"):
        weight = learn_dictionary(scale * x, 2, 16, lam, epochs=1, batch_size=batch_size).weight
    assert weight.flatten(1).norm(dim=1).tolist() == pytest.approx([1, 1])


@pytest.mark.filterwarnings("error")
def test_images_without_channel_axis_are_reported():
    x = normal(2, 12, 12)
    with pytest.warns(UserWarning, match=r"pass x\[:, None\], and for 1-D signals, kernel_size=\(5,\)"):
        learn_dictionary(x, 3, 5, 0.5, epochs=1)
    with pytest.raises(ValueError, match=r"kernel_size is \(5, 5\).*pass x\[:, None\]"):
        learn_dictionary(x, 3, (5, 5), 0.5)
    assert learn_dictionary(x, 3, (5,), 0.5, epochs=1).weight.shape == (3, 12, 5)
    assert learn_dictionary(x[:, :2], 3, 5, 0.5, epochs=1).weight.shape == (3, 2, 5)


@pytest.mark.parametrize(("module", "size"), [(nn.SparseCoding1d, (60,)), (nn.SparseCoding2d, (12, 12))])
def test_the_result_loads_into_a_layer(module, size):
    x, geometry = normal(2, 2, *size), {"stride": 2, "padding": 1}
    weight = learn_dictionary(x, 5, 4, 0.3, epochs=3, **geometry).weight
    layer = module.from_dictionary(weight, 0.3, iterations=150, momentum=True, **geometry)
    found = float(objectives(x, weight, 0.3, layer(x).detach(), **geometry).sum())
    assert found == pytest.approx(solve(x, weight, 0.3, **geometry).objective, rel=1e-3)


@pytest.mark.gpu
@both_ways
def test_on_a_gpu(batch_size):
    truth = unit_atoms(3, 2, 6)
    weight = learn_dictionary(planted(truth, 300).cuda(), 6, 9, 0.4, padding=3, batch_size=batch_size).weight
    assert worst_match(truth, weight.cpu()) > 0.97


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(0, 1, 30)}, "no empty axis"),
        ({"x": torch.zeros(30)}, "x has shape"),
        ({"x": torch.full((1, 1, 30), math.nan)}, "x holds a NaN"),
        ({"atoms": 0}, "atoms is 0"),
        ({"kernel_size": (3, 3)}, "kernel_size is"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"weight": torch.ones(3, 1, 4)}, "weight has shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        learn_dictionary(**{"x": normal(2, 1, 30), "atoms": 3, "kernel_size": 5, "lam": 0.1} | change)


def test_a_long_flat_atom_has_norm_1():
    x = torch.ones(1, 1, 2**19)  # At norm 1 its values are so small that `solve` would rescale them.
    weight = learn_dictionary(x, 1, 2**19, 0.1, weight=x, epochs=0).weight
    assert float(weight.double().norm()) == pytest.approx(1, rel=1e-4)
