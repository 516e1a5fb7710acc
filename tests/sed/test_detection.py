import numpy as np
import pytest
import torch
from scipy.ndimage import label, median_filter

from sed import detection
from sed.decoding import Curves, Decoder, edge_thresholds
from sed.detection import TrainedDetector
from sed.models import Prediction
from sed.recipes import Decoding
from sed.runs import Plan, Run
from sed.spectrograms import SILENCE_DB, as_clip, windows


def decode(probability, edge, settings, cuts=()):
    decoder = Decoder("a", 1.0, settings)
    for block in np.split(np.asarray(probability), cuts):
        decoder.push(Curves(block, block, edge))
    return [event[:2] for event in decoder.finish()]


def events_in(probability, **settings):
    settings = Decoding(median_seconds=0, **settings)
    return decode(probability, edge_thresholds(probability[None, None], [settings], 0.25)[0, 0].numpy(), settings)


@pytest.mark.parametrize("width", [1, 3, 9, 501])
def test_decoding_in_blocks_is_a_median_filter_of_the_whole(width):
    rng = np.random.default_rng(width)
    for _ in range(30):
        probability, cuts = rng.random(200), np.unique(rng.integers(1, 200, 40))
        runs, count = label(median_filter(probability > 0.4, width, mode="nearest"))
        frames = [np.flatnonzero(runs == run + 1) for run in range(count)]
        expected = [(run[0], run[-1] + 1) for run in frames if probability[run].max() > 0.9]
        assert decode(probability, 0.4, Decoding(threshold=0.9, median_seconds=width - 1), cuts) == expected


@pytest.mark.parametrize(("edge_level", "expected"), [(0.3, (2, 5)), (1.0, (3, 4))])
def test_an_event_needs_a_peak_and_spreads_to_its_edges(edge_level, expected):
    probability = torch.tensor([0.001, 0.001, 0.2, 0.9, 0.1, 0.001, 0.3, 0.001])
    assert events_in(probability, threshold=0.5, edge_level=edge_level, peak_share=0) == [expected]


@pytest.mark.parametrize(("peak_share", "expected"), [(0.0, [(3, 14)]), (0.5, [(4, 6), (7, 9), (10, 14)])])
def test_a_fall_from_a_peak_ends_an_event(peak_share, expected):
    probability = torch.tensor([1e-4] * 3 + [0.3, 0.9, 0.9, 0.4, 0.9, 0.9, 0.3, 0.3, 0.3, 0.3, 0.4] + [1e-4] * 3)
    assert events_in(probability, edge_level=0.5, peak_share=peak_share) == expected


def test_each_class_has_its_own_edge():
    probability = torch.tensor([0.1, 0.1, 0.9, 0.1, 0.1]).expand(1, 2, -1)
    settings = [Decoding(threshold=0.2, edge_level=1, peak_share=0.5), Decoding(0.3, edge_level=1, peak_share=0)]
    expected = torch.tensor([[[0.2, 0.45, 0.45, 0.45, 0.2], [0.3] * 5]])
    torch.testing.assert_close(edge_thresholds(probability, settings, 0.25), expected)


@pytest.mark.parametrize("block", [1, 7, 100])
@pytest.mark.parametrize(
    ("frames", "slack", "starts"),
    [(3, 5, [0]), (10, 0, [0]), (20, 0, [0, 5, 10]), (22, 1, [0, 5, 10, 12]), (11, 1, [0])],
)
def test_windows_cover_the_spectrogram(block, frames, slack, starts):
    whole = torch.arange(float(frames))[None]
    found = [(start, window.tolist()) for start, window in windows(whole.split(block, 1), 10, 5, slack)]
    assert found == [(start, whole[:, start : start + 10].tolist()) for start in starts]


def test_silence_and_missing_time_become_the_noise_floor():
    clip = torch.tensor([[SILENCE_DB] * 30 + [-50.0] * 24 + [0.0] * 16])
    assert as_clip(clip, 75).tolist() == [[-50.0] * 54 + [0.0] * 16 + [-50.0] * 5]


@pytest.fixture
def loud_frames(tmp_path, small_recipe, monkeypatch):
    """Detects with a stand-in for a network: a frame is "loud" above -20 dB, and a window with one above -5 dB."""
    run, plan = Run(tmp_path), Plan(classes=("loud",), recipe=small_recipe)
    run.write_plan(plan)
    run.write_ensemble([plan.new_detector().state_dict()])

    def predict(ensemble, batches):
        level = batches[0][:, :1].mT
        return Prediction((level > -20).float(), (level.amax(1) > -5).float())

    def detect(blocks, watch=None):
        events = TrainedDetector(run, torch.device("cpu")).detect(blocks, watch)
        return [tuple(round(time / small_recipe.features.frame_seconds) for time in event[:2]) for event in events]

    monkeypatch.setattr(detection, "predict", predict)
    return detect


@pytest.mark.parametrize(
    ("frames", "events"),
    [
        (30, [(15, 30)]),
        (48, [(0, 20)]),
        (1001, [(40, 500), (980, 1001)]),
        (2000, [(onset, onset + 12) for onset in range(0, 1980, 25)]),  # At every place in a window.
    ],
)
def test_no_event_is_cut_moved_or_doubled_by_the_windows(loud_frames, frames, events):
    log_mel = torch.full((16, frames), -40.0)
    for onset, offset in events:
        log_mel[:, onset:offset] = 0
    assert loud_frames(log_mel.split(37, dim=1)) == events


def test_an_event_needs_a_tagged_window_but_is_not_cut_by_the_others(loud_frames):
    log_mel = torch.full((16, 800), -40.0)
    log_mel[:, 100:400] = log_mel[:, 600:700] = -10
    log_mel[:, 100:120] = 0
    assert loud_frames([log_mel]) == [(100, 400)]


def test_digital_silence_has_no_events(loud_frames):
    log_mel = torch.full((16, 120), SILENCE_DB)
    log_mel[:, 40:80] = 0.0
    assert loud_frames([log_mel]) == [(40, 80)]


def test_detection_keeps_pace_with_reading(loud_frames):
    read, done, lags = [0], [0], []

    def blocks():
        for _ in range(200):
            lags.append(read[0] - done[0])
            read[0] += 50
            yield torch.zeros(16, 50)

    def watch(log_mel, probabilities):
        done[0] += probabilities.shape[1]

    assert loud_frames(blocks(), watch) == [(0, 10_000)]
    assert done == read and max(lags) < 400
