"""A bad argument raises an error that names it and says what was expected. Unusual but sound ones are taken."""

import re

import numpy as np
import pytest
import torch
from torch import ones

import lobcod_ops
from equivalence import require

X, CODE, WEIGHT, SECOND = ones(2, 3, 8, 9), ones(2, 5, 6, 7), ones(5, 3, 3, 3), ones(4, 5, 2, 2)
SOUND = {
    "step": {"x": X, "code": CODE, "weight": WEIGHT, "threshold": 0.1},
    "encode": {"x": X, "weight": WEIGHT, "threshold": 0.1, "iterations": 1},
    "synthesize": {"code": CODE, "weight": WEIGHT},
    "ml_lobcod": {
        "x": X, "weights": [WEIGHT, SECOND], "thresholds": [0.1, 0.1], "step_sizes": [1.0, 1.0],
        "strides": [1, 1], "paddings": [0, 0], "iterations": 1,
    },
}  # fmt: skip

# The function, its changed arguments, the error, how its message starts, and what follows "expected".
FAULTS = [
    ("step", {"x": ones(2, 4, 8, 9)}, ValueError, "x has shape (2, 4, 8, 9)", "(batch, 3, height, width)"),
    ("step", {"x": ones(8, 9)}, ValueError, "x has shape (8, 9)", "(batch, 3, height, width)"),
    ("step", {"x": ones(3, 8, 9)}, ValueError, "code has shape (2, 5, 6, 7)", "(5, 6, 7)"),
    ("step", {"x": ones(2, 3, 2, 9)}, ValueError, "x has size (2, 9)", "(3, 3) kernel"),
    ("step", {"x": ones(2, 3, 0, 9), "padding": 2}, ValueError, "x has size (0, 9)", "kernel"),
    ("step", {"x": X.double()}, TypeError, "x has dtype torch.float64", "torch.float32"),
    ("step", {"x": X.to("meta")}, ValueError, "x is on meta", "cpu"),
    ("step", {"x": X.numpy()}, TypeError, "x is a ndarray", "a tensor"),
    ("step", {"x": X.to_sparse()}, TypeError, "x has layout torch.sparse_coo", "dense"),
    ("step", {"x": None, "code": None}, ValueError, "x and code are both None", "at least one"),
    ("step", {"code": ones(2, 5, 6, 6)}, ValueError, "code has shape (2, 5, 6, 6)", "(2, 5, 6, 7)"),
    ("step", {"code": ones(1, 5, 6, 7)}, ValueError, "code has shape (1, 5, 6, 7)", "(2, 5, 6, 7)"),
    ("step", {"code": CODE.half()}, TypeError, "code has dtype torch.float16", "torch.float32"),
    ("step", {"weight": ones(5, 3)}, ValueError, "weight has shape (5, 3)", "(atoms, channels, height, width)"),
    ("step", {"weight": ones(0, 3, 3, 3)}, ValueError, "weight has shape (0, 3, 3, 3)", "no empty axis"),
    ("step", {"weight": WEIGHT.long()}, TypeError, "weight has dtype torch.int64", "float32"),
    ("step", {"weight": None}, TypeError, "weight is a NoneType", "a tensor"),
    ("step", {"threshold": ones(7)}, ValueError, "threshold has shape (7,)", "(5,), one value for each atom"),
    ("step", {"threshold": ones(3, 1, 1)}, ValueError, "threshold has shape (3, 1, 1)", "broadcasts to (2, 5, 6, 7)"),
    ("step", {"threshold": ones(5, device="meta")}, ValueError, "threshold is on meta", "cpu"),
    ("step", {"threshold": ones(5) * 1j}, TypeError, "threshold has dtype torch.complex64", "torch.float32"),
    ("step", {"threshold": [0.1] * 5}, TypeError, "threshold is a list", "a number or a tensor"),
    (
        "encode",
        {"threshold": ones(6, 1), "x": ones(6, 3, 8, 9)},
        ValueError,
        "threshold has shape (6, 1)",
        "(6, 1, 1, 1)",
    ),
    (
        "encode",
        {"threshold": ones(1, 5), "x": ones(2, 3, 8, 7)},
        ValueError,
        "threshold has shape (1, 5)",
        "(1, 5, 1, 1)",
    ),
    ("encode", {"momentum": 0.5}, TypeError, "momentum is 0.5", "True, for FISTA"),
    ("encode", {"momentum": 1}, TypeError, "momentum is 1", "True, for FISTA"),
    ("encode", {"iterations": 10**9}, ValueError, "iterations is 1000000000", "at most 100000"),
    ("step", {"step_size": ones(5)}, ValueError, "step_size has shape (5,)", "()"),
    ("step", {"synthesis": ones(5, 3, 3, 2)}, ValueError, "synthesis has shape (5, 3, 3, 2)", "(5, 3, 3, 3)"),
    ("step", {"mask": ones(8, 8)}, ValueError, "mask has shape (8, 8)", "broadcasts to (2, 3, 8, 9)"),
    ("step", {"mask": 1.0}, TypeError, "mask is a float", "a tensor"),
    ("step", {"base": ones(1, 2, 5, 6, 7)}, ValueError, "base has shape (1, 2, 5, 6, 7)", "broadcasts to"),
    ("step", {"stride": 0}, ValueError, "stride is (0, 0)", "at least 1"),
    ("step", {"stride": 10**6}, ValueError, "stride is (1000000, 1000000)", "at most 8192"),
    ("step", {"stride": (1, 1, 1)}, ValueError, "stride is (1, 1, 1)", "each of the 2 spatial axes"),
    ("step", {"stride": 1.5}, ValueError, "stride is 1.5", "an int"),
    ("step", {"padding": (0, -1)}, ValueError, "padding is (0, -1)", "at least 0"),
    ("step", {"padding": "same"}, ValueError, "padding is 'same'", "an int"),
    ("step", {"size": (8, 8)}, ValueError, "size is (8, 8)", "(8, 9), the size of x"),
    ("step", {"shrink": "hard"}, ValueError, "shrink is 'hard'", "'soft_split'"),
    ("step", {"shrink": None}, ValueError, "shrink is None", "'soft_split'"),
    ("step", {"backend": "gpu"}, ValueError, "backend is 'gpu'", "'triton'"),
    ("encode", {"x": None}, TypeError, "x is a NoneType", "a tensor"),
    ("encode", {"iterations": -1}, ValueError, "iterations is -1", "at least 0"),
    ("encode", {"iterations": 2.0}, TypeError, "iterations is 2.0", "an int"),
    ("encode", {"threshold": [0.1] * 5}, ValueError, "threshold has 5 entries", "2, one for each of the"),
    ("encode", {"weight": [WEIGHT, SECOND]}, ValueError, "weight[1] has shape (4, 5, 2, 2)", "(5, 3, 3, 3)"),
    ("encode", {"synthesis": [WEIGHT, None]}, TypeError, "synthesis[1] is a NoneType", "a tensor"),
    ("encode", {"weight": [WEIGHT, WEIGHT], "stride": 0}, ValueError, "stride is (0, 0)", "at least 1"),
    ("encode", {"code": CODE[:1]}, ValueError, "code has shape (1, 5, 6, 7)", "(2, 5, 6, 7)"),
    ("synthesize", {"code": ones(2, 4, 6, 7)}, ValueError, "code has shape (2, 4, 6, 7)", "(batch, 5, height, width)"),
    ("synthesize", {"size": (9, 9)}, ValueError, "size is (9, 9)", "a size that gives (6, 7)"),
    ("synthesize", {"size": (2, 9)}, ValueError, "size is (2, 9)", "a size that gives (6, 7)"),
    ("synthesize", {"padding": 4}, ValueError, "code has size (6, 7)", "padding (4, 4)"),
    ("synthesize", {"stride": 0}, ValueError, "stride is (0, 0)", "at least 1"),
    ("ml_lobcod", {"weights": []}, ValueError, "weights", "one tensor for each layer"),
    ("ml_lobcod", {"weights": WEIGHT}, ValueError, "weights", "one tensor for each layer"),
    ("ml_lobcod", {"weights": None}, ValueError, "weights", "one tensor for each layer"),
    ("ml_lobcod", {"weights": [WEIGHT, WEIGHT]}, ValueError, "the code of weights[0]", "for weights[1] of shape"),
    ("ml_lobcod", {"weights": [WEIGHT, ones(4, 5, 2)]}, ValueError, "the code of weights[0]", "(batch, 5, length)"),
    ("ml_lobcod", {"weights": [WEIGHT, ones(4)]}, ValueError, "weights[1] has shape (4,)", "(atoms, channels, "),
    ("ml_lobcod", {"weights": [WEIGHT, SECOND.double()]}, TypeError, "weights[1] has dtype", "torch.float32"),
    ("ml_lobcod", {"thresholds": [0.1]}, ValueError, "thresholds has 1 entries", "2, one for each layer"),
    ("ml_lobcod", {"thresholds": [0.1, ones(5)]}, ValueError, "thresholds[1] has shape (5,)", "(4,)"),
    ("ml_lobcod", {"step_sizes": None}, TypeError, "step_sizes is a NoneType", "one entry for each layer"),
    ("ml_lobcod", {"strides": [1, 1, 1]}, ValueError, "strides has 3 entries", "2, one for each layer"),
    ("ml_lobcod", {"strides": [1, 0]}, ValueError, "strides[1] is (0, 0)", "at least 1"),
    ("ml_lobcod", {"paddings": [0, (1, 2, 3)]}, ValueError, "paddings[1] is (1, 2, 3)", "an int"),
    ("ml_lobcod", {"beta": ones(2)}, TypeError, "beta is a Tensor", "a number"),
]


