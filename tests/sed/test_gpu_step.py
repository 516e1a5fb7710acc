"""The parts of a training step that only a GPU uses. Without one, Triton's interpreter runs the kernels."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from equivalence import require
from sed.models import SYSTEMS
from sed.models.gru import BidirectionalGRU, is_triton_correct
from sed.runs import Plan
from sed.training.batches import Batch, draw_batch
from sed.training.learner import Learner
from sed.training.optimizers import orthogonalize_in_batch
from sed.training.team import Team

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("shape", "units"), [((2, 5, 3), 6), ((1, 1, 3), 1), pytest.param((16, 100, 128), 64, marks=pytest.mark.gpu)]
)
def test_triton_gru_matches_float64(shape, units):
    require("triton")
    reference = BidirectionalGRU(shape[2], units, layers=2).double()
    gru = copy.deepcopy(reference).to(DEVICE, torch.float32)
    x, output_grad = torch.randn(shape).double(), torch.randn(*shape[:2], 2 * units).double()

    def compute_results(function, module, x):
        states = function(x.requires_grad_())
        with torch.no_grad():
            inference_states = function(x)
        return [states, inference_states, *torch.autograd.grad(states, [x, *module.parameters()], output_grad.to(x))]

    actual = compute_results(gru.run_with_triton, gru, x.to(DEVICE, torch.float32))
    expected = compute_results(lambda frames: reference.gru(frames)[0], reference, x)
    for result, value in zip(actual, expected, strict=True):
        assert (result.cpu() - value).norm() <= 1e-5 * value.norm()


def test_first_use_check_accepts_triton_gru_and_keeps_random_state():
    require("triton")
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert is_triton_correct(6, DEVICE)
    assert torch.equal(torch.get_rng_state(), state)


def test_batched_orthogonalization_matches_single_matrices():
    matrices = [torch.randn(shape) for shape in [(3, 7), (9, 4), (5, 5), (2, 1100)]] + [torch.zeros(2, 3)]
    matrices = [matrix.double().to(DEVICE) for matrix in matrices]
    for matrix, actual in zip(matrices, orthogonalize_in_batch(matrices), strict=True):
        left, singular_values, right = torch.linalg.svd(matrix.cpu(), full_matrices=False)
        values = singular_values / (singular_values.norm() + 1e-12)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(actual.cpu(), left * values @ right)


class FakeStepGraph:
    """Like a CUDA graph, it keeps the host values of the first step that had the current key."""

    key = step = None

    def run(self, key, step, *inputs):
        if key != self.key:
            self.key, self.step = key, step
        return self.step(*inputs)


@pytest.mark.parametrize(
    "changes", [{}, {"optimizer": "adam", "consistency_on": "probabilities"}], ids=["muon-labels", "adam-probabilities"]
)
def test_graphed_steps_match_eager_steps(small_recipe, make_clips, changes, without_tf32):
    """Each step has its own batch, seed, learning rate and EMA weight. β and the start of teaching change the key."""
    recipe, clips = replace(small_recipe, training=replace(small_recipe.training, **changes)), make_clips(24)
    plan = Plan("mrnn-att-mt", clips.classes, recipe)
    student, results = plan.new_detector(), []
    student.front_end.fit([clips.weak])
    for is_graphed in (True, False):
        learner, losses = Learner(copy.deepcopy(student), recipe, SYSTEMS[plan.system], Team(DEVICE)), []
        learner.graph = (learner.graph or FakeStepGraph()) if is_graphed else None
        for step, progress in enumerate([0.125, 0.125, 0.25, 0.25, 0.5, 0.6, 0.75, 0.9]):
            torch.manual_seed(step)
            losses.append(learner.step(draw_batch(clips, 6, 2, step, 0), step, progress))
        learner.eval()
        with torch.no_grad():
            tags = [model(clips.weak.to(DEVICE)).tags for model in (learner.student, learner.teacher)]
        results.append([torch.stack(losses), *tags])
    torch.testing.assert_close(*results, rtol=0, atol=2e-3)


def test_restore_gives_scalar_moments_their_parameters_shape(small_recipe, make_clips):
    """Fused Adam on CUDA compares shapes, and release 0.1.0 stored 0-D moments for `step_logit`."""
    clips = make_clips(8)
    plan = Plan("mrnn-att", clips.classes, small_recipe)
    saved, restored = (Learner(plan.new_detector(), small_recipe, SYSTEMS[plan.system], Team(DEVICE)) for _ in range(2))
    saved.step(draw_batch(clips, 6, 0, 0, 0), 0, 0.5)
    snapshot = saved.snapshot()
    scalars = {key: value.view(()) for key, value in snapshot.items() if "exp_avg" in key and value.shape == (1,)}
    restored.restore(snapshot | scalars)
    assert scalars
    torch.testing.assert_close(restored.snapshot(), snapshot)


class HostTensorRecorder(TorchDispatchMode):
    """Records PyTorch's operators that move data from the host. `lobcod_ops` passes plain numbers as CPU tensors."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and any(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in args):
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("system", ["mcrnn-att-mt", "baseline"])
def test_update_is_capturable(small_recipe, make_clips, system, monkeypatch):
    """On the meta device, reading a value raises, as it does during a capture."""
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)  # Fused Adam has no meta kernel.
    clips, device = make_clips(8), torch.device("meta")
    student = Plan(system, clips.classes, small_recipe).new_detector()
    learner = Learner(student, small_recipe, SYSTEMS[system], Team(device))
    batch = Batch(*(tensor.to(device) for tensor in draw_batch(clips, 6, 2, 0, 0)))
    with HostTensorRecorder() as recorder:
        losses = learner._update(batch, 0.9, *torch.empty(3, device=device).unbind())
    assert (losses.device, recorder.operators) == (device, [])


@pytest.mark.gpu
def test_gpu_features_match_cpu_features():
    pytest.importorskip("librosa")
    from sed.features import Recording
    from sed.recipes import Features

    blocks = [block.numpy() for block in torch.randn(50_000).split(20_000)]
    actual, expected = (
        torch.cat(list(Recording("noise", blocks, Features(), device)), 1) for device in (DEVICE, torch.device("cpu"))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
