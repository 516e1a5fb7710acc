"""Which calls take the persistent loop kernel, how it is planned and compiled, and what is remembered of a trial."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from cuda_host.persistent import emulate_loops

import lobcod_ops
from equivalence import convolution_precision
from lobcod_ops import loop_selection
from lobcod_ops.backends import disk_cache, race
from lobcod_ops.backends.persistent import loop, plan, regions, runtime
from lobcod_ops.geometry import fit

H100, RTX_4090 = plan.DeviceProperties(90, 132, 227 * 1024), plan.DeviceProperties(89, 128, 99 * 1024)
X, WEIGHT = torch.ones(2, 1, 12, 12), torch.full((19, 1, 5, 4), 0.01)
run_trial = loop_selection._passes_trial


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "get_directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(race, "_verdicts", {})


def count_launches(tf32=True, **changes):
    arguments = {"x": X, "weight": WEIGHT, "threshold": 0.1, "iterations": 2, "stride": 2} | changes
    with convolution_precision(tf32), emulate_loops() as launches:
        lobcod_ops.encode(**arguments)
    return len(launches)


def test_loop_takes_two_launches_for_any_step_count():
    assert count_launches() == count_launches(iterations=9) == 2


@pytest.mark.parametrize(
    "changes",
    [
        {"tf32": False},
        {"iterations": 0},
        {"backend": "cpu"},
        {"x": X[:0]},
        {"x": X.double(), "weight": WEIGHT.double()},
        {"x": X.expand(2, 5, 12, 12), "weight": WEIGHT.expand(19, 5, 5, 4)},
        {"x": torch.ones(1, 1, 400, 400), "momentum": True, "iterations": 20},
        {"x": torch.ones(1, 1, 200, 200, requires_grad=True)},
        {"x": torch.ones(4096, 1, 5, 4), "weight": WEIGHT.clone().requires_grad_(), "iterations": 20},
        {"threshold": torch.ones(4, 5)},
        {"threshold": [torch.ones(19), torch.ones(()), torch.ones(19)]},
        {"mask": torch.ones(12, 12, requires_grad=True)},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_unsupported_call_runs_step_by_step(changes):
    assert count_launches(**changes) == 0


@contextlib.contextmanager
def emulate_trial(*microseconds):
    """The timer returns `microseconds`: for the loop, then for the steps. Yields the list of launches."""
    with (
        convolution_precision(True),
        emulate_loops() as launches,
        mock.patch.object(loop_selection, "_passes_trial", run_trial),
        mock.patch.object(race, "_describe_environment", lambda device: "emulator"),
        mock.patch.object(race, "measure_microseconds", side_effect=microseconds),
    ):
        yield launches


def is_loop_selected(launches, iterations=7):
    """The first call may run a trial, so the launches of a second one tell."""
    for _ in range(2):
        launches.clear()
        lobcod_ops.encode(X, WEIGHT.clone().requires_grad_(), 0.1, iterations=iterations, stride=2)
    return bool(launches)


@pytest.mark.parametrize(("microseconds", "expected"), [((1, 2), True), ((2, 1), False)])
def test_trial_selects_faster_path_and_next_process_reads_it(microseconds, expected):
    with emulate_trial(*microseconds) as launches:
        assert is_loop_selected(launches) == expected
    race._verdicts.clear()
    with emulate_trial() as launches:  # This timer raises if it is read.
        assert is_loop_selected(launches, iterations=9) == expected


def test_wrong_kernel_fails_trial_and_next_process_retries():
    run_forward = loop.PersistentLoop.run_forward

    def run_wrong_forward(*arguments):
        code, saved = run_forward(*arguments)
        return 1.1 * code, saved

    with (
        emulate_trial() as launches,
        mock.patch.object(loop.PersistentLoop, "run_forward", run_wrong_forward),
        pytest.warns(UserWarning, match="loop kernel failed its trial.*differs"),
    ):
        assert not is_loop_selected(launches)
    race._verdicts.clear()
    with emulate_trial(1, 2) as launches:
        assert is_loop_selected(launches)


@pytest.mark.parametrize(("size", "has_regions"), [((12, 12), False), ((9, 9000), True)])
def test_trial_runs_kernels_of_real_call(size, has_regions):
    with emulate_trial(1, 2) as launches:
        code = lobcod_ops.encode(torch.ones(1, 1, *size), WEIGHT.clone().requires_grad_(), 0.1, iterations=3, stride=2)
        trial_launches = launches[:-2]
        code.sum().backward()
    real_launches = launches[len(trial_launches) :]
    assert [launch.specialization.name for launch in real_launches] == ["pack", "loop", "loop", "wgrad"]
    assert {launch.specialization for launch in real_launches} <= {launch.specialization for launch in trial_launches}
    assert f"-DHAS_REGIONS={has_regions:d}" in real_launches[1].specialization.flags


@pytest.mark.parametrize("error", [ImportError("no bindings"), RuntimeError("no NVRTC")], ids=str)
def test_failure_to_load_falls_back_to_steps(error):
    with (
        emulate_trial() as launches,
        mock.patch.object(runtime, "load_kernel", side_effect=error),
        pytest.warns(UserWarning, match=f"{error}.*LOBCOD_LOOP_KERNEL=0"),
    ):
        assert not is_loop_selected(launches)


def test_environment_variable_turns_loop_kernel_off(monkeypatch):
    monkeypatch.setenv("LOBCOD_LOOP_KERNEL", "0")
    assert count_launches() == 0


def test_corrupt_cache_entry_is_a_miss(tmp_path):
    disk_cache.write_entry("trials", "key", b"value")
    assert disk_cache.read_entry("trials", "key") == b"value"
    (path,) = (tmp_path / "cache" / "trials").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert disk_cache.read_entry("trials", "key") is None


def test_unwritable_cache_is_skipped(tmp_path):
    (tmp_path / "cache").write_text("a file where the directory would be")
    disk_cache.write_entry("trials", "key", b"value")
    assert disk_cache.read_entry("trials", "key") is None


@pytest.mark.parametrize("device", [H100, RTX_4090], ids=["h100", "rtx_4090"])
def test_plans_of_random_layers_fit_device(device):
    generator, planned_count = random.Random(0), 0
    for _ in range(200):
        kernel, stride = [generator.randint(1, 9) for _ in "yx"], [generator.randint(1, 4) for _ in "yx"]
        signal = (
            generator.randint(1, 200),
            generator.randint(1, 4),
            generator.randint(9, 200),
            generator.randint(9, 200),
        )
        geometry = fit(signal, (generator.randint(1, 256), signal[1], *kernel), stride, (1, 2), "x", "weight")
        if tiling := plan.select_tiling(plan.LoopSpec(geometry, "soft", generator.random() < 0.3, False), device):
            planned_count += 1
            launch, config = tiling.plan_loop(False, True), tiling.config
            assert launch.block_count <= device.sm_count * config.blocks_per_sm
            assert launch.thread_count <= 32 * config.max_warps
            assert tiling.group_count * tiling.wave_count >= geometry.batch
            assert max(launch.shared_bytes, tiling.plan_wgrad(1, 100)[0].shared_bytes) <= device.shared_bytes
    assert planned_count > 100


@pytest.mark.parametrize("signal", [(1, 1, 321, 481), (3, 1, 512, 512), (1, 1, 2000, 900), (2, 1, 7, 300_000)])
def test_regions_of_large_sample_cover_it_with_margins(signal):
    geometry = fit(signal, (169, 1, 7, 7), (2, 2), (3, 3), "x", "weight")
    loop_plan = regions.plan_loop(plan.LoopSpec(geometry, "soft", False, False), 30, False, H100)
    assert loop_plan.tiling.spec.geometry.batch > geometry.batch
    for needle_count, (count, length, margin) in zip(geometry.code_size, loop_plan.regions, strict=True):
        assert margin == 3 * loop_plan.steps_per_pass * (count > 1)
        assert length <= needle_count <= count * (length - 2 * margin) + 2 * margin


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_kernels_compile_and_are_cached(capability):
    geometry = fit((4, 1, 64, 64), (24, 1, 5, 5), (2, 2), (2, 2), "x", "weight")
    tiling = plan.select_tiling(plan.LoopSpec(geometry, "soft", True, True), H100)
    launches = (
        tiling.plan_pack(1),
        tiling.plan_loop(False, False),
        tiling.plan_loop(True, True),
        tiling.plan_wgrad(1, 9)[0],
    )
    cubins = [runtime.compile_kernel(launch.specialization, capability) for launch in launches]
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
    with mock.patch.object(runtime.nvrtc, "nvrtcCompileProgram", side_effect=AssertionError):
        assert [runtime.compile_kernel(launch.specialization, capability) for launch in launches] == cubins
