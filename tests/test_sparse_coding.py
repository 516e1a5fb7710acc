"""`SparseCoding1d` and `SparseCoding2d` against loops over PyTorch's own convolution modules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from calls import DEVICES
from lobcod_ops import reference
from lobcod_ops.nn import SparseCoding1d, SparseCoding2d
from norms import measured_norm

pytestmark = [pytest.mark.usefixtures("without_tf32"), pytest.mark.filterwarnings("ignore:Using padding='same'")]
LAYERS = {1: SparseCoding1d, 2: SparseCoding2d}
CONVS = {1: nn.Conv1d, 2: nn.Conv2d}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def soft(v, threshold):
    return v.sign() * F.relu(v.abs() - threshold)


def adjoint(conv, x, code):
    """The transposed convolution of `code` at the size of `x`, by autograd, which knows every padding."""
    zero = torch.zeros_like(x, requires_grad=True)
    return torch.autograd.grad(conv(zero), zero, code, create_graph=True)[0]


def grads(output, tensors):
    return torch.autograd.grad(output.sin().sum(), list(tensors))


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [
        ((3, 3), 1, "same"), ((4, 4), 1, "same"), ((3, 6), 1, "same"), ((2, 1), 1, "same"), ((4, 3), 2, "valid"),
        ((5, 4), (2, 3), (2, 1)), ((6,), 1, "same"), ((7,), 3, 2),
    ],
)  # fmt: skip
@pytest.mark.parametrize("masked", [False, True])
def test_steps_and_decoding_follow_the_convolution(kernel, stride, padding, masked, device):
    axes = len(kernel)
    conv = CONVS[axes](2, 5, kernel, stride, padding, bias=False, device=device)
    layer = LAYERS[axes].from_conv(conv, iterations=2, threshold=0.05, step_size=0.4)
    x = torch.randn(3, 2, *(11, 14)[-axes:], device=device, requires_grad=True)
    mask = torch.rand(3, 1, *(1, 14)[-axes:], device=device) < 0.7 if masked else None

    code = torch.zeros_like(conv(x))
    for _ in range(3):
        residual = x - adjoint(conv, x, code)
        code = soft(code + 0.4 * conv(mask * residual if masked else residual), 0.05)
    estimate = adjoint(conv, x, code)
    assert_near(layer(x, mask=mask), code)
    assert_near(layer.decode(code, x.shape[2:]), estimate)
    assert_near(layer.reconstruct(x, mask=mask), estimate)
    assert_near(grads(layer.reconstruct(x, mask=mask), [x, layer.weight]), grads(estimate, [x, conv.weight]))


def test_it_is_constructed_like_a_convolution():
    keywords = {
        "in_channels": 2, "out_channels": 5, "kernel_size": (3, 4), "stride": 2, "padding": (1, 0), "dilation": (1, 1),
        "groups": 1, "bias": False, "padding_mode": "zeros", "device": "cpu", "dtype": torch.float64,
    }  # fmt: skip
    conv, x = nn.Conv2d(**keywords), torch.randn(3, 2, 9, 10, dtype=torch.float64)
    for layer in SparseCoding2d(**keywords), SparseCoding2d(*keywords.values()):
        assert layer(x).shape == conv(x).shape
        assert layer.weight.shape == conv.weight.shape
        assert {tensor.dtype for tensor in layer.state_dict().values()} == {torch.float64}
        for name in "in_channels", "out_channels", "kernel_size", "stride", "padding":
            assert getattr(layer, name) == getattr(conv, name)


@pytest.mark.parametrize("momentum", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_every_option_at_once(momentum, warm):
    steps = 4
    layer = SparseCoding2d(
        2, 6, 4, 2, 1, iterations=steps - 1, shared=False, tied=False, own_decoder=True, momentum=momentum,
        threshold=[0.02] * steps, threshold_slope=[0.1] * steps, step_size=[0.5, 0.6, 0.7, 0.8],
    )  # fmt: skip
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    x, noise, mask = torch.randn(3, 2, 10, 12), torch.rand(3), torch.rand(3, 1, 10, 12)
    first = torch.randn(3, 6, 5, 6) if warm else None

    code = start = first if warm else torch.zeros(3, 6, 5, 6)
    t = 1
    for k in range(steps):
        residual = mask * (x - F.conv_transpose2d(start, layer.synthesis_atoms()[k], None, 2, 1))
        threshold = layer.threshold[k] + noise[:, None] * layer.threshold_slope[k]
        update = layer.step_size()[k] * F.conv2d(residual, layer.atoms()[k], None, 2, 1)
        previous, code = code, soft(start + update, threshold[..., None, None])
        previous_t, t = t, (1 + math.sqrt(1 + 4 * t * t)) / 2
        start = code + momentum * (previous_t - 1) / t * (code - previous)
    expected = F.conv_transpose2d(code, layer.decoder, None, 2, 1)

    found = layer.reconstruct(x, first, mask=mask, noise_level=noise)
    assert_near(layer(x, first, mask=mask, noise_level=noise), code)
    assert_near(found, expected)
    assert_near(grads(found, layer.parameters()), grads(expected, layer.parameters()))


@pytest.mark.parametrize("level", [0.3, torch.tensor(0.3), torch.full((3,), 0.3), torch.full((3, 1, 1), 0.3)])
def test_forms_of_the_noise_level(level):
    layer, x = SparseCoding1d(1, 4, 5, threshold=0.01, threshold_slope=0.2), torch.randn(3, 1, 20)
    assert_close(layer(x, noise_level=level), layer(x, threshold=0.07))


def test_thresholds_from_another_network_get_gradients():
    layer, x = SparseCoding1d(1, 4, 5), torch.randn(3, 1, 20)
    threshold = (0.1 * torch.rand(3, 4, 1)).requires_grad_()
    expected = reference.encode(x, layer.atoms(), threshold, layer.step_size(), iterations=3)
    assert_near(grads(layer(x, threshold=threshold), [threshold]), grads(expected, [threshold]))


def test_fixed_settings_are_saved_but_not_learned():
    layer = SparseCoding1d(1, 4, 5, threshold=0.1, step_size=0.7, learn_threshold=False, learn_step_size=False)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    restored, x = SparseCoding1d(1, 4, 5, learn_threshold=False, learn_step_size=False), torch.randn(2, 1, 20)
    restored.load_state_dict(layer.state_dict())
    assert_close(restored(x), reference.encode(x, layer.atoms(), 0.1, 0.7, iterations=3))


@pytest.mark.parametrize("options", [{}, {"momentum": True}, {"shared": False, "tied": False}], ids=str)
def test_training_keeps_the_defaults_stable(options):
    layer = SparseCoding2d(2, 6, 4, 2, iterations=1, **options)
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        (-layer(torch.randn(2, 2, 12, 12)).abs().mean()).backward()  # Drives the norms up.
        optimizer.step()
    assert layer.weight.norm() > 1.2 * layer.atoms().norm()  # Or there was nothing to divide out.
    for atoms in layer.atoms(), layer.synthesis_atoms():
        for step in atoms.view(-1, 6, 2, 4, 4):
            assert measured_norm(step, layer.stride) == pytest.approx(1, abs=0.04)
    nn.init.constant_(layer.step_logit, 1e6)
    assert layer.step_size() == (1 if layer.momentum else 1.8)


def test_built_on_the_meta_device_then_reset():
    options = {"threshold": 0.2, "step_size": 0.5, "tied": False, "own_decoder": True}
    with torch.device("meta"):
        late = SparseCoding2d(1, 4, 3, **options)
    late.to_empty(device="cpu")
    torch.manual_seed(1)
    late.reset_parameters()
    torch.manual_seed(1)
    assert_close(late.state_dict(), SparseCoding2d(1, 4, 3, **options).state_dict())


def test_from_conv_copies_the_numbers_as_they_are():
    analysis = nn.Conv2d(2, 5, 3, 2, 1, bias=False, dtype=torch.float64)
    synthesis, decoder = (nn.ConvTranspose2d(5, n, 3, 2, 1, 1, bias=False, dtype=torch.float64) for n in (2, 3))
    threshold, generator = torch.rand(1, 5, 1, 1, dtype=torch.float64) / 9, torch.get_rng_state()
    layer = SparseCoding2d.from_conv(analysis, synthesis, decoder, iterations=1, threshold=threshold, step_size=0.1)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(layer.atoms(), analysis.weight)
    assert layer.weight.data_ptr() != analysis.weight.data_ptr()

    x = torch.randn(2, 2, 8, 10, dtype=torch.float64)
    code = soft(0.1 * analysis(x), threshold)
    code = soft(code + 0.1 * analysis(x - synthesis(code)), threshold)
    assert_close(layer.decode(layer(x)), decoder(code), rtol=1e-12, atol=1e-12)


def test_from_conv_keeps_shared_weights_shared():
    conv, transposed = nn.Conv1d(2, 5, 3, bias=False), nn.ConvTranspose1d(5, 2, 3, bias=False)

    def learned(*convs):
        return {name for name, _ in SparseCoding1d.from_conv(*convs, learn_threshold=False).named_parameters()}

    assert learned(transposed) == {"weight"}
    assert learned(conv, transposed, transposed) == {"weight", "synthesis"}
    transposed.weight = conv.weight
    assert learned(conv, transposed) == learned(conv, None, transposed) == {"weight"}


def test_from_conv_takes_the_effective_weight_of_a_parametrization():
    conv, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 5, 3, bias=False)), torch.randn(2, 2, 9)
    nn.init.normal_(conv.parametrizations.weight.original0)
    with pytest.warns(UserWarning, match="weight is computed from other parameters"):
        assert_near(SparseCoding1d.from_conv(conv, iterations=0)(x), conv(x))


def test_from_conv_keeps_frozen_weights_frozen():
    conv, transposed = nn.Conv1d(2, 5, 3, bias=False), nn.ConvTranspose1d(5, 2, 3, bias=False).requires_grad_(False)
    with torch.no_grad():
        layer = SparseCoding1d.from_conv([conv, conv], [transposed, transposed])
    assert (layer.weight.requires_grad, layer.synthesis.requires_grad) == (True, False)


def test_from_conv_takes_a_plain_convolution_as_the_synthesis():
    conv, back = nn.Conv2d(2, 5, (3, 5), padding="same", bias=False), nn.Conv2d(5, 2, (3, 5), 1, (1, 2), bias=False)
    x = torch.randn(2, 2, 8, 9)
    code = soft(conv(x), 0.1)
    expected = back(soft(code + conv(x - back(code)), 0.1))
    assert_near(SparseCoding2d.from_conv(conv, back, iterations=1, threshold=0.1).reconstruct(x), expected)


@pytest.mark.parametrize("separate", [False, True])
def test_from_conv_takes_biases_into_the_thresholds_of_relu(separate):
    convs = [nn.Conv1d(2, 5, 3) for _ in range(3)] if separate else [nn.Conv1d(2, 5, 3)] * 3
    step_sizes, x = [0.5, 0.3, 0.2], torch.randn(2, 2, 15)
    code = torch.zeros(2, 5, 13)
    for conv, step_size in zip(convs, step_sizes, strict=True):
        code = F.relu(code + step_size * conv(x - F.conv_transpose1d(code, conv.weight)) - 0.01)
    options = {"iterations": 2, "shrink": "relu", "threshold": 0.01, "step_size": step_sizes}
    assert_near(SparseCoding1d.from_conv(convs if separate else convs[0], **options)(x), code)
    assert_near(SparseCoding1d.from_conv(convs[0], iterations=0, shrink="relu")(x), convs[0](x).relu())


@pytest.mark.parametrize("momentum", [False, True])
def test_from_dictionary_solves_the_lasso(momentum):
    weight, x, lam = 3 * torch.randn(4, 1, 4), torch.randn(2, 1, 30), 2.0
    layer = SparseCoding1d.from_dictionary(weight, lam, stride=2, iterations=1500, momentum=momentum)
    with torch.no_grad():
        code = layer(x)
        slope = F.conv1d(x - layer.decode(code), weight, stride=2)
    assert code.any()
    assert slope.abs().max() <= 1.01 * lam
    assert_close(slope[code != 0], lam * code[code != 0].sign(), rtol=0.01, atol=0)


@pytest.mark.parametrize("shape", [(2, 3, 40, 50), (3, 40, 50), (2, 3, 2001), (3, 2001)], ids=str)
def test_large_codes_come_back_contiguous(shape):
    """They take a quicker way between the formats than small ones."""
    layer = LAYERS[1 if 2001 in shape else 2](3, 37, 3, iterations=1, shrink="none")
    x = torch.randn(shape, requires_grad=True)
    code, expected = layer(x).mul_(2), 2 * reference.encode(x, layer.atoms(), 0.0, iterations=1, shrink="none")
    assert code.is_contiguous()
    assert_near(code, expected)
    assert_near(grads(code, [x]), grads(expected, [x]))


def test_large_codes_can_be_differentiated_twice():
    layer, x = SparseCoding2d(3, 37, 3, shrink="none", iterations=0), torch.randn(2, 3, 40, 50, requires_grad=True)

    def second(output):
        (first,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        return grads(first, [x])

    atoms = layer.atoms()
    assert_near(second(layer.decode(layer(x))), second(F.conv_transpose2d(F.conv2d(x, atoms), atoms)))


@pytest.mark.parametrize("axes", [1, 2])
def test_a_model_with_stacked_weights_converts_to_channels_last(axes):
    model, x = nn.Sequential(LAYERS[axes](2, 5, 3, 2, shared=False, tied=False)), torch.randn(3, 2, *[9] * axes)
    expected = grads(model(x), model.parameters())
    model.to(memory_format=torch.channels_last).double().float().share_memory()
    assert_close(grads(model(x), model.parameters()), expected)
    assert model[0].weight.is_shared()


def test_results_have_the_memory_format_of_the_input():
    layer, x, last = SparseCoding2d(2, 5, 4, padding="same"), torch.randn(3, 2, 8, 9), torch.channels_last
    for method in layer, layer.reconstruct, lambda x: layer.decode(layer(x)):
        assert method(x).is_contiguous()
        assert method(x.to(memory_format=last)).is_contiguous(memory_format=last)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilation": 2}, "dilation is 2"),
        ({"groups": 2}, "groups is 2"),
        ({"padding_mode": "reflect"}, "padding_mode is 'reflect'"),
        ({"bias": True}, "bias is True"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"iterations": -1}, "iterations is -1"),
        ({"shrink": "hard"}, "shrink is 'hard'"),
        ({"threshold": [0.1] * 3}, "threshold has 3 entries; expected 4"),
        ({"threshold": torch.zeros(2, 2)}, r"threshold has shape \(2, 2\)"),
        ({"step_size": 2.0}, "less than 1.8"),
        ({"step_size": 1.5, "momentum": True}, "less than 1.0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        SparseCoding2d(2, 4, 3, **options)


def conv(**options):
    return nn.Conv2d(2, 4, 3, **({"bias": False} | options))


def transposed(kernel_size=3, **options):
    return nn.ConvTranspose2d(4, 2, kernel_size, **({"bias": False} | options))


@pytest.mark.parametrize(
    ("convs", "options", "message"),
    [
        ([conv(dilation=2)], {}, "conv.dilation"),
        ([conv(groups=2)], {}, "conv.groups"),
        ([conv(padding_mode="circular")], {}, "conv.padding_mode"),
        ([conv(bias=True)], {}, "conv has a bias"),
        ([conv(), transposed(bias=True)], {"shrink": "relu"}, "synthesis has a bias"),
        ([conv(), None, transposed(bias=True)], {}, "decoder has a bias"),
        ([conv(), transposed(stride=2)], {}, "synthesis.stride"),
        ([conv(), transposed(padding=1)], {}, "synthesis amounts to the padding"),
        ([conv(), transposed(5)], {}, "synthesis has shape"),
        ([[conv(), conv()], [transposed()]], {}, "synthesis has 1 entries; expected 2"),
        ([[conv(), conv()]], {"iterations": 2}, "weight has 2 entries; expected 3"),
        ([nn.utils.spectral_norm(conv())], {}, "conv has a hook"),
        ([type("Standardized", (nn.Conv2d,), {"forward": None})(2, 4, 3)], {}, "a forward of its own"),
        ([[]], {}, "conv is empty"),
        ([nn.Conv1d(2, 4, 3)], {}, "conv is a Conv1d"),
        ([conv()], {"normalize": True}, "normalize is True"),
        ([conv()], {"stride": 2}, "stride is given"),
        ([conv()], {"tied": False}, "tied is given"),
    ],
)
def test_what_from_conv_cannot_keep_is_refused(convs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SparseCoding2d.from_conv(*convs, **options)


@pytest.mark.parametrize(
    ("options", "shape", "arguments", "message"),
    [
        ({}, (3, 1, 8, 8), {}, r"x has shape \(3, 1, 8, 8\); expected \(batch, 2, height, width\)"),
        ({}, (8, 8), {}, "x has shape"),
        ({}, (3, 2, 8, 8), {"noise_level": 0.1}, "no threshold_slope"),
        ({"threshold_slope": 0.1}, (3, 2, 8, 8), {}, "noise_level is None"),
        ({"threshold_slope": 0.1}, (3, 2, 8, 8), {"noise_level": torch.ones(2)}, "one for each of 3 samples"),
        ({"padding": "same"}, (3, 2, 8, 8), {"mask": torch.ones(9, 9)}, "mask has shape"),
    ],
)
def test_bad_calls_are_named(options, shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        SparseCoding2d(2, 4, 4, **options)(torch.zeros(shape), **arguments)


@pytest.mark.parametrize("then", ["load", "eval", "double"])
def test_a_replaced_weight_is_normalised_where_no_call_can_look_at_it(then):
    layer, weight = SparseCoding2d(3, 16, 5, tied=False).eval(), torch.randn(16, 3, 5, 5)
    if then == "load":
        layer.load_state_dict({"synthesis": weight}, strict=False)
    else:
        layer.synthesis.data.copy_(weight)
        getattr(layer, then)()
    atoms = torch.compile(layer.synthesis_atoms, backend="eager", fullgraph=True)()
    assert torch.linalg.matrix_norm(torch.fft.fft2(atoms, (32, 32)).permute(2, 3, 0, 1), 2).max() < 1.03


def test_from_conv_keeps_one_parameter_where_a_list_has_one():
    analyses = [nn.Conv1d(2, 4, 3, bias=False) for _ in range(3)]
    syntheses = [nn.ConvTranspose1d(4, 2, 3, bias=False) for _ in range(3)]
    for analysis, synthesis in zip(analyses, syntheses, strict=True):
        synthesis.weight = analysis.weight
    assert SparseCoding1d.from_conv(analyses, syntheses).synthesis is None
    repeated = SparseCoding1d.from_conv(analyses[:1] * 3)
    assert (repeated.weight.shape, repeated.iterations) == ((4, 2, 3), 2)


def test_from_conv_refuses_what_it_would_change():
    convs = [nn.Conv1d(2, 4, 3, bias=False) for _ in range(2)]
    convs[1].requires_grad_(False)
    with pytest.raises(ValueError, match=r"only one of conv\[0\] and conv\[1\] is frozen"):
        SparseCoding1d.from_conv(convs)
    convs[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(ValueError, match="conv has a hook"):
        SparseCoding1d.from_conv(convs[0])
    with pytest.raises(ValueError, match="output_padding is 1; expected less than the stride"):
        SparseCoding1d.from_weights(convs[1].weight, output_padding=1)


def test_lists_of_parameters_and_of_noise_levels():
    weights, thresholds, x = list(torch.randn(2, 4, 1, 3)), list(torch.rand(2, 4)), torch.randn(2, 1, 9)
    plain = SparseCoding1d.from_weights(weights, threshold=thresholds, threshold_slope=1.0)
    listed = SparseCoding1d.from_weights(
        nn.ParameterList(weights), threshold=nn.ParameterList(thresholds), threshold_slope=1.0
    )
    assert_close(listed(x, noise_level=[0.1, 0.4]), plain(x, noise_level=torch.tensor([0.1, 0.4])))
