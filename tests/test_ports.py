"""A port trains as its original does, and a step size can be assigned, sharded and loaded from release 0.1.0."""

import copy
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lobcod_ops import reference
from lobcod_ops.nn import Dictionary, MLLoBCoDNet, SparseCoding1d


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def record_losses(reconstruct, parameters):
    x = torch.randn(4, 2, 16, generator=torch.Generator().manual_seed(0))
    optimizer, losses = torch.optim.AdamW(parameters, 0.01, weight_decay=0.1), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append((reconstruct(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


# A letter is one parameter, a capital a frozen one, and several letters are a list.
SHARING_PATTERNS = [
    "weight=a step_size=s", "weight=aaa threshold=ttt step_size=sss", "weight=abb threshold=tut step_size=rss",
    "weight=a synthesis=a decoder=a", "weight=a synthesis=b decoder=a", "weight=abc synthesis=abc decoder=c",
    "weight=abc synthesis=cab decoder=a", "weight=abc synthesis=def decoder=d", "weight=a synthesis=bab decoder=b",
    "weight=A synthesis=b threshold=T step_size=S", "weight=ABC synthesis=ddd threshold=t step_size=SSS",
]  # fmt: skip


@pytest.mark.parametrize("pattern", SHARING_PATTERNS)
def test_port_follows_loss_curve_of_original(pattern):
    values = {letter: torch.randn(5, 2, 3) / 6 for letter in "abcdef"}
    values |= {"r": torch.tensor(0.5), "s": torch.tensor(0.3), "t": torch.rand(5) / 9, "u": torch.rand(5) / 9}
    parameters = {letter: nn.Parameter(value) for letter, value in values.items()}
    parameters |= {letter.upper(): nn.Parameter(value.clone(), False) for letter, value in values.items()}
    arguments = {"threshold": parameters["T"], "step_size": 1.0}
    for name, letters in (assignment.split("=") for assignment in pattern.split()):
        arguments[name] = parameters[letters] if len(letters) == 1 else [parameters[letter] for letter in letters]
    layer = pickle.loads(pickle.dumps(SparseCoding1d.from_weights(**arguments, iterations=2)))
    decoder = arguments.pop("decoder", arguments.get("synthesis", arguments["weight"]))
    decoder = decoder[-1] if isinstance(decoder, list) else decoder

    def reconstruct(x):
        return reference.synthesize(reference.encode(x, **arguments, iterations=2), decoder)

    assert_close(record_losses(layer.reconstruct, layer.parameters()), record_losses(reconstruct, parameters.values()))


def test_from_conv_keeps_partial_sharing_of_mirrored_convolutions():
    first, later = (nn.Conv1d(2, 5, 3, padding=1, bias=False) for _ in range(2))
    backs = nn.ModuleList(nn.Conv1d(5, 2, 3, padding=1, bias=False) for _ in range(2))
    analyses, syntheses = [first, later, later, later], [backs[0], backs[1], backs[0], backs[1]]
    layer = SparseCoding1d.from_conv(analyses, syntheses, shrink="none", learn_threshold=False)

    def reconstruct(x):
        code = first(x)
        for analysis, synthesis in zip(analyses[1:], syntheses[1:], strict=True):
            code = code + analysis(x - synthesis(code))
        return syntheses[-1](code)

    expected = record_losses(reconstruct, [first.weight, later.weight, *backs.parameters()])
    assert_close(record_losses(layer.reconstruct, layer.parameters()), expected)
    x = torch.randn(1, 2, 9)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


@pytest.mark.parametrize(
    ("steps", "threshold", "step_size"),
    [
        ("aaa", None, None), ("aaa", 0.05, 0.3), ("aaa", "parameter", None), ("aaa", None, "parameter"),
        ("abz", 0.05, 0.3), ("abb", "parameter", "parameter"), ("ann", 0.05, None), ("nnn", 0.05, 0.3),
        ("nnn", None, None), ("fff", "parameter", "parameter"),
    ],
)  # fmt: skip
def test_from_conv_follows_loss_curve_with_biases_and_numbers(steps, threshold, step_size):
    """The bias of `z` is zero, that of `f` is frozen, and `n` has none."""
    modules = nn.ModuleDict({letter: nn.Conv1d(2, 5, 3, bias=letter != "n") for letter in "abzfn"})
    nn.init.zeros_(modules["z"].bias)
    modules["f"].bias.requires_grad_(False)
    convs = [modules[letter] for letter in steps]
    parameters = {"threshold": nn.Parameter(torch.rand(5, 1) / 9), "step_size": nn.Parameter(torch.tensor(0.4))}
    given = {"threshold": threshold, "step_size": step_size}
    options = {name: parameters[name] if value == "parameter" else value for name, value in given.items() if value}
    layer = pickle.loads(pickle.dumps(SparseCoding1d.from_conv(convs, shrink="relu", **options)))

    def reconstruct(x):
        code = torch.zeros(4, 5, 14)
        for conv in convs:
            update = options.get("step_size", 1) * conv(x - torch.conv_transpose1d(code, conv.weight))
            code = torch.relu(code + update - options.get("threshold", 0))
        return torch.conv_transpose1d(code, convs[-1].weight)

    expected = record_losses(reconstruct, [*modules.parameters(), *parameters.values()])
    assert_close(record_losses(layer.reconstruct, layer.parameters()), expected)
    x = torch.randn(1, 2, 9)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    torch.compiler.reset()


def test_number_as_threshold_trains_only_on_request():
    conv, slope = nn.Conv1d(2, 5, 3, bias=False), nn.Parameter(torch.rand(5))
    assert SparseCoding1d.from_conv(conv, threshold=0.1, learn_threshold=True).threshold.requires_grad
    layer = SparseCoding1d.from_conv(conv, threshold=0.1, threshold_slope=slope)
    assert (layer.threshold.requires_grad, layer.threshold_slope.requires_grad) == (False, True)


def test_from_conv_warns_of_omitted_trainable_bias():
    conv = nn.Conv1d(2, 5, 3)
    nn.init.zeros_(conv.bias)
    with pytest.warns(UserWarning, match="conv.bias is zero but trainable"):
        SparseCoding1d.from_conv(conv)


@pytest.mark.parametrize("start", [0.05, torch.tensor(0.05)])
@pytest.mark.parametrize("is_list", [False, True])
def test_port_loads_threshold_that_includes_bias(is_list, start):
    convs, x = [nn.Conv1d(2, 5, 3) for _ in range(3)], torch.randn(2, 2, 9)
    options = {"iterations": 2, "shrink": "relu", "step_size": 0.3}
    weight, threshold = [conv.weight for conv in convs], list(torch.randn(3, 5) / 9)
    if not is_list:
        convs, weight, threshold = convs[0], weight[0], threshold[0]
    stored = SparseCoding1d.from_weights(weight, threshold=threshold, **options)
    layer = SparseCoding1d.from_conv(convs, threshold=start, **options)
    layer.load_state_dict(stored.state_dict())
    assert_close(layer(x), stored(x))


def test_port_names_argument_that_cannot_train_as_original():
    weight, parameter = torch.randn(5, 2, 3), nn.Parameter(torch.tensor(4.0))
    with pytest.raises(ValueError, match="only some entries of step_size"):
        SparseCoding1d.from_weights(weight, step_size=[1.0, parameter], iterations=1)
    with pytest.warns(UserWarning, match="step_size is computed from other parameters"):
        SparseCoding1d.from_weights(weight, step_size=1 / parameter)
    assert not SparseCoding1d.from_weights(weight, step_size=parameter, learn_step_size=False).step_size().requires_grad


@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"learn_step_size": False}, {"step_size": [0.5] * 4}])
def test_assigned_step_size_is_used(options):
    layer, x = SparseCoding1d(2, 5, 3, **options), torch.randn(2, 2, 9)
    layer.step_size = 0.05
    assert_close(layer(x), reference.encode(x, layer.atoms(), 0.01, 0.05, iterations=3))


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({}, "step_size", 2.0, "less than 1.8"),
        ({}, "step_size", [0.1, 0.2], "step_size has 2 entries"),
        ({}, "step_size", nn.Parameter(torch.ones(())), "step_size is a parameter"),
        ({"learn_step_size": False}, "step_size", 0.5, "step_size is fixed"),
        ({}, "atoms", torch.ones(3), "assignment to weight"),
    ],
)
def test_invalid_assignment_raises(options, name, value, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        setattr(Dictionary(1, 4, 3, **options), name, value)


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop])
def test_training_resumes_from_scalar_step_size(optimizer_class):
    def take_step(layer, optimizer):
        optimizer.zero_grad()
        layer(x).square().sum().backward()
        optimizer.step()

    stored, resumed, x = SparseCoding1d(2, 5, 3), SparseCoding1d(2, 5, 3), torch.randn(2, 2, 9)
    stored.step_logit = nn.Parameter(stored.step_logit.detach().squeeze())
    optimizers = [optimizer_class(layer.parameters()) for layer in (stored, resumed)]
    take_step(stored, optimizers[0])
    resumed.load_state_dict(stored.state_dict())
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    for parameter, state in optimizers[1].state.items():  # The upgrade step of docs/modules.md.
        if parameter.shape == (1,):
            state |= {name: value.reshape(1) for name, value in state.items() if name not in ("step", "mu_product")}
    for layer, optimizer in zip((stored, resumed), optimizers, strict=True):
        take_step(layer, optimizer)
    assert resumed.step_logit.shape == (1,)
    assert_close(resumed.step_size(), stored.step_size())


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*FSDP")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["layer", "unnormalized", "network"])
def test_fsdp_trains_module(kind, version, process_group):
    from torch.distributed import fsdp

    if kind == "network":
        module = MLLoBCoDNet(2, [4, 2], 3, paddings=1, axes=1, beta=0.5)
    else:
        module = SparseCoding1d(2, 2, 3, padding=1, normalize=kind == "layer")
    unsharded = copy.deepcopy(module)
    if version == 1:
        module = fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"))
    else:
        fsdp.fully_shard(module, mesh=dist.init_device_mesh("cpu", (1,)))
    assert_close(record_losses(module, module.parameters()), record_losses(unsharded, unsharded.parameters()))
