"""Two processes under torchrun, over gloo on the loopback interface. This file is also the script that they run."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sed.cli import main
from sed.training import loop


def train_in_every_way(data, out):
    """Report, for each command, its status and what this process drew and learned."""
    rank, step, report, seen = int(os.environ["RANK"]), loop.Trainer.step, {}, {}
    loop.time = SimpleNamespace(monotonic=lambda: time.monotonic() * (1 + 2 * rank))  # Clocks that disagree.

    def watched_step(trainer):
        if rank == 1 and trainer.progress.steps == 1 and trainer.run.folder.name == "broken":
            signal.raise_signal(signal.SIGTERM)
        losses = step(trainer)
        weights = torch.cat([parameter.flatten() for parameter in trainer.learner.parameters()])
        seen.update(steps=trainer.progress.steps, loss=losses[0].item(), weights=weights.double().abs().sum().item())
        return losses

    loop.Trainer.step = watched_step
    torch.distributed.init_process_group("gloo")
    for case, (run, *options) in {
        "minutes": ["timed", "--minutes", "0.02"],
        "refused": ["timed"],
        "whole": ["whole", "--epochs", "4"],
        "stopped": ["broken", "--epochs", "4"],
        "resumed": ["broken", "--resume"],
        "two passes": ["baseline", "--system", "baseline", "--epochs", "1"],
    }.items():
        seen.clear()
        status = main(
            ["train", data, "--out", f"{out}/{run}", "--recipe", f"{data}/recipe.toml", "--device=cpu", *options]
        )
        report[case] = seen | {"status": status}
    torch.distributed.destroy_process_group()
    Path(out, f"{rank}.json").write_text(json.dumps(report))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_stop_and_resume_as_one(few_clips, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [*torchrun, f"--master-port={port}", __file__, few_clips, tmp_path]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["resumed"] == first["whole"] and second["resumed"] == second["whole"]
    for case in first.keys() - {"refused"}:
        assert first[case].pop("loss") != second[case].pop("loss")  # Other clips, and yet the same weights.
    assert first == second
    assert [case["status"] for case in first.values()] == [0, 1, 0, 130, 0, 0]
    assert (first["whole"]["steps"], first["stopped"]["steps"]) == (4, 2)
    assert (tmp_path / "timed" / "model.safetensors").is_file()


if __name__ == "__main__":
    train_in_every_way(*sys.argv[1:])
