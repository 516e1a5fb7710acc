"""`pytest benchmarks --benchmark-only`: checks and times every workload, on the CPU and on a GPU if there is one."""

import dataclasses
import functools

import pytest
import torch

from benchmarks.contenders import MODES, OURS, contender
from benchmarks.harness import Settings, environment, measure, wait
from benchmarks.workloads import WORKLOADS, build

DEVICES = [pytest.param(Settings(torch.device("cpu"), "float32"), id="cpu")]
if torch.cuda.is_available():
    DEVICES.append(pytest.param(Settings(torch.device("cuda"), "tf32"), id="cuda", marks=pytest.mark.gpu))

build_once = functools.lru_cache(maxsize=1)(build)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("settings", DEVICES)
def test_workload(benchmark, results, settings, name, mode):
    inputs = build_once(WORKLOADS[name], settings.device)
    result = measure(name, inputs, mode, settings)
    results[settings].append(result)
    assert not result.ours_failed, result.failures
    assert result.ratio is not None, result.failures

    # The ratios come from the harness, which takes turns. This gives pytest-benchmark our time to save and compare.
    benchmark.extra_info.update(dataclasses.asdict(result), ratio=result.ratio)
    with environment(settings):
        run = contender(OURS, inputs, mode)
        benchmark.pedantic(lambda: (run(), wait(settings)), rounds=5, warmup_rounds=1)
