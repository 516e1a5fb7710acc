import copy
import functools
import pickle

import pytest
import torch

from benchmarks.network_twins import TWINS
from lobcod_ops.nn.networks import LayeredBPNet, MLFISTANet, MLISTANet, MLLISTANet, MLLoBCoDNet

each_network = pytest.mark.parametrize("kind", TWINS, ids=lambda kind: kind.__name__)

# The strides leave samples over, so each synthesis must be told its size.
GEOMETRIES = {
    "2-D": (([6, 9, 5], [4, (3, 5), 2], [2, (1, 2), 1], [1, (1, 2), 0]), (13, 20)),
    "1-D": (([6, 9, 5], [7, 4, 3], [3, 2, 2], [2, 1, 0]), (50,)),
    "two layers": (([6, 5], 3, 2, 1), (8, 9)),
    "one layer": (([6], 3, 2, 1), (8, 9)),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network(kind, geometry="2-D", **options):
    layers, size = GEOMETRIES[geometry]
    blend = {"beta": 0.4} if kind is MLLoBCoDNet else {}
    return kind(2, *layers, **({"axes": len(size), "iterations": 3, "threshold": 0.02} | blend | options))


def trained(kind, geometry="2-D", **options):
    """With every parameter off its start, so that none can stand in for another."""
    net = network(kind, geometry, **options)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    return net


def signal(geometry="2-D", batch=(3,), **options):
    return torch.randn(*batch, 2, *GEOMETRIES[geometry][1], **options)


def with_gradients(run, net, x):
    codes = run(x)
    assert all(code.any() for code in codes)
    loss = sum((code + 1).square().sum() for code in codes)
    return codes, torch.autograd.grad(loss, [x, *net.parameters()])


@each_network
@pytest.mark.parametrize(
    ("geometry", "batch", "options"),
    [
        ("2-D", (3,), {}),
        ("2-D", (), {"shrink": "soft"}),
        ("2-D", (3,), {"normalize": False, "learn_step_size": False}),
        ("1-D", (3,), {"shrink": "soft"}),
        ("1-D", (), {}),
        ("one layer", (3,), {}),
    ],
    ids=str,
)
def test_codes_and_gradients_are_the_twins(kind, geometry, batch, options):
    net = trained(kind, geometry, dtype=torch.float64, **options)
    x = signal(geometry, batch, dtype=torch.float64, requires_grad=True)
    expected = with_gradients(functools.partial(TWINS[kind], net), net, x)
    torch.testing.assert_close(with_gradients(net.codes, net, x), expected, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(net(x), expected[0][-1])


@each_network
@pytest.mark.parametrize("geometry", ["2-D", "1-D"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_kernels_give_the_float64_twin(kind, geometry, device, without_tf32):
    net, x = trained(kind, geometry, device=device).eval(), signal(geometry, device=device, requires_grad=True)
    exact = copy.deepcopy(net).double()
    codes, gradients = with_gradients(net.codes, net, x)
    expected = with_gradients(functools.partial(TWINS[kind], exact), exact, x.double())
    for found, wanted in zip([*codes, *gradients], [*expected[0], *expected[1]], strict=True):
        assert (found - wanted).norm() < (1e-5 if found.dim() else 1e-4) * wanted.norm()  # A lone sum may cancel.


@each_network
def test_without_iterations_it_is_a_cnn(kind):
    net, x = trained(kind, iterations=0, normalize=False, learn_step_size=False), signal()
    net.beta = 0.0
    expected = x
    for layer in net.layers:
        expected = torch.conv2d(expected, layer.weight, -layer.threshold, layer.stride, layer.padding).relu()
    torch.testing.assert_close(net(x), expected)


@each_network
def test_negative_iterations_are_refused(kind):
    with pytest.raises(ValueError, match="iterations is -1"):
        network(kind, iterations=-1)(signal())


def test_ml_lista_starts_as_ml_ista_and_returns_there_on_a_reset():
    lista, ista, x = trained(MLLISTANet), network(MLISTANet), signal()
    for layer in lista.layers:
        layer.reset_parameters()
    for net in (lista, network(MLLISTANet)):
        ista.load_state_dict(net.state_dict(), strict=False)
        torch.testing.assert_close(net(x), ista(x))


@each_network
@pytest.mark.parametrize("shrink", ["none", "relu"])
def test_codes_settle_at_the_largest_step_sizes(kind, shrink):
    """Square layers of orthogonal atoms have every singular value at 1, so their step sizes multiply in full."""
    net = kind(4, [4, 4, 4], 1, axes=1, iterations=60, shrink=shrink, dtype=torch.float64)
    with torch.no_grad():
        for layer in net.layers:
            for atoms in (p for p in layer.parameters() if p.dim() == 3):
                atoms.copy_(5 * torch.eye(4)[:, :, None])
            layer.step_logit.fill_(50)
        x = torch.rand(2, 4, 5, dtype=torch.float64)
        torch.testing.assert_close(net(x), x, rtol=0, atol=0.02)


def test_with_momentum_the_step_size_is_at_most_one():
    for layer in network(MLFISTANet).layers:
        assert layer.step_size().item() == pytest.approx(0.9)
        torch.nn.init.constant_(layer.step_logit, 1e6)
        assert layer.step_size() == 1


def test_momentum_brings_the_code_nearer_to_the_solution():
    x, options = signal("one layer"), {"learn_step_size": False, "iterations": 15}
    ista, fista, solved = (network(kind, "one layer", **options) for kind in (MLISTANet, MLFISTANet, LayeredBPNet))
    for net in (ista, fista):
        net.load_state_dict(solved.state_dict())
    solved.iterations = 1000
    with torch.no_grad():
        solution = solved(x)
        assert (fista(x) - solution).norm() < 0.8 * (ista(x) - solution).norm()


@each_network
def test_compiles_as_one_graph(kind):
    torch.compiler.reset()
    net = trained(kind, "two layers", iterations=2, normalize=False)  # test_nn.py compiles the norm.
    x = signal("two layers", requires_grad=True)
    compiled = torch.compile(net.codes, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, net, x), with_gradients(net.codes, net, x))


@each_network
def test_copies_and_state_dicts_give_the_same_codes(kind):
    net, restored, x = trained(kind), network(kind), signal()
    expected = net(x)
    restored.load_state_dict(net.state_dict())
    for other in (restored, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(other(x), expected)


@each_network
def test_outputs_follow_the_inputs_format_and_autocast(kind):
    net, x = network(kind), signal()
    assert all(code.is_contiguous() for code in net.codes(x))
    assert net(x.to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    assert net(x[:0]).shape == (0, *net(x).shape[1:])
    with torch.autocast("cpu", torch.bfloat16):
        assert net(x).dtype == torch.bfloat16


@each_network
def test_nan_reaches_the_output_of_its_own_sample_alone(kind):
    net, x = network(kind), signal()
    clean = net(x)
    x[1, 0, 6, 9] = torch.nan
    assert net(x)[1].isnan().any()
    torch.testing.assert_close(net(x)[::2], clean[::2])


@each_network
def test_no_value_is_read_on_the_host(kind):
    net = network(kind, "one layer", device="meta", normalize=False)
    net(signal("one layer", device="meta")).sum().backward()
    assert all(parameter.grad.is_meta for parameter in net.parameters())
