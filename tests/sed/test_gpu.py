from dataclasses import replace

import pytest
import torch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("system", ["mrnn-att-mt", "gcrnn-att-mt"])
def test_learns_resumes_and_predicts(tmp_path, small_recipe, make_clips, system, device):
    for library in ("safetensors", "tqdm"):  # A machine that only checks the GPU kernels may lack them.
        pytest.importorskip(library)
    from sed.detection import TrainedDetector
    from sed.models import predict
    from sed.runs import Plan, Run
    from sed.training.loop import Trainer
    from sed.training.team import Team

    run, clips, device = Run(tmp_path), make_clips(48), torch.device(device)
    recipe = replace(small_recipe, training=replace(small_recipe.training, epochs=15))
    plan = Plan(system, clips.classes, recipe)
    Trainer(run, plan, clips, Team(device)).train()
    resumed = Trainer(run, plan, clips, Team(device))
    assert resumed.share_done == 1
    assert resumed.step().device.type == device.type

    unseen = make_clips(40, seed=1)
    trained, on_cpu = TrainedDetector(run, device), TrainedDetector(run, torch.device("cpu"))
    prediction = predict(trained.ensemble, [unseen.weak])
    assert ((prediction.tags > 0.5) == unseen.tags).float().mean() > 0.9
    torch.testing.assert_close(prediction, predict(on_cpu.ensemble, [unseen.weak]), rtol=0, atol=0.02)  # TF32 on a GPU
    only_low = unseen.weak[unseen.tags.tolist().index([1, 0])]
    assert {event.label for event in trained.detect([only_low])} == {"low"}
