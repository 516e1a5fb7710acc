import weakref
from typing import NamedTuple

import pytest
import torch

import calls
from calls import assert_matches_reference, each_call, ours, tensors_for
from lobcod_ops.tape import record


class Pair(NamedTuple):
    first: object
    rest: object


def test_a_replay_repeats_calls_methods_and_tuples_on_new_arguments():
    def walk(call, arguments):
        number, word = arguments
        pair = call(lambda pair: pair, Pair((1 - number) * 3, (word.upper(), "constant")))
        return [pair, pair[0] * number, None]

    replay = record(walk, 2)
    assert replay((5, "a")) == [Pair(-12, ("A", "constant")), -60, None]
    assert replay((0, "b"))[0].first == 3


def test_a_value_is_dropped_after_its_last_use():
    def walk(call, arguments):
        watcher = call(weakref.ref, call(torch.ones, 1))
        return [call(lambda ref: ref(), watcher)]

    assert record(walk, 0)(()) == [None]


def test_a_pass_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="cannot branch"):
        record(lambda call, arguments: [1 if arguments[0] else 2], 1)


@each_call
def test_a_recorded_call_follows_new_values_and_strides(call):
    tensors = tensors_for(call)
    for _ in range(2):
        assert_matches_reference(ours(call), call, tensors)
    flipped = [
        (0.7 * t.detach()).permute(*reversed(range(t.dim()))).contiguous() if t.dim() else 0.7 * t for t in tensors
    ]
    assert_matches_reference(
        ours(call), call, [t.permute(tuple(reversed(range(t.dim())))).detach().requires_grad_() for t in flipped]
    )


def test_a_recorded_call_follows_beta_and_the_number_of_threads():
    def call(ops, *tensors):
        layers = tensors[1:3], tensors[3:5], tensors[5:]
        return ops.ml_lobcod(tensors[0], *layers, strides=[2, 1], paddings=1, iterations=1, beta=beta)

    before = torch.get_num_threads()
    try:
        for beta, threads in [(0.2, 1), (0.4, 1), (0.9, 1), (0.9, 3), (1, 3), (1, 1)]:  # noqa: B007
            torch.set_num_threads(threads)
            assert_matches_reference(ours(call), call, tensors_for(calls.ml_lobcod))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("call", [calls.full_step, calls.fista, calls.ml_lobcod])
def test_other_back_ends_are_recorded_by_their_methods(call):
    tensors = tensors_for(call, torch.float64)
    for _ in range(3):
        assert_matches_reference(ours(call), call, tensors)
