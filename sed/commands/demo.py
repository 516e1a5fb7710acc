"""`lobcod-sed demo`"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from lobcod_ops import which_backend
from lobcod_ops.nn import Dictionary, MLLoBCoDNet
from sed import synthetic
from sed.cache import FeatureCache
from sed.dataset import load_clips
from sed.devices import choose_device
from sed.errors import InputError
from sed.files import exists
from sed.folders import find_audio
from sed.interface import SoundDetector
from sed.kernel_check import check_kernels
from sed.metrics import score
from sed.models.encoders import SparseEncoder
from sed.recipes import PAPER, Features, Recipe
from sed.runs import Plan, Run
from sed.tables import read_events, write_events
from sed.training.passes import train_system
from sed.training.team import Team

log = logging.getLogger(__name__)

CLIPS = {"weak": 300, "unlabelled": 300, "test": 100}
_TIMED_BATCH = 8


def main(*, out: Path | None, minutes: float, device: str = "auto") -> None:
    processor = choose_device(device)
    out = out or Path(tempfile.mkdtemp(prefix="lobcod-demo-"))
    if exists(out) and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose another --out")
    data, run = out / "data", Run(out / "run")

    log.info("[1/4] synthesising %d soundscapes in %s", sum(CLIPS.values()), data)
    synthetic.write_dataset(data, **CLIPS)
    log.info("[2/4] training MRNN-Att-MT for %g s on %s, from clip tags alone", 60 * minutes, processor)
    _train(data, run, minutes, processor)
    log.info("[3/4] detecting and scoring on %d new soundscapes", CLIPS["test"])
    _detect_and_score(data, SoundDetector(run.folder, device), out)
    log.info("[4/4] timing the kernels")
    _report_kernels(processor)


def _train(data: Path, run: Run, minutes: float, device: torch.device) -> None:
    features = replace(Features(), frames=round(synthetic.CLIP_SECONDS / Features().frame_seconds))
    with tempfile.TemporaryDirectory() as cache:
        clips = load_clips(data, FeatureCache(features, Path(cache), device), with_unlabelled=True)
        train_system(run, Plan("mrnn-att-mt", clips.classes, Recipe(features), minutes=minutes), clips, Team(device))


def _detect_and_score(data: Path, detector: SoundDetector, out: Path) -> None:
    truth, files = read_events(data / synthetic.TEST_EVENTS), find_audio([data / synthetic.TEST_AUDIO])
    events = {name: detector.detect(path) for name, path in files.items()}
    table, picture = out / "events.tsv", out / "detection.png"
    write_events(table, events)
    busiest = max(truth, key=lambda name: len(truth[name]))
    detector.plot(files[busiest], out=picture, title=busiest, truth=truth[busiest])
    print(f"\n{score(truth, read_events(table)).as_table()}\n\nevents:  {table}\npicture: {picture}\n", flush=True)


def _report_kernels(device: torch.device) -> None:
    torch.manual_seed(0)
    network = cast(MLLoBCoDNet, SparseEncoder(1, PAPER).network).to(device)
    network.beta = 0.5
    x = torch.randn(_TIMED_BATCH, 1, PAPER.features.mels, PAPER.features.frames, device=device)
    check = check_kernels(network, x)
    first = cast(Dictionary, network.layers[0])
    backend = which_backend(x, first.weight, stride=first.stride, padding=first.padding)
    print(
        f"The paper's ML-LoBCoD-NET on {'x'.join(map(str, x.shape))}, back end {backend.name} ({backend.reason})\n"
        f"  speed-up over eager PyTorch: {check.forward_speed_up:.2f}x forward, "
        f"{check.training_speed_up:.2f}x training\n"
        f"  error against float64:       {check.error:.1e} (PyTorch's own: {check.pytorch_error:.1e})"
    )