def call(function, **changes):
    return getattr(lobcod_ops, function)(**SOUND[function] | changes)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("function", "changes", "error", "start", "expected"), FAULTS, ids=[f[3] for f in FAULTS])
def test_the_error_names_the_argument(function, changes, error, start, expected, backend):
    call(function, backend=backend)  # So that a remembered sound call cannot wave the next one through.
    with pytest.raises(error, match=f"^{re.escape(start)}.*; expected .*{re.escape(expected)}"):
        call(function, **{"backend": backend} | changes)


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        ("step", {"stride": np.int64(1), "padding": [0, np.int32(0)], "threshold": np.float32(0.1), "step_size": 1}),
        ("step", {"stride": (1,), "size": X.shape[2:], "threshold": torch.full((5,), 0.1, dtype=torch.float64)}),
        ("step", {"mask": ones(8, 9, dtype=torch.uint8), "weight": torch.nn.Parameter(WEIGHT)}),
        ("encode", {"iterations": np.int64(1)}),
        ("ml_lobcod", {"strides": 1, "paddings": np.int64(0), "thresholds": 0.1, "step_sizes": ones(2), "beta": 0}),
        ("ml_lobcod", {"weights": torch.nn.ParameterList([WEIGHT, SECOND]), "step_sizes": ones(())}),
    ],
)
def test_other_spellings_of_the_same_call(function, changes):
    torch.testing.assert_close(call(function, **changes), call(function))


def test_a_named_back_end_says_why_it_cannot_run_a_call():
    require("cpu")
    with pytest.raises(RuntimeError, match=r"the cpu back end cannot run this call: .*float64"):
        lobcod_ops.synthesize(CODE.double(), WEIGHT.double(), backend="cpu")
    with pytest.raises(RuntimeError, match="the cuda back end cannot run this call: "):
        call("step", backend="cuda")


def test_which_backend_says_what_auto_takes_and_why():
    require("cpu")
    assert lobcod_ops.which_backend(X, WEIGHT).name == "cpu"
    name, reason = lobcod_ops.which_backend(X.double(), WEIGHT.double())
    assert name == "reference"
    assert "float64" in reason
