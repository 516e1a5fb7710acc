"""`benchmarks.layers` on workloads that take no time. Nothing here depends on a timing."""

import json
from unittest import mock

import pytest
import torch

import lobcod_ops
from benchmarks import layers
from benchmarks.harness import Settings
from benchmarks.layer_workloads import LAYER_WORKLOADS, LayerWorkload

SMALL_WORKLOADS = {
    "per-step": LayerWorkload((4, 1, 20, 24), 16, 5, 2, 2, 5, {"shared": False, "tied": False}, 2, 3, 2),
    "fista": LayerWorkload((4, 2, 90), 8, 6, 1, 0, 7, {"momentum": True}, 2, 3, 2),
}


@pytest.fixture(autouse=True)
def small_workloads():
    with mock.patch.dict(LAYER_WORKLOADS, SMALL_WORKLOADS, clear=True):
        yield


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["host", "gpu"])
def test_main_writes_every_implementation(device, tmp_path):
    path, baselines = tmp_path / "results.json", ["eager", "eager_channels_last"]
    options = ["--device", device, "--precision", "float32", "--rounds", "1", "--block-steps", "2", "--out", str(path)]
    assert layers.main([*options, "--rivals", *baselines]) == 0
    results = json.loads(path.read_text())["results"]
    assert [result["workload"] for result in results] == list(SMALL_WORKLOADS)
    graphs = [f"{name}_graph" for name in baselines if device == "cuda"]
    for result in results:
        assert result["failures"] == {}
        assert set(result["median_ms"]) == {"ours", *baselines, *graphs}
        assert result["time_over_encode"] == result["median_ms"]["ours"] / result["encode_ms"]
        assert max(max(errors) for errors in result["errors"].values()) < 1e-3


def test_measure_layer_gives_no_ratio_for_wrong_result():
    def synthesize_wrongly(*arguments, backend, **options):
        return 1.001 * lobcod_ops.synthesize(*arguments, **options)

    with mock.patch("lobcod_ops.nn.coding_layer.synthesize", synthesize_wrongly):
        result = layers.measure_layer("fista", Settings(torch.device("cpu"), "float32", rivals=["eager"]), 2, rounds=1)
    assert result.ours_failed
    assert result.ratio is None
