"""A student, its optimisers and its teacher, and one step of their training."""

import copy
import os

import torch
from torch import Tensor, nn

from sed.models import Detector, System
from sed.recipes import Recipe, Training
from sed.runs import State
from sed.training import losses, schedules
from sed.training.augmentation import Labelled, augment
from sed.training.batches import Batch
from sed.training.cuda_graph import StepGraph
from sed.training.labelling import label_frames
from sed.training.optimizers import optimizers_for, set_rate
from sed.training.team import Team

Scalar = Tensor | float
# A CUDA graph holds β as a constant, so there β rises in this many increments, each with a capture of its own.
_BETA_INCREMENTS = 16


class Learner(nn.Module):
    def __init__(self, student: Detector, recipe: Recipe, system: System, team: Team) -> None:
        super().__init__()
        self.recipe = recipe
        self.device = team.device
        self.tag_loss = losses.copied_tag_loss if system.tagger else losses.tag_loss
        self.student = student
        self.teacher = _teacher_of(student, recipe.training) if system.mean_teacher else None
        self.to(team.device)
        self._run_student = team.in_step(student).__call__  # Not the module, whose weights would be saved twice.
        self.optimizers = optimizers_for(student, recipe.training)
        self._sparse_networks = student.sparse_networks() + self.predictor.sparse_networks()
        use_graph = team.device.type == "cuda" and team.size == 1 and os.environ.get("LOBCOD_GRAPH_MB") != "0"
        self.graph = StepGraph(team.device) if use_graph else None

    @property
    def predictor(self) -> Detector:
        return self.teacher or self.student

    def step(self, batch: Batch, step: int, progress: float) -> Tensor:
        """Learn from one batch. Returns the tag loss and the consistency loss, still on the device."""
        settings, beta = self.recipe.training, schedules.beta(progress, self.recipe.training)
        if self.graph is not None:
            beta = round(beta * _BETA_INCREMENTS) / _BETA_INCREMENTS
        for network in self._sparse_networks:
            network.beta = beta
        coefficients = (
            schedules.learning_rate(progress, settings),
            schedules.consistency(progress, settings),
            # Early on, a plain mean of the students so far: the random start should not linger.
            max(1 - settings.teacher_decay, 1 / (step + 1)),
        )
        if self.graph is None:
            return self._update(batch, progress, *coefficients)

        def update(weak: Tensor, tags: Tensor, unlabelled: Tensor, device_coefficients: Tensor) -> Tensor:
            return self._update(Batch(weak, tags, unlabelled), progress, *device_coefficients.unbind())

        key = schedules.teaches(progress, settings), beta if self._sparse_networks else None
        return self.graph.run(key, update, *batch, torch.tensor(coefficients, dtype=torch.float32))

    def _update(
        self, batch: Batch, progress: float, learning_rate: Scalar, consistency_weight: Scalar, ema_weight: Scalar
    ) -> Tensor:
        """It must not wait for the GPU or copy from the host, so that a CUDA graph can capture it."""
        settings, noise = self.recipe.training, self.recipe.augmentation.noise
        log_mels, tags, labels = self.lesson(batch, progress)
        prediction = self._run_student(log_mels, noise)
        loss = tag_loss = self.tag_loss(prediction, tags)
        consistency = torch.zeros_like(loss)
        if labels.numel():
            consistency = losses.frame_loss(prediction, labels)
            loss = loss + settings.frame_consistency * consistency
        elif self.teacher is not None and settings.consistency_on != "labels":
            consistency = losses.consistency_loss(prediction, self.teacher(log_mels, noise), len(tags), settings)
            loss = loss + consistency_weight * consistency
        self.student.zero_grad()
        torch.autograd.backward(loss)
        for optimizer in self.optimizers:
            set_rate(optimizer, learning_rate)
            optimizer.step()
        if self.teacher is not None:
            _follow(self.teacher, self.student, ema_weight)
        return torch.stack([tag_loss, consistency]).detach()

    def lesson(self, batch: Batch, progress: float) -> Labelled:
        """The weak and then the unlabelled clips, augmented: with the tags of the weak, and any labels of frames."""
        weak, tags, unlabelled = (tensor.to(self.device).float() for tensor in batch)
        log_mels, settings = torch.cat([weak, unlabelled]), self.recipe.training
        labels = log_mels[:, :0]
        if self.teacher is not None and settings.consistency_on == "labels" and schedules.teaches(progress, settings):
            labels = label_frames(log_mels, self.teacher(log_mels), tags, self.recipe)
        groups = [
            Labelled(weak, tags, labels[: len(weak)]),
            Labelled(unlabelled, tags.new_zeros(len(unlabelled), 0), labels[len(weak) :]),
        ]
        first, second = (augment(group, self.recipe.augmentation) for group in groups)
        return Labelled(
            torch.cat([first.log_mels, second.log_mels]), first.tags, torch.cat([first.frames, second.frames])
        )

    def snapshot(self) -> State:
        """The weights and the optimisers' states."""
        return self.state_dict() | {
            f"optimizers.{which}.{parameter}.{name}": tensor
            for which, optimizer in enumerate(self.optimizers)
            for parameter, state in optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }

    def restore(self, snapshot: State) -> None:
        weights = dict(snapshot)
        for which, optimizer in enumerate(self.optimizers):
            states: dict[int, State] = {}
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for key in snapshot:
                if key.startswith(f"optimizers.{which}."):
                    *_, index, name = key.split(".")
                    tensor = weights.pop(key)
                    if tensor.dim() == 0 and name != "step":  # Release 0.1.0 stored `step_logit` as a 0-D tensor.
                        tensor = tensor.view_as(parameters[int(index)])
                    states.setdefault(int(index), {})[name] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        self.load_state_dict(weights)


def _teacher_of(student: Detector, settings: Training) -> Detector:
    """One that hears what the student hears stays in training mode. One that labels hears clips as detection does."""
    teacher = copy.deepcopy(student).requires_grad_(False)
    for module in teacher.modules():
        if isinstance(module, nn.Dropout) and not settings.teacher_dropout:
            module.p = 0.0
    return teacher.train(settings.consistency_on != "labels")


@torch.no_grad()
def _follow(teacher: Detector, student: Detector, share: Scalar) -> None:
    averages: list[Tensor] = list(teacher.parameters())
    parameters: list[Tensor] = list(student.parameters())
    if isinstance(share, Tensor):  # `_foreach_lerp_` takes no 0-D tensor.
        differences = torch._foreach_sub(parameters, averages)
        torch._foreach_mul_(differences, share)
        torch._foreach_add_(averages, differences)
    else:
        torch._foreach_lerp_(averages, parameters, share)
    if not teacher.training:  # It keeps no batch statistics of its own.
        for own, students in zip(teacher.buffers(), student.buffers(), strict=True):
            own.copy_(students)
