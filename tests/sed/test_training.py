import math
import signal
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

from sed.errors import InputError
from sed.models import SYSTEMS, Prediction, predict
from sed.recipes import LU, PAPER
from sed.runs import CHECKPOINT, MODEL, Plan, Run
from sed.settings import changed
from sed.training import loop, losses, passes, schedules
from sed.training.batches import draw_batch, hold_out
from sed.training.labelling import UNKNOWN
from sed.training.loop import Trainer
from sed.training.team import Team

ALONE = Team(torch.device("cpu"))


@pytest.fixture
def make_plan(small_recipe):
    def make(system, **training):
        return Plan(system, ("low", "high"), replace(small_recipe, training=replace(small_recipe.training, **training)))

    return make


@pytest.fixture
def make_trainer(tmp_path, make_plan, make_clips):
    def make(clips=None, validation=None, **training):
        return Trainer(Run(tmp_path), make_plan("mrnn-att-mt", **training), clips or make_clips(24), ALONE, validation)

    return make


def saved_model(run):
    return run.read_tensors(MODEL)[0]


def test_an_epoch_draws_every_clip_once(make_clips):
    clips = make_clips(12)
    drawn = torch.cat([draw_batch(clips, 4, 1, step, seed=3).weak for step in range(3)])
    assert sorted(drawn[:, 0, 0].tolist()) == sorted(clips.weak[:, 0, 0].tolist())
    assert len(draw_batch(clips, 30, 0, number=5, seed=3).weak) == 30


def test_validation_recordings_are_not_trained_on(make_clips):
    clips = make_clips(20)._replace(recordings=torch.arange(20) // 2)
    training, validation = hold_out(clips, 0.2, seed=0)
    assert (len(training.weak), len(validation.weak)) == (16, 4)
    assert not set(training.recordings.tolist()) & set(validation.recordings.tolist())
    assert torch.equal(
        validation.weak[torch.arange(4)], clips.weak[torch.isin(clips.recordings, validation.recordings)]
    )


def test_tagged_unlabelled_clips_follow_the_weak_ones(make_clips):
    clips, order = make_clips(3), torch.tensor([4, 0, 5, 2, 3])
    both = clips.with_tagged_unlabelled(torch.ones(3, 2))
    assert torch.equal(both.weak[order], torch.cat([clips.weak, clips.unlabelled])[order])
    assert both.tags[3:].all() and both.recordings.tolist() == list(range(6)) and not len(both.unlabelled)


def test_consistency_is_four_losses_with_the_teacher_detached():
    torch.manual_seed(0)
    student, teacher = (
        Prediction(torch.rand(5, 7, 3, requires_grad=True), torch.rand(5, 3, requires_grad=True)) for _ in range(2)
    )
    found = losses.consistency_loss(student, teacher, 2, PAPER.training)
    expected = sum(
        (student.frames[part] - teacher.frames[part]).square().mean()
        + torch.nn.functional.binary_cross_entropy(student.tags[part], teacher.tags[part])
        for part in (slice(2), slice(2, 5))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    found.backward()
    assert teacher.frames.grad is None and teacher.tags.grad is None


def test_lus_consistency_is_between_logits():
    student = Prediction(torch.full((5, 7, 3), 1.0).sigmoid(), torch.full((5, 3), -2.0).sigmoid())
    teacher = Prediction(torch.full((5, 7, 3), 0.5), torch.full((5, 3), 0.5))
    assert losses.consistency_loss(student, teacher, 2, LU.training).item() == pytest.approx(8 * (1 + 4))


def test_the_frame_loss_leaves_out_what_is_unknown():
    student = Prediction(torch.tensor([[[0.5], [0.25], [0.9]]]), torch.zeros(1, 1))
    labels = torch.tensor([[[0, 0, 1, UNKNOWN, UNKNOWN, UNKNOWN]]])
    assert losses.frame_loss(student, labels).item() == pytest.approx((math.log(2) + math.log(4) / 2) / 3)


def test_frames_and_unlabelled_clips_are_taught_from_the_end_of_the_ramp(make_trainer):
    trainer = make_trainer(consistency_ramp=0.5)
    early, late = (trainer.learner.lesson(draw_batch(trainer.clips, 6, 2, 0, 0), progress) for progress in (0.4, 0.5))
    assert not early.frames.numel()
    assert (len(late.log_mels), len(late.tags), late.frames.shape) == (8, 6, (8, 2, 48))
    assert not late.frames[:6][late.tags == 0].any()
    assert trainer.train().clips == 4 * 6 + 4 * 8


def test_the_second_pass_teaches_every_frame_the_tags():
    student = Prediction(torch.tensor([[[0.5, 0.5], [0.25, 0.75]]]), torch.zeros(1, 2))
    assert losses.copied_tag_loss(student, torch.tensor([[1.0, 0.0]])).item() == pytest.approx(1.5 * math.log(2))


@pytest.mark.parametrize("teacher_dropout", [False, True])
def test_the_teacher_drops_out_only_if_asked(make_trainer, teacher_dropout):
    teacher = make_trainer(consistency_on="logits", teacher_dropout=teacher_dropout).learner.teacher
    assert (teacher.dropout(torch.ones(1000)) == 0).any() == teacher_dropout


def test_thresholds_learn_at_their_own_rate(make_trainer):
    trainer = make_trainer(rate_schedule="constant", learning_rate=0.01, threshold_rate=0.25)
    trainer.step()  # Adam's first step has the size of its rate.
    assert trainer.learner.student.encoder.network.layers[0].threshold.abs().max().item() == pytest.approx(0.0025, 1e-3)


def test_schedules():
    assert [schedules.beta(t, PAPER.training) for t in (0, 0.25, 0.5, 1)] == [0, 0.5, 1, 1]
    assert [schedules.consistency(t, PAPER.training) for t in (0, 1)] == [math.exp(-5), 1]
    cosine = replace(PAPER.training, rate_schedule="cosine")
    assert [schedules.learning_rate(t, cosine) for t in (0.5, 1)] == pytest.approx([5e-4, 0])


def test_teacher_is_a_moving_average_and_is_what_is_saved(make_trainer):
    trainer = make_trainer(teacher_decay=0.75)
    trainer.train()
    student, teacher = (model.head.classify.weight for model in (trainer.learner.student, trainer.learner.teacher))
    assert torch.equal(saved_model(trainer.run)["0.head.classify.weight"], teacher)
    before = teacher.clone()
    trainer.step()
    torch.testing.assert_close(teacher, 0.75 * before + 0.25 * student.detach())


@pytest.mark.parametrize("system", SYSTEMS)
def test_after_each_ctrl_c_a_run_resumes_to_the_same_weights(tmp_path, make_plan, make_clips, monkeypatch, system):
    plan, clips = make_plan(system, validation_share=0.25, keep_best=2, epochs=3), make_clips(16)
    whole, broken = Run(tmp_path / "whole"), Run(tmp_path / "broken")
    passes.train_system(whole, plan, clips, ALONE)
    step, steps = Trainer.step, []

    def step_with_ctrl_c(trainer):
        steps.append(trainer.progress.steps)
        if trainer.progress.steps == 2:
            signal.raise_signal(signal.SIGINT)
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", step_with_ctrl_c)
    for _ in passes.read_progress(whole):
        with pytest.raises(KeyboardInterrupt):
            passes.train_system(broken, plan, clips, ALONE)
    passes.train_system(broken, plan, clips, ALONE)
    assert len(steps) == sum(progress.steps for progress in passes.read_progress(whole))
    torch.testing.assert_close(saved_model(broken), saved_model(whole), rtol=0, atol=0)


def test_another_seed_gives_other_weights(tmp_path, make_plan, make_clips):
    for seed in (0, 1):
        passes.train_system(Run(tmp_path / str(seed)), replace(make_plan("crnn-att"), seed=seed), make_clips(8), ALONE)
    assert not torch.equal(*(saved_model(Run(tmp_path / seed))["0.head.classify.weight"] for seed in "01"))


def test_the_baseline_learns_from_its_own_tags_in_half_the_time_each(tmp_path, make_plan, make_clips, monkeypatch):
    clips, unseen = make_clips(48), make_clips(40, seed=1)
    clock = iter(range(1000))
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: next(clock)))  # A step takes a second.
    run, plan = Run(tmp_path), make_plan("baseline")
    plan = replace(plan, minutes=2, recipe=replace(plan.recipe, augmentation=PAPER.augmentation))  # For so few steps.
    passes.train_system(run, plan, clips, ALONE)
    assert [(each.steps, each.curves[-1].epoch) for each in passes.read_progress(run)] == [(60, 10), (60, 5)]
    frames = predict(run.read_ensemble(plan), [unseen.weak]).frames
    assert ((frames > 0.5) == unseen.tags[:, None]).float().mean() > 0.75  # Always saying no would give 0.6.


