"""The layers behave like any PyTorch operator. test_autograd.py and test_tracing.py say the same of the functions."""

import copy
import io
import math
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from calls import each_call, ours, tensors_for
from lobcod_ops.nn import SparseCoding1d, SparseCoding2d


class Default(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = SparseCoding2d(2, 5, 3, 2, 1, iterations=2)

    def forward(self, x):
        return self.layer(x)

    @staticmethod
    def shape(n):
        return 2, 8, n


class Elaborate(nn.Module):
    """Every option, on one axis."""

    def __init__(self):
        super().__init__()
        self.layer = SparseCoding1d(
            2, 5, 4, padding="same", iterations=2, shared=False, tied=False, own_decoder=True, momentum=True,
            threshold=[0.01] * 3, threshold_slope=0.02, step_size=[0.8] * 3,
        )  # fmt: skip

    def forward(self, x):
        return self.layer.reconstruct(x, mask=x.detach() > -1, noise_level=x.square().mean((-2, -1)))

    @staticmethod
    def shape(n):
        return 2, n


@pytest.fixture(params=[Default, Elaborate])
def net(request):
    """After a step of training, so that the power iteration has something to follow."""
    torch.manual_seed(0)
    net = request.param()
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    loss(net(signal(net))).backward()
    optimizer.step()
    optimizer.zero_grad()
    return net


def signal(net, batch=3, n=11, **options):
    return torch.randn(batch, *net.shape(n), **options)


def loss(output):
    return output.float().sin().sum()


def in_pytorch(net):
    twin = copy.deepcopy(net)
    twin.layer.backend = "reference"
    return twin


def results(function, net, x):
    """The output, then the gradients of `x` and of every parameter."""
    x = x.detach().requires_grad_()
    output = function(x)
    return [output, *torch.autograd.grad(loss(output), [x, *net.parameters()])]


def assert_matches(function, net, twin, x):
    assert_close(results(function, net, x), results(twin, twin, x), rtol=1e-4, atol=1e-4)


def test_one_dynamic_graph_serves_every_batch_and_length(net):
    torch.compiler.reset()
    twin, counter = in_pytorch(net), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(net, backend=counter, fullgraph=True, dynamic=True)
    for batch, n in (7, 11), (6, 20), (13, 9):
        assert_matches(compiled, net, twin, signal(net, batch, n))
    assert counter.frame_count == 1
    assert "lobcod.unfold" in counter.graphs[0].code
    assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(net, strict):
    dynamic, file = torch.export.Dim.DYNAMIC, io.BytesIO()
    x = signal(net.eval())
    program = torch.export.export(net, (x,), dynamic_shapes=({0: dynamic, x.dim() - 1: dynamic},), strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    x = signal(net, 4, 17)
    assert_close(torch.export.load(file).module()(x), net(x))


def test_autocast(net):
    x = signal(net)
    with torch.autocast("cpu", torch.bfloat16):
        output, *grads = results(net, net, x)
    assert (output.dtype, {grad.dtype for grad in grads}) == (torch.bfloat16, {torch.float32})
    assert (output - net(x)).norm() < 0.03 * net(x).norm()


def test_float64_passes_gradcheck_and_double_backward(net):
    names, parameters = zip(*net.double().eval().named_parameters(), strict=True)
    tensors = [tensor.detach().requires_grad_() for tensor in (signal(net, dtype=torch.float64), *parameters)]

    def function(x, *parameters):
        return torch.func.functional_call(net, dict(zip(names, parameters, strict=True)), x)

    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_gradient_penalty(net):
    def penalty_grads(net):
        (first,) = torch.autograd.grad(loss(net(x)), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), list(net.parameters()))

    x, twin = signal(net, requires_grad=True), in_pytorch(net)
    assert_close(penalty_grads(net), penalty_grads(twin), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_vmap_of_func_grad_gives_each_sample_its_gradients(net, training):
    x, parameters = signal(net), dict(net.train(training).named_parameters())
    expected = [results(net, net, sample)[2:] for sample in x]
    gradient = torch.func.grad(lambda parameters, sample: loss(torch.func.functional_call(net, parameters, sample)))
    found = torch.func.vmap(gradient, in_dims=(None, 0))(parameters, x)
    assert_close(list(found.values()), list(map(torch.stack, zip(*expected, strict=True))), rtol=1e-4, atol=1e-4)


def test_vmap_over_an_ensemble(net):
    nets, x = [net.eval(), type(net)().eval()], signal(net)
    found = torch.func.vmap(lambda state: torch.func.functional_call(net, state, x))(
        torch.func.stack_module_state(nets)
    )
    assert_close(found, torch.stack([member(x) for member in nets]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(net, reentrant):
    twin, inputs = copy.deepcopy(net), [signal(net, requires_grad=True) for _ in range(2)]
    sum(loss(twin(x)) for x in inputs).backward()
    sum(loss(checkpoint(net, x, use_reentrant=reentrant)) for x in inputs).backward()
    assert_close([p.grad for p in net.parameters()], [p.grad for p in twin.parameters()])
    assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_inference_mode_then_training(net, training):
    twin, x = in_pytorch(net.train(training)), signal(net)
    with torch.inference_mode():
        assert_close(net(x), twin(x))
    assert_matches(net, net, twin, x)


def train_in_parallel(rank, store, pickled, batches, folder):
    net = pickle.loads(pickled)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    train(nn.parallel.DistributedDataParallel(net), batches[:, rank])
    torch.save(net.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


def train(net, batches):
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for x in batches:
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()


def test_two_processes_train_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.manual_seed(0)
    net, batches = nn.Sequential(Elaborate(), SparseCoding1d(2, 4, 3)), torch.randn(3, 2, 4, 2, 11)
    store = (tmp_path / "store").as_uri()
    # A copy for each process, since tensors that are passed to one share their memory.
    torch.multiprocessing.spawn(train_in_parallel, (store, pickle.dumps(net), batches, tmp_path), nprocs=2)
    train(net, batches.flatten(1, 2))
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), net.state_dict())


def restored_from_state(net):
    file, fresh = io.BytesIO(), type(net)().train(net.training)
    torch.save(net.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


def unpickled(net):
    return pickle.loads(pickle.dumps(net))


@pytest.mark.parametrize("clone", [restored_from_state, copy.deepcopy, unpickled])
@pytest.mark.parametrize("training", [False, True])
def test_a_copy_gives_the_same_bits(net, clone, training):
    twin, x = clone(net.train(training)), signal(net)
    assert_close(results(twin, twin, x), results(net, net, x), rtol=0, atol=0)


def test_strided_and_expanded_inputs(net):
    twin = in_pytorch(net)
    for x in signal(net, 6, 23)[::2, ..., 1::2], signal(net).mT.contiguous().mT, signal(net, 1).expand_as(signal(net)):
        assert not x.is_contiguous()
        assert_close(results(net, net, x), results(twin, twin, x.contiguous()), rtol=1e-4, atol=1e-4)


def test_unbatched_input(net):
    x = signal(net, 1)
    output, x_grad, *grads = results(net, net, x)
    assert_close(results(net, net, x[0]), [output[0], x_grad[0], *grads])
    assert net(x[0]).is_contiguous()


def test_empty_batch(net):
    output, *grads = results(net, net, signal(net, 0))
    assert output.shape == (0, *net(signal(net)).shape[1:])
    assert not any(grad.any() for grad in grads)


def test_no_value_is_read_on_the_host(net):
    """Meta tensors have no values, so whatever would wait for a GPU raises here."""
    assert all(result.is_meta for result in results(net.to("meta"), net, signal(net, device="meta")))


def assert_stays_in_its_sample(function, x, poison):
    clean = function(x)
    x = x.detach().clone()
    x[1].view(-1)[[0, -1]] = poison  # Next to both neighbours.
    for output, expected in zip(function(x), clean, strict=True):
        assert not output[1].isfinite().all()
        assert_close(output[::2], expected[::2])


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_reach_only_their_own_sample(net, poison):
    assert_stays_in_its_sample(lambda x: [net(x)], signal(net), poison)


@each_call
@pytest.mark.parametrize("poison", [math.inf, -math.inf])
def test_infinity_reaches_only_its_own_sample_in_the_functions(call, poison):
    first, *rest = tensors_for(call, batch=3)
    assert_stays_in_its_sample(lambda x: ours(call)(x, *rest), first, poison)
