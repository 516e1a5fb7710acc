import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from calls import DEVICES
from lobcod_ops import reference
from lobcod_ops.nn import Dictionary, MLLoBCoDNet
from norms import measured_norm


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network(channels=2, **options):
    return MLLoBCoDNet(channels, [6, 9], [4, (3, 5)], [2, (1, 2)], 1, **({"iterations": 2, "beta": 0.4} | options))


def signal(channels=2, **options):
    return torch.randn(3, channels, 14, 19, **options)


def train(net, steps, rate=0.02):
    """Reward large codes, which drives the norms and the step sizes up."""
    optimizer = torch.optim.Adam(net.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        (-net(signal()).mean()).backward()
        optimizer.step()


def test_without_normalize_it_is_the_literal_network():
    net, x = network(normalize=False, learn_step_size=False, threshold=0.01), signal()
    weights, thresholds = [layer.weight for layer in net.layers], [layer.threshold for layer in net.layers]
    expected = reference.ml_lobcod(
        x, weights, thresholds, [1, 1], strides=[2, (1, 2)], paddings=1, iterations=2, beta=0.4
    )
    torch.testing.assert_close(net.codes(x), expected)
    torch.testing.assert_close(net(x), expected[-1])


def test_backends_agree_on_every_gradient():
    net, x = network(), signal()
    twin = copy.deepcopy(net)
    twin.backend = "reference"
    ours, theirs = (torch.autograd.grad(n(x).square().mean(), list(n.parameters())) for n in (net, twin))
    torch.testing.assert_close(ours, theirs)
    assert all(gradient.any() for gradient in ours)


@pytest.mark.parametrize(
    ("kernel", "stride"), [((4, 4), 2), ((3, 12), 2), ((5, 5), 1), ((1, 1), 1), ((2, 3), (3, 2)), ((9,), 2)]
)
def test_atoms_have_spectral_norm_one(kernel, stride):
    layer = Dictionary(3, 10, kernel, stride, axes=len(kernel))
    with torch.no_grad():
        layer.weight.normal_(std=5)
    assert measured_norm(layer.atoms(), layer.stride) == pytest.approx(1, abs=0.03)


def test_training_keeps_the_steps_convergent_only_with_normalize():
    def worst_product(net):
        train(net, 40)
        with torch.no_grad():
            return max(layer.step_size() * measured_norm(layer.atoms(), layer.stride) ** 2 for layer in net.layers)

    assert worst_product(network()) < 2 < worst_product(network(normalize=False))


def test_step_size_starts_at_one_and_stays_below_two():
    layer = Dictionary(1, 4, 3)
    assert layer.step_size().item() == pytest.approx(1)
    torch.nn.init.constant_(layer.step_logit, 1e6)
    assert layer.step_size() < 2


def test_norm_recovers_from_a_zero_weight():
    layer = Dictionary(1, 4, 3)
    weight = layer.weight.detach().clone()
    torch.nn.init.zeros_(layer.weight)
    assert not layer.atoms().any()
    layer.weight.data.copy_(weight)
    assert measured_norm(layer.atoms(), layer.stride) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    net = network()
    train(net, 2, rate=0.2)
    net.zero_grad()
    twin = copy.deepcopy(net)
    inputs = [signal(requires_grad=True) for _ in range(2)]
    sum(net(x).square().sum() for x in inputs).backward()
    sum(checkpoint(twin, x, use_reentrant=reentrant).square().sum() for x in inputs).backward()
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in net.parameters()])
    torch.testing.assert_close(twin.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_state_dict_restores_the_outputs_and_beta(training):
    net, restored, x = network(beta=0.7), network(beta=0.0), signal()
    train(net, 3)
    net(x)
    restored.load_state_dict(net.state_dict())
    assert restored.beta == 0.7
    assert torch.equal(restored.train(training)(x), net.train(training)(x))


def test_output_has_the_memory_format_of_the_input():
    last = torch.channels_last
    assert network()(signal()).is_contiguous()
    assert all(code.is_contiguous(memory_format=last) for code in network().codes(signal().to(memory_format=last)))
    assert network(1)(signal(1).to(memory_format=last)).is_contiguous()
    assert MLLoBCoDNet(2, [5, 4], 3, axes=1)(torch.randn(2, 20, 2).mT).is_contiguous()


def test_autocast_leaves_the_norm_in_float32():
    net = network()
    atoms = net.layers[0].atoms()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(net.layers[0].atoms(), atoms)
        assert net(signal()).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    assert network(dtype=dtype)(signal(dtype=dtype)).dtype == dtype
    assert network().to(dtype)(signal(dtype=dtype)).dtype == dtype


def test_no_value_is_read_on_the_host():
    """Meta tensors have no values, so whatever would wait for a GPU raises here."""
    net = network(device="meta")
    net(signal(device="meta")).sum().backward()
    assert all(parameter.grad.is_meta for parameter in net.parameters())


def test_compiles_as_one_graph():
    net, x = network(), signal()
    train(net, 1)
    compiled = torch.compile(copy.deepcopy(net), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), net(x))


def test_torch_func_gives_the_gradients_of_autograd():
    net, x = network(), signal()
    net(x).sum().backward()
    parameters = dict(net.named_parameters())
    found = torch.func.grad(lambda p: torch.func.functional_call(net, p, x).sum())(parameters)
    torch.testing.assert_close(found, {name: p.grad for name, p in parameters.items()}, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 8, 3), "atoms is 8"),
        ((1, [8, 0], 3), "atoms is 0"),
        ((1, [8, 8], [3]), "kernel_sizes has 1 entries"),
        ((1, [8], 3, 0), "stride is 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MLLoBCoDNet(*arguments)


@pytest.mark.parametrize("training", [False, True])
def test_a_remembered_norm_is_never_out_of_date(training):
    layer, other = Dictionary(2, 6, 3).train(training), Dictionary(2, 6, 3)
    changes = [
        lambda: layer.weight.data.mul_(1 + 0.1 * torch.randn_like(layer.weight)),
        lambda: layer.norm.select_grid(is_coarse=True),
        lambda: layer.load_state_dict(other.state_dict()),
        layer.double,
    ]
    for change in changes:
        with torch.inference_mode():
            layer.atoms()
        layer.atoms().sum().backward()
        change()
        with torch.no_grad():
            assert torch.equal(copy.deepcopy(layer).atoms(), layer.atoms())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("beta", [0.7, 1 / 3])
def test_averaged_model_follows_beta(beta, device):
    net, x = network(beta=0.0, device=device), signal(device=device)
    average = AveragedModel(net)
    net.beta = beta
    average.update_parameters(net)
    torch.testing.assert_close(average(x), net(x))
    assert average.module.beta == beta


def test_beta_survives_conversions():
    net = network(beta=1 / 3, device="meta").to_empty(device="cpu").bfloat16()
    with torch.inference_mode():
        duplicate = copy.deepcopy(net)
    average = AveragedModel(network(beta=0.0))
    average.update_parameters(duplicate.float())
    assert net.beta == duplicate.beta == average.module.beta == 1 / 3