@pytest.mark.parametrize(("keep_best", "steps"), [(1, [8]), (2, [8, 12])])
def test_validation_picks_the_epochs_with_their_beta(make_trainer, make_clips, monkeypatch, keep_best, steps):
    scores = iter([0.2, 0.9, 0.5])
    monkeypatch.setattr(loop, "tagging_f1", lambda *_: torch.full((2,), next(scores)))
    trainer = make_trainer(validation=make_clips(8), epochs=3, validation_share=0.25, keep_best=keep_best, beta_ramp=1)
    trainer.train()
    betas = [member.encoder.network.beta for member in trainer.run.read_ensemble(trainer.plan)]
    assert betas == pytest.approx([(step - 1) / 12 for step in steps])


def test_silence_and_no_unlabelled_clips_train_without_nan(make_trainer, make_clips):
    clips = make_clips(8)
    trainer = make_trainer(clips=clips._replace(weak=clips.weak * 0 - 100, unlabelled=clips.unlabelled[:0]))
    trainer.train()
    assert all(tensor.isfinite().all() for tensor in saved_model(trainer.run).values())


def test_a_diverged_run_saves_no_model(make_trainer):
    trainer = make_trainer(learning_rate=1e30)
    with pytest.raises(InputError, match="diverged"):
        trainer.train()
    assert not trainer.run.has(MODEL) and not trainer.run.has(CHECKPOINT)


def test_a_recipe_can_switch_off_each_addition(tmp_path, small_recipe, make_clips):
    plain = {
        "features": {"above_floor": False},
        "encoder": {"iterations": 0, "normalize": False, "learn_step_size": False},
        "head": {"filters": [], "bands": "flatten", "dropout": 0, "gru_shortcut": False, "attention": "classes"},
        "augmentation": asdict(PAPER.augmentation),
        "training": {"optimizer": "adam", "consistency_on": "probabilities", "frame_consistency": 0},
    }
    run, clips = Run(tmp_path), make_clips(24)
    passes.train_system(run, Plan("mrnn-att-mt", clips.classes, changed(small_recipe, plain)), clips, ALONE)
    curves = passes.read_progress(run)[0].curves
    assert curves[-1].tag_loss < curves[0].tag_loss and {point.consistency_loss for point in curves} == {0}
