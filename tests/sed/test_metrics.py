import itertools
import random
from pathlib import Path

import pytest

from sed.errors import InputError
from sed.events import Event
from sed.metrics import score
from sed.tables import read_events

SCORED = Path(__file__).parents[3] / "shared" / "data" / "dcase" / "scored"
REFERENCE = {"a": [Event(1, 2, "none"), Event(3, 8, "Dog")], "b": []}


@pytest.mark.skipif(not SCORED.is_dir(), reason="needs the challenges' tables")
@pytest.mark.parametrize(
    ("reference", "estimate", "published"),
    [
        ("2018_reference.csv", "2018_baseline.csv", (0.1080, 0.0481)),
        ("desed_reference.tsv", "desed_teacher.csv", (0.4214, 0.4235)),
    ],
)
def test_published_scores(reference, estimate, published):
    scores = score(read_events(SCORED / reference), read_events(SCORED / estimate))
    assert (scores.event_f1_macro, scores.event_f1_micro) == pytest.approx(published, abs=5e-5)


@pytest.mark.parametrize(("onset", "offset", "f1"), [(3.15, 8.9, 1), (3.25, 8, 0), (3, 9.1, 0)])
def test_collars(onset, offset, f1):
    assert score(REFERENCE, {"a": [Event(onset, offset, "Dog")]}).classes["Dog"].event_f1 == f1


def test_a_class_never_predicted_scores_zero():
    scores = score(REFERENCE, {"a": [Event(1, 2, "none")]})
    assert (scores.event_f1_macro, scores.segment_f1_macro, scores.error_rate) == pytest.approx((0.5, 0.5, 0.5))


def test_an_empty_estimate_scores_zero():
    assert score(REFERENCE, {})[:6] == pytest.approx((0, 0, 1, 1, 0, 0))


def test_events_in_a_file_without_any_are_false_alarms():
    assert score(REFERENCE, REFERENCE | {"b": [Event(0, 1, "Dog")]}).classes["Dog"].event_f1 == pytest.approx(2 / 3)


def test_score_counts_an_unknown_label_in_the_micro_average(caplog):
    scores = score(REFERENCE, REFERENCE | {"b": [Event(0, 1, "Cat")]})
    assert (scores.event_f1_macro, scores.event_f1_micro) == pytest.approx((1, 0.8))
    assert "'Cat'" in caplog.text


def test_score_counts_the_false_alarms_of_an_unlisted_file(caplog):
    assert score(REFERENCE, REFERENCE | {"c": [Event(0, 1, "Dog")]}).classes["Dog"].event_f1 == pytest.approx(2 / 3)
    assert "'c'" in caplog.text


def test_score_ignores_the_case_of_labels_and_file_names():
    reference = {"x\\A.WAV": [Event(1, 2, "Running water")], "x/a.wav": [Event(3, 4, "running water")]}
    scores = score(reference, {"x/a.wav": [Event(1, 2, "RUNNING_WATER"), Event(3, 4, "running water")]})
    assert scores.classes == {"Running water": (2, 2, 1, 1, 0)}


def test_score_separates_files_that_the_estimate_lists_in_two_cases():
    events = [Event(1, 2, "Dog")]
    assert score({"a.wav": events}, {"a.wav": [], "A.wav": events}).event_f1_micro == 0


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        ({"pond.wav": []}, "no file name in common.*'a.wav'.*'pond.wav'"),
        ({"a.wav": [], "audio/b.wav": []}, "'b.wav'.*'audio/b.wav'"),
        ({"a.wav": [], "b.flac": []}, "'b.wav'.*'b.flac'"),
        ({"a.wav": [], "b": []}, "'b.wav'.*'b'"),
        ({"a.wav": [Event(1, 2, "Dog;Cat")]}, "'Dog;Cat' lists a label"),
        ({"a.wav": [Event(1, 2, "['Dog']")]}, "lists a label"),
        ({"a.wav": [Event(1, 2, "Dog")] * 2001}, "expected at most 2000"),
    ],
)
def test_score_rejects_tables_that_it_would_misread(estimate, message):
    with pytest.raises(InputError, match=message):
        score({"a.wav": [Event(1, 2, "Dog")], "b.wav": []}, estimate)


def test_score_rejects_a_missing_value_as_a_reference_label():
    with pytest.raises(InputError, match="missing value 'NA'"):
        score({"a": [Event(1, 2, "NA")]}, REFERENCE)


def test_an_empty_reference_is_an_error():
    with pytest.raises(InputError, match="no events"):
        score({"a": []}, REFERENCE)


@pytest.mark.filterwarnings("ignore:pkg_resources")
@pytest.mark.parametrize("seed", range(8))
def test_score_equals_sed_eval(seed):
    """Times on a grid of 0.1 s give ties, pairs on the collar, and events without length."""
    from sed_eval.sound_event import EventBasedMetrics, SegmentBasedMetrics

    rng, labels = random.Random(seed), ["x", "y", "z"]

    def generate_events():
        starts = [rng.randrange(10 + 20 * seed) for _ in range(40)]
        return [Event(start / 10, (start + rng.randrange(15)) / 10, rng.choice(labels)) for start in starts]

    reference, estimate = ({name: generate_events() for name in "ab"} for _ in range(2))
    by_event = EventBasedMetrics(labels, t_collar=0.2, percentage_of_length=0.2)
    by_segment = SegmentBasedMetrics(labels, time_resolution=1.0)
    for name, metric in itertools.product("ab", (by_event, by_segment)):
        metric.evaluate(
            *(
                [{"onset": onset, "offset": offset, "event_label": label} for onset, offset, label in table[name]]
                for table in (reference, estimate)
            )
        )
    event_macro, segment_macro = (metric.results_class_wise_average_metrics() for metric in (by_event, by_segment))
    expected = (
        event_macro["f_measure"]["f_measure"],
        by_event.overall_f_measure()["f_measure"],
        event_macro["error_rate"]["error_rate"],
        by_event.overall_error_rate()["error_rate"],
        segment_macro["f_measure"]["f_measure"],
        by_segment.overall_f_measure()["f_measure"],
    )
    assert score(reference, estimate)[:6] == pytest.approx(expected, abs=1e-12)


def test_score_handles_late_events_of_many_classes():
    reference = {f"{index}.wav": [Event(999_998.5, 999_999.5, f"label{index}")] for index in range(527)}
    assert score(reference, reference)[:6] == (1, 1, 0, 0, 1, 1)


def test_score_follows_an_augmenting_path_longer_than_the_recursion_limit():
    events = [Event(index / 4, index / 4 + 1, "Dog") for index in range(3000)]
    shifted = [Event(onset + 0.125, offset + 0.125, label) for onset, offset, label in events]
    assert score({"a": events[::-1]}, {"a": shifted}).event_f1_micro == 1


def test_names_and_labels_match_however_their_accents_are_coded():
    reference, estimate = ({text: [Event(1, 2, text)]} for text in ("cafe\u0301", "caf\xe9"))
    assert score(reference, estimate).classes["cafe\u0301"].event_f1 == 1
