"""The functions under autograd, its transforms and autocast."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import calls
import lobcod_ops
from calls import DEVICES, assert_matches_reference, each_call, loss, ours, plain, tensors_for, values_and_grads

pytestmark = pytest.mark.usefixtures("without_tf32")
each_device = pytest.mark.parametrize("device", DEVICES)


@each_call
def test_no_result_is_all_zeros(call):
    """Which would leave the other tests of that call with nothing to compare."""
    assert all(result.any() for result in values_and_grads(plain(call), tensors_for(call)))


@each_call
def test_gradcheck(call):
    tensors = tensors_for(call, torch.float64)
    assert torch.autograd.gradcheck(ours(call), tensors, check_batched_grad=True, check_forward_ad=True)


@each_call
def test_gradgradcheck(call):
    assert torch.autograd.gradgradcheck(ours(call), tensors_for(call, torch.float64), fast_mode=True)


@each_call
@each_device
def test_gradient_penalty(call, device):
    def penalty_grads(function):
        tensors = tensors_for(call, device=device)
        (first,) = torch.autograd.grad(loss(function(*tensors)), tensors[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), tensors)

    torch.testing.assert_close(penalty_grads(ours(call)), penalty_grads(plain(call)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_as_several_arguments(create_graph):
    def grads(ops):
        x, code, weight, _, step_size, *_ = tensors_for(calls.full_step)
        out = ops.step(x, code, weight, step_size, step_size, padding=1, synthesis=weight, mask=x, base=code)
        return torch.autograd.grad(loss([out]), (x, code, weight, step_size), create_graph=create_graph)

    torch.testing.assert_close(grads(lobcod_ops), grads(lobcod_ops.reference), rtol=1e-4, atol=1e-4)


@each_call
@each_device
def test_a_retained_graph_gives_the_same_gradients_again(call, device):
    tensors = tensors_for(call, device=device)
    total = loss(ours(call)(*tensors))
    first, *later = [torch.autograd.grad(total, tensors, retain_graph=True) for _ in range(5)]
    torch.testing.assert_close(later, [first] * 4)


@each_call
def test_the_incoming_gradient_is_not_written_to(call):
    tensors = tensors_for(call)
    outputs = ours(call)(*tensors)
    incoming = [torch.ones_like(output) for output in outputs]
    torch.autograd.backward(outputs, incoming)
    assert all((grad == 1).all() for grad in incoming)


@each_call
@each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, device, reentrant):
    tensors = tensors_for(call, device=device)
    loss(checkpoint(ours(call), *tensors, use_reentrant=reentrant)).backward()
    expected = torch.autograd.grad(loss(plain(call)(*tensors)), tensors)
    torch.testing.assert_close([tensor.grad for tensor in tensors], list(expected), rtol=1e-4, atol=1e-4)


@each_call
@each_device
def test_saved_tensors_may_come_back_in_another_layout(call, device):
    def offloaded(*tensors):
        def pack(tensor):
            return tensor.device, tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
            return ours(call)(*tensors)

    assert_matches_reference(offloaded, call, tensors_for(call, device=device))


@each_call
def test_nothing_is_kept_behind_the_back_of_the_hooks(call):
    seen = []

    def discard(tensor):
        if tensor.dim() or tensor.requires_grad:  # The tensors that stand for plain numbers are shared.
            seen.append(weakref.ref(tensor.untyped_storage()))

    with torch.autograd.graph.saved_tensors_hooks(discard, lambda nothing: nothing):
        total = sum(output.sum() for output in ours(call)(*[1 * tensor for tensor in tensors_for(call)]))
    gc.collect()
    assert total.grad_fn is not None
    assert seen
    assert not any(storage() for storage in seen)


def test_a_saved_tensor_that_was_changed_is_refused():
    (code,) = ours(calls.encode)(*tensors_for(calls.encode))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        code.mul_(2).sum().backward()


@pytest.mark.parametrize("axes", [1, 2])
def test_a_result_that_the_backward_does_not_read_may_be_changed_in_place(axes):
    def grads(ops):
        code, weight = tensors_for(calls.step_without_x if axes == 1 else calls.synthesize)
        signal = ops.synthesize(code, weight).add_(1)
        update = ops.step(signal, None, weight, 0.0, shrink="none").mul_(0.5)
        return torch.autograd.grad(loss([update]), (code, weight))

    torch.testing.assert_close(grads(lobcod_ops), grads(lobcod_ops.reference), rtol=1e-4, atol=1e-4)


@each_call
def test_lazily_negated_tensors(call):
    negated = [torch.complex(tensor, -tensor).conj().imag for tensor in tensors_for(call)]
    assert all(tensor.is_neg() for tensor in negated)
    assert_matches_reference(ours(call), call, negated)


@each_call
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(call, mode):
    tensors = tensors_for(call)
    with mode():
        outputs = ours(call)(*tensors)
    assert not any(output.requires_grad for output in outputs)
    torch.testing.assert_close(outputs, plain(call)(*tensors))


@each_call
@each_device
def test_empty_batch(call, device):
    assert_matches_reference(ours(call), call, tensors_for(call, device=device, batch=0))


@pytest.mark.parametrize(
    "call", [calls.step, calls.full_step, calls.synthesize, calls.encode, calls.fista, calls.ml_lobcod]
)
@pytest.mark.parametrize(
    "way", [ours, plain, lambda call: torch.compile(ours(call), backend="aot_eager", fullgraph=True)]
)
def test_no_batch_axis(call, way):
    batched = tensors_for(call, batch=1)
    has_batch = [one != two for one, two in zip(calls.shapes(call, 1, 4), calls.shapes(call, 2, 4), strict=True)]

    def through_single_samples(*tensors):
        samples = [tensor[0] if is_batch else tensor for tensor, is_batch in zip(tensors, has_batch, strict=True)]
        return [output[None] for output in way(call)(*samples)]

    assert_matches_reference(through_single_samples, call, batched)


def test_a_number_first_seen_in_inference_mode_can_be_saved():
    x, weight, *_ = tensors_for(calls.encode)
    with torch.inference_mode():
        expected = lobcod_ops.encode(x, weight, 0.0123, iterations=1)
    torch.testing.assert_close(lobcod_ops.encode(x, weight, 0.0123, iterations=1), expected)


@each_call
def test_meta_tensors(call):
    expected = [result.shape for result in values_and_grads(plain(call), tensors_for(call))]
    assert [result.shape for result in values_and_grads(ours(call), tensors_for(call, device="meta"))] == expected


@each_call
def test_func_grad(call):
    tensors = tensors_for(call)
    found = torch.func.grad(lambda tensors: loss(ours(call)(*tensors)))(tensors)
    torch.testing.assert_close(found, list(torch.autograd.grad(loss(plain(call)(*tensors)), tensors)))


@each_call
def test_vmap_over_every_argument(call):
    tensors = tensors_for(call)
    halved = [tensor / 2 for tensor in tensors]
    found = torch.func.vmap(ours(call))(*[torch.stack(pair) for pair in zip(tensors, halved, strict=True)])
    expected = [torch.stack(pair) for pair in zip(ours(call)(*tensors), ours(call)(*halved), strict=True)]
    torch.testing.assert_close(list(found), expected)


def test_per_sample_gradients():
    x, weight, *rest = tensors_for(calls.encode)

    def sample_loss(weight, sample):
        return loss(ours(calls.encode)(sample[None], weight, *rest))

    found = torch.func.vmap(torch.func.grad(sample_loss), in_dims=(None, 0))(weight, x)
    expected = torch.stack([torch.autograd.grad(sample_loss(weight, sample), weight)[0] for sample in x])
    torch.testing.assert_close(found, expected)


def test_vmap_over_the_backward_of_an_ordinary_call():
    tensors = tensors_for(calls.step)

    def rows(function):
        (code,) = function(*tensors)
        seeds = torch.eye(code.numel())[:5].view(5, *code.shape)
        return torch.func.vmap(lambda seed: torch.autograd.grad(code, tensors, seed, retain_graph=True))(seeds)

    torch.testing.assert_close(rows(ours(calls.step)), rows(plain(calls.step)))


def test_forward_mode():
    def tangent(function):
        x, *rest = tensors_for(calls.encode)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)), *rest)[0]).tangent

    torch.testing.assert_close(tangent(ours(calls.encode)), tangent(plain(calls.encode)))


@each_call
@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_as_a_convolution_does(call, device, dtype):
    tensors = tensors_for(call, device=device)
    with torch.autocast(device, dtype):
        outputs = ours(call)(*tensors)
    assert {output.dtype for output in outputs} == {dtype}
    assert {grad.dtype for grad in torch.autograd.grad(loss(outputs), tensors)} == {torch.float32}
    for output, expected in zip(outputs, plain(call)(*tensors), strict=True):
        assert (output - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


def test_autocast_leaves_float64_alone():
    tensors = tensors_for(calls.step, torch.float64)
    with torch.autocast("cpu"):
        outputs = ours(calls.step)(*tensors)
    torch.testing.assert_close(outputs, plain(calls.step)(*tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_backward_under_autocast_keeps_the_precision_of_its_forward(dtype):
    tensors = tensors_for(calls.ml_lobcod, dtype)
    total = loss(ours(calls.ml_lobcod)(*tensors))
    expected = torch.autograd.grad(total, tensors, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(total, tensors), expected, rtol=0, atol=0)


def test_the_gradient_of_a_linear_chain_is_not_written_to():
    x, weight, *_ = tensors_for(calls.encode)
    code = lobcod_ops.encode(x, weight, 0.0, iterations=2, shrink="none")
    incoming = torch.ones_like(code)
    code.backward(incoming)
    assert (incoming == 1).all()


def test_a_saved_tensor_that_comes_back_in_another_dtype_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda packed: packed):
        (code,) = ours(calls.encode)(*tensors_for(calls.encode))
    with pytest.raises(RuntimeError, match=r"weight reached the backward as .*bfloat16.*; expected .*float32"):
        code.sum().backward()
