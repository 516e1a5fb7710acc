"""Loads training clips from a folder in the layout of DCASE 2018 Task 4."""

import logging
import unicodedata
from collections.abc import Collection
from pathlib import Path

import torch

from sed.cache import CachedClips, FeatureCache
from sed.errors import InputError, NoUsableAudio
from sed.files import exists, is_file
from sed.folders import each_usable, locate
from sed.tables import read_filenames, read_tags
from sed.training.batches import Clips

log = logging.getLogger(__name__)

WEAK, UNLABELLED = "weak", "unlabel_in_domain"


def table_path(data: Path, subset: str) -> Path:
    return data / "metadata" / "train" / f"{subset}.csv"


def audio_folder(data: Path, subset: str) -> Path:
    return data / "audio" / "train" / subset


def load_clips(data: Path, cache: FeatureCache, with_unlabelled: bool, begin_at: float = 0.0) -> Clips:
    """Processes that each `begin_at` another share of the files divide the work of filling the cache."""
    weak_table, unlabelled_table = table_path(data, WEAK), table_path(data, UNLABELLED)
    if not is_file(weak_table):
        raise InputError(f"{weak_table} does not exist; DATA needs it, and its clips in {audio_folder(data, WEAK)}")
    labels = read_tags(weak_table)
    classes = tuple(sorted(set().union(*labels.values())))
    if not classes:
        raise InputError(f"{weak_table} has no labels")
    _report_similar(classes)
    unlabelled_names = read_filenames(unlabelled_table) if with_unlabelled and exists(unlabelled_table) else []

    sources, weak = _load_subset(data, WEAK, labels, cache, begin_at)
    try:
        _, unlabelled = _load_subset(data, UNLABELLED, unlabelled_names, cache, begin_at)
    except NoUsableAudio as error:
        log.warning("skipped all unlabelled clips: %s", error)
        unlabelled = CachedClips(cache, [])
    if with_unlabelled and not unlabelled:
        log.warning("%s gives no clips, so only the weak ones are used", unlabelled_table)
    cache.remove_unused()

    tags = torch.tensor([[label in labels[name] for label in classes] for name in sources], dtype=torch.float32)
    if not tags.any():
        raise InputError(f"none of the usable clips in {weak_table} has a label")
    if unheard := [label for label, is_heard in zip(classes, tags.any(0), strict=True) if not is_heard]:
        log.warning("no usable clip is tagged %s, which cannot be learned", ", ".join(unheard))
    if constant := [label for label, is_in_all in zip(classes, tags.all(0), strict=True) if is_in_all]:
        log.warning("every clip is tagged %s; add clips without it, or its absence is not learned", ", ".join(constant))
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sources))}
    log.info("%d weak and %d unlabelled clips; classes: %s", len(weak), len(unlabelled), ", ".join(classes))
    return Clips(classes, weak, tags, unlabelled, torch.tensor([numbers[name] for name in sources]))


def _load_subset(
    data: Path, subset: str, names: Collection[str], cache: FeatureCache, begin_at: float
) -> tuple[list[str], CachedClips]:
    """For each usable clip, the name of the recording that it is from, and its spectrogram."""
    files = list(locate(audio_folder(data, subset), names).items())
    first = int(begin_at * len(files))
    in_turn = dict(files[first:] + files[:first])
    found = dict(each_usable(in_turn, lambda _, path: cache.clips_of(path), f"features of {subset}"))
    if long := [name for name, clips in found.items() if len(clips) > 1]:
        log.info("split %d long %s recording(s), such as %s, into several clips", len(long), subset, long[0])
    clips = [(name, clip) for name in names for clip in found.get(name, [])]
    return [name for name, _ in clips], CachedClips(cache, (clip for _, clip in clips))


def _report_similar(classes: Collection[str]) -> None:
    first_spellings: dict[str, str] = {}
    for label in classes:
        first = first_spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().replace("_", " "), label)
        if first != label:
            log.warning("the labels %a and %a are two classes; if they are one, spell them alike", first, label)
