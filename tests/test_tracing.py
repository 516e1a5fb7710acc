"""The functions under `torch.compile`, `torch.export` and the other tracers, which see two operators."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import calls
import lobcod_ops
from calls import DEVICES, assert_matches_reference, each_call, loss, ours, plain, tensors_for, values_and_grads
from lobcod_ops import reference

pytestmark = [pytest.mark.usefixtures("without_tf32"), pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Graphs cached on disk would outlive a change to the operators' Python code."""
    torch.compiler.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        yield


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class OperatorCalls(TorchDispatchMode):
    """Notes the arguments that our operators get."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "lobcod":
            self.arguments[operator] = args
        return operator(*args, **(kwargs or {}))


def operator_arguments(call):
    with OperatorCalls() as seen:
        values_and_grads(ours(call), tensors_for(call))
    return seen.arguments


@each_call
def test_opcheck_forward(call):
    operator = torch.ops.lobcod.unfold.default
    torch.library.opcheck(operator, operator_arguments(call)[operator])


@each_call
def test_opcheck_backward(call):
    operator = torch.ops.lobcod.unfold_backward.default
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, operator_arguments(call)[operator])
    torch.library.opcheck(operator, arguments)


@each_call
def test_one_dynamic_graph_serves_every_batch_and_length(call):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours(call), backend=counter, fullgraph=True, dynamic=True)
    # Sizes that differ from each other, or the compiler would take them for one symbol.
    for batch, n in (7, 11), (6, 20), (13, 9):
        assert_matches_reference(compiled, call, tensors_for(call, batch=batch, n=n))
    assert counter.frame_count == 1
    assert "lobcod.unfold" in counter.graphs[0].code


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("call", [calls.step_without_x, calls.ml_lobcod])
def test_inductor(call, device):
    compiled = torch.compile(ours(call), fullgraph=True)
    tensors = tensors_for(call, device=device)
    assert_matches_reference(compiled, call, tensors)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*tensors), plain(call)(*tensors))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_numbers_may_change(backend):
    def network(ops, x, first, second, threshold, beta):
        return ops.ml_lobcod(x, [first, second], threshold, 0.3, strides=1, paddings=1, iterations=1, beta=beta)

    compiled = torch.compile(network, backend=backend, fullgraph=True)
    tensors = tensors_for(calls.ml_lobcod)[:3]
    # More values than the compiler would make graphs for, as in a schedule of beta.
    for number in range(12):
        numbers = 0.01 * number, number / 11
        found = values_and_grads(lambda *given, numbers=numbers: compiled(lobcod_ops, *given, *numbers), tensors)
        expected = values_and_grads(lambda *given, numbers=numbers: network(reference, *given, *numbers), tensors)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_compiled_with_an_unused_code_and_frozen_inputs():
    def grad(function):
        x, weight, *rest = [tensor.detach() for tensor in tensors_for(calls.ml_lobcod)]
        return torch.autograd.grad(loss(function(x, weight.requires_grad_(), *rest)[:1]), weight)

    compiled = torch.compile(ours(calls.ml_lobcod), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(grad(compiled), grad(plain(calls.ml_lobcod)))


def test_compiled_checkpoint():
    def checkpointed(*tensors):
        return checkpoint(ours(calls.encode), *tensors, use_reentrant=False)

    compiled = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    assert_matches_reference(compiled, calls.encode, tensors_for(calls.encode))


def test_compiled_autocast():
    tensors = tensors_for(calls.encode)
    compiled = torch.compile(ours(calls.encode), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(*tensors), ours(calls.encode)(*tensors))


def test_compiled_func_grad():
    tensors = tensors_for(calls.encode)
    grad = torch.func.grad(lambda tensors: loss(ours(calls.encode)(*tensors)))
    torch.testing.assert_close(torch.compile(grad, backend="aot_eager", fullgraph=True)(tensors), grad(tensors))


def test_the_reference_back_end_compiles_to_torch_operators_alone():
    def encode(*tensors):
        return (lobcod_ops.encode(*tensors, iterations=2, stride=2, padding=1, backend="reference"),)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(encode, backend=counter, fullgraph=True)
    assert_matches_reference(compiled, calls.encode, tensors_for(calls.encode))
    assert "ops.lobcod" not in counter.graphs[0].code


@each_call
@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_still_differentiates(call, strict):
    examples = tuple(tensor.detach() for tensor in tensors_for(call))
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(ours(call)), examples, strict=strict), file)
    file.seek(0)
    assert_matches_reference(torch.export.load(file).module(), call, tensors_for(call))


def test_export_with_a_dynamic_batch_and_length():
    call, dynamic = calls.ml_lobcod, torch.export.Dim.DYNAMIC
    shapes = (({0: dynamic, 3: dynamic}, *[None] * 6),)
    program = torch.export.export(Module(ours(call)), tuple(tensors_for(call)), dynamic_shapes=shapes)
    assert_matches_reference(program.module(), call, tensors_for(call, batch=5, n=17))


@each_call
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx(call, pre_dispatch):
    graph = make_fx(ours(call), pre_dispatch=pre_dispatch)(*tensors_for(call))
    assert_matches_reference(graph, call, [0.7 * tensor for tensor in tensors_for(call)])


@each_call
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_backward_of_an_eager_forward(call, pre_dispatch):
    tensors = tensors_for(call)
    outputs = ours(call)(*tensors)
    seeds = [output.detach().cos() for output in outputs]
    graph = make_fx(lambda seeds: compute_vjp(outputs, tensors, seeds), pre_dispatch=pre_dispatch)(seeds)
    seeds = [seed.sin() for seed in seeds]
    torch.testing.assert_close(graph(seeds), compute_vjp(plain(call)(*tensors), tensors, seeds), rtol=1e-4, atol=1e-4)


def compute_vjp(outputs, tensors, seeds, **options):
    return torch.autograd.grad(outputs, tensors, seeds, retain_graph=True, **options)


def apply_jvp(function, tensors):
    return torch.func.jvp(function, tuple(tensors), tuple(tensor.cos() for tensor in tensors))


def apply_forward_ad(function, tensors):
    with forward_ad.dual_level():
        outputs = function(*[forward_ad.make_dual(tensor, tensor.cos()) for tensor in tensors])
        return [forward_ad.unpack_dual(output).tangent for output in outputs]


def apply_vmap(function, tensors):
    return torch.func.vmap(function)(*[torch.stack([tensor, 0.7 * tensor]) for tensor in tensors])


def apply_grad(function, tensors):
    return torch.func.grad(lambda tensors: loss(function(*tensors)))(tensors)


def apply_batched_backward(function, tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = function(*tensors)
    seeds = [torch.stack([output.cos(), output.sin()]).detach() for output in outputs]
    return compute_vjp(outputs, tensors, seeds, is_grads_batched=True)


TRANSFORMS = [apply_jvp, apply_forward_ad, apply_vmap, apply_grad]


@each_call
@pytest.mark.parametrize("training", [False, True])
def test_exported_program_supports_transforms(call, training):
    examples = tuple(tensor.requires_grad_(training) for tensor in tensors_for(call))
    exported = torch.export.export(Module(ours(call)), examples).module()
    tensors = [tensor.detach() for tensor in examples]
    for transform in *TRANSFORMS, apply_batched_backward:
        torch.testing.assert_close(transform(exported, tensors), transform(plain(call), tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("call", [calls.encode, calls.ml_lobcod])
def test_traced_backward_supports_transforms(call, transform):
    graph = make_fx(lambda *tensors: tuple(values_and_grads(ours(call), tensors)))(*tensors_for(call))
    assert "unfold_backward" in graph.code

    def compute_expected(*tensors):
        return (*plain(call)(*tensors), *apply_grad(plain(call), tensors))

    tensors = [tensor.detach() for tensor in tensors_for(call)]
    torch.testing.assert_close(transform(graph, tensors), transform(compute_expected, tensors), rtol=1e-4, atol=1e-4)


def test_eager_backward_propagates_the_tangent_of_its_gradient():
    tensors = tensors_for(calls.encode)

    def compute_tangents(function):
        outputs = function(*tensors)
        return apply_forward_ad(lambda *seeds: compute_vjp(outputs, tensors, seeds), [outputs[0].detach()])

    torch.testing.assert_close(compute_tangents(ours(calls.encode)), compute_tangents(plain(calls.encode)))
