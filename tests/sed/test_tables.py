import os
from pathlib import Path

import pytest

from sed.errors import InputError
from sed.events import Event
from sed.tables import aligned, read_events, read_filenames, read_tags, write_events

HEADER = "filename\tonset\toffset\tevent_label\n"


@pytest.fixture
def table(tmp_path):
    def write(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.wav\t0.5\t2\tDog\nb.wav\t\t\t\n",
        HEADER + "\na.wav\t0.5\t2\tDog\n" + HEADER + "b.wav",
        "a.wav\t0.5\t2\tDog\nb.wav\n",
        HEADER + "a.wav\t0.5\t2\tDog\nb.wav\tNA\tNA\tNA\n",
        "b.wav\t\t\t\na.wav\t0,5\t2\tDog\t\n",
        "```tsv\na.wav\t0.5\t2\tDog\nb.wav\n```\n",
        ",event_label,onset,offset,filename\n0,Dog,0.5,2.0,a.wav\n1,,,,b.wav\n",
        "\ufeffFilename;Onset;Offset;Event label\r\na.wav;0,5;2;Dog\r\nb.wav;;;\r\n;;;\r\n",
        'My events\n\n"filename", "onset", "offset", "event_label"\n"a.wav", 0.5, 2, "Dog"\nb.wav\n',
    ],
)
def test_events_as_people_save_them(table, text):
    assert read_events(table(text)) == {"a.wav": [Event(0.5, 2.0, "Dog")], "b.wav": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename\tstart\tend\tevent_label\n", "no header with the columns filename, onset, offset"),
        (HEADER + "a.wav\tsoon\t2\tDog\n", "line 2: onset is 'soon'"),
        (HEADER + "a.wav\t-1\t2\tDog\n", "onset is '-1'"),
        (HEADER + "a.wav\t1\tnan\tDog\n", "offset is 'nan'"),
        (HEADER + "a.wav\t0.5\t1,234\tDog\n", "other times have a decimal point"),
        (HEADER + "a.wav\t1\t1e12\tDog\n", "expected at most 1000000 seconds"),
        (HEADER + "a.wav\t3\t2\tDog\n", "offset 2 is before onset 3"),
        (HEADER + "a.wav\t1\t2\n", "event_label is empty"),
        (HEADER + "a.wav\t1\t2\tDog\0\n", "control character"),
        (HEADER + "\t1\t2\tDog\n", "filename is empty"),
        (HEADER + "a.wav\t1\t2\tDog\tCat\n", "more cells than the header"),
        (HEADER + 'a.wav\t1\t2\t"Dog\nb.wav\t1\t2\tCat\n', "bad quoting"),
    ],
)
def test_the_cause_of_a_bad_table_is_named(table, text, message):
    with pytest.raises(InputError, match=message):
        read_events(table(text))


def test_another_encoding_is_refused(table):
    with pytest.raises(InputError, match="UTF-8"):
        read_events(table(HEADER, "utf-16"))


def test_names_and_labels_come_back_unchanged(tmp_path):
    events = {text: [Event(0.0, 1.25, text)] for text in ["007", "NA", "1e3", "=1+1", '"a", b', "$x$", "犬 é", "#1"]}
    write_events(tmp_path / "events.tsv", events)
    assert read_events(tmp_path / "events.tsv") == events


@pytest.mark.parametrize(
    ("text", "cell"),
    [("=1+1", "'=1+1"), ("@a", "'@a"), ("-1+a()", "'-1+a()"), ("'=a", "''=a"), ("'a", "'a"), ("-x_1.wav", "-x_1.wav")],
)
def test_a_spreadsheet_finds_no_formula(tmp_path, text, cell):
    path, events = tmp_path / "events.tsv", {text: [Event(0.0, 1.0, text)]}
    write_events(path, events)
    assert path.read_text().splitlines()[1] == f"{cell}\t0.000\t1.000\t{cell}"
    assert read_events(path) == events


def test_tags_and_filenames(table):
    path = table('filename,event_labels\na.wav,"Dog, Cat"\nb.wav,\na.wav,Speech\n')
    assert read_tags(path) == {"a.wav": {"Cat", "Dog", "Speech"}, "b.wav": set()}
    assert read_filenames(path) == ["a.wav", "b.wav"]
    assert read_filenames(table("filename\nrain, heavy; 1.wav\n")) == ["rain, heavy; 1.wav"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,event_labels,,\na.wav,Dog,,\nb.wav,Dog,Cat,\n", "line 3: more cells than the header"),
        ("filename,event_labels\na.wav,#REF!\n", "line 2: '#REF!' is no label"),
        ("filename,event_labels\na.wav,Dog/Cat\nb.wav,Dog\n", "line 2: 'Dog/Cat' contains a label"),
        ("filename,event_labels\na.wav,Dog + Cat\nb.wav,cat\n", "line 2: .* contains a label"),
        ("filename,event_labels\na.wav,Dog and Cat\nb.wav,Dog\nc.wav,Cat\n", "line 2: .* contains a label"),
        ("filename,event_labels\na.wav,Dog Cat\nb.wav,Dog\nc.wav,Cat\n", "line 2: .* contains a label"),
        ("filename\tevent_labels\na.wav\t[Dog, Cat\n", "line 2: .* without brackets"),
        ("filename\tevent_labels\na.wav\tBird (small, far)\n", "line 2: .* without brackets"),
        ("filename\tevent_labels\na.wav\t{'Dog': 1, 'Cat': 0}\n", "line 2: .* without brackets"),
    ],
)
def test_tags_that_are_listed_in_another_way_are_not_misread(table, text, message):
    with pytest.raises(InputError, match=message):
        read_tags(table(text))


@pytest.mark.parametrize(
    "cell",
    [
        *("Dog;Cat", "Dog | Cat", "Dog\u3001Cat", "Dog,Cat,NA", "[Dog, Cat]", "[Dog],[Cat]", "{Dog,Cat}", "'Dog,Cat'"),
        *("['Dog', 'Cat']", "['Dog' 'Cat']", '["Dog","Cat"]', "('Dog', 'Cat',)", 'c("Dog", "Cat")', "[[Dog], [Cat]]"),
    ],
)
def test_read_tags_parses_list_notations(table, cell):
    assert read_tags(table(f"filename\tevent_labels\na.wav\t{cell}\n")) == {"a.wav": {"Dog", "Cat"}}


@pytest.mark.parametrize(
    "cell", ["NA", "n/a", "#N/A", "<NA>", "NaN", "NULL", "None", "-", "[]", "['']", "[nan]", "set()", "character(0)"]
)
def test_read_tags_reads_a_missing_value_as_no_labels(table, cell):
    assert read_tags(table(f"filename\tevent_labels\na.wav\t{cell}\n")) == {"a.wav": set()}


def test_read_tags_keeps_punctuation_within_a_label(table):
    labels = ["Dog (far)", "Cooper's hawk", "'Apapane", "/m/09x0r", "Car", "Alarm", "Car alarm", "R&B", "a", "A", "007"]
    path = table(f"filename\tevent_labels\na.wav\t{','.join(labels)}\nb.wav\t['Chewing, mastication']\n")
    assert read_tags(path) == {"a.wav": set(labels), "b.wav": {"Chewing, mastication"}}


def test_read_tags_uses_the_most_frequent_spelling(table):
    path = table("filename,event_labels\na.wav,Running water.\nb.wav,running_water\nc.wav,running_water\n")
    assert list(read_tags(path).values()) == [{"running_water"}] * 3


@pytest.mark.parametrize(
    ("columns", "cells", "expected_count"),
    [
        ("Selection,View", ["1,Waveform 1", "1,Spectrogram 1"], 1),
        ("Selection,View", ["1,Waveform 1", "1,Spectrogram 1", "2,Waveform 1", "2,Spectrogram 1"], 2),
        ("Selection,Channel", ["1,1", "1,2"], 1),
        ("View", ["Waveform 1", "Spectrogram 1"] * 2, 2),
        ("Annotator", ["x", "y"], 2),
    ],
)
def test_read_events_counts_a_raven_selection_once(table, columns, cells, expected_count):
    rows = "".join(f"{cell},{name},1,2,Dog\n" for name in "ab" for cell in cells)
    events = read_events(table(f"{columns},filename,onset,offset,event_label\n{rows}"))
    assert events == dict.fromkeys("ab", [Event(1, 2, "Dog")] * expected_count)


def test_write_events_lists_a_file_without_events(tmp_path):
    write_events(tmp_path / "events.tsv", {"a.wav": []})
    assert (tmp_path / "events.tsv").read_text() == f"{HEADER}a.wav\t\t\t\n"


@pytest.mark.parametrize(
    ("limit", "message"), [("_MAX_TABLE_CHARACTERS", "too large"), ("_MAX_CLASS_COUNT", "than 1 ")]
)
def test_read_tags_rejects_a_table_past_a_limit(table, monkeypatch, limit, message):
    monkeypatch.setattr(f"sed.tables.{limit}", 1)
    with pytest.raises(InputError, match=message):
        read_tags(table("filename,event_labels\na.wav,Dog;Cat\n"))


@pytest.mark.parametrize("text", ["", "\ufeff\r\n"])
def test_an_empty_file_has_no_rows(table, text):
    assert (read_events(table(text)), read_filenames(table(text))) == ({}, [])


def test_a_table_copied_from_a_page(table):
    assert read_tags(table("```\nfilename\tevent_labels\na.wav\tRunning\xa0water\n```")) == {"a.wav": {"Running water"}}


def test_columns_line_up_in_any_script():
    assert aligned([["犬", "1"], ["Cafe\u0301", "22"]]) == "犬     1\nCafe\u0301  22"


def test_a_failed_write_leaves_the_old_table(table, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = table("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=path.name):
        write_events(path, {})
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_stream_that_appends_to_a_file_keeps_its_content(tmp_path):
    path = tmp_path / "all.tsv"
    path.write_text("earlier\n")
    with path.open("a") as stream:
        write_events(Path(f"/dev/fd/{stream.fileno()}"), {})
    assert path.read_text() == "earlier\nfilename\tonset\toffset\tevent_label\n"
