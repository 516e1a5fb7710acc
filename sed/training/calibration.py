"""Chooses each class's decoding from the tags of clips, with no event times."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sed.decoding import Curves, Decoder, edge_thresholds, stretched
from sed.models import Detector, predict
from sed.recipes import Decoding, Features, Recipe
from sed.training.batches import Clips, in_chunks

_ENOUGH_CLIPS = 2000
_FEWEST_RECORDINGS = 10  # With and without a tag. For a rarer class, the recipe's settings are the better guess.
# From the strictest, which wins a tie. Clips that were trained on would allow 0.9 or more, and new ones would not.
_TAG_THRESHOLDS = torch.arange(14, 1, -1) / 20
_MEDIAN_SHARE = 0.1  # Of a typical event's length.


def choose_decoding(ensemble: Sequence[Detector], clips: Clips, recipe: Recipe) -> dict[str, Decoding]:
    chosen = dict.fromkeys(clips.classes, recipe.decoding)
    if not recipe.training.choose_decoding:
        return chosen
    clips = _sample(clips)
    prediction = predict(ensemble, in_chunks(clips.weak))
    scores, truths = clips.by_recording(prediction.tags), clips.by_recording(clips.tags).bool()
    for index, label in enumerate(clips.classes):
        if min(int(truths[:, index].sum()), int((~truths[:, index]).sum())) < _FEWEST_RECORDINGS:
            continue
        tag_threshold = _best_threshold(scores[:, index], truths[:, index])
        # No frame need be surer than the tag, which is a mean of the frames.
        threshold = min(recipe.decoding.threshold, tag_threshold)
        settings = replace(recipe.decoding, threshold=threshold, tag_threshold=tag_threshold)
        is_found = clips.tags[:, index].bool() & (prediction.tags[:, index] >= tag_threshold)
        if is_found.any():
            present = stretched(prediction.frames[is_found, :, index, None], recipe.features.frames)
            settings = replace(settings, median_seconds=_median_seconds(present, settings, recipe.features))
        chosen[label] = settings
    return chosen


def tagging_f1(found: Tensor, truth: Tensor) -> Tensor:
    """Over the first axis."""
    return (2 * (found * truth).sum(0) / (found.sum(0) + truth.sum(0))).nan_to_num()


def _sample(clips: Clips) -> Clips:
    """Of a large set, some recordings at random, and more where a class has too few with its tag or without."""
    numbers, truths = clips.recordings.unique(), clips.by_recording(clips.tags).bool()
    order = torch.randperm(len(numbers), generator=torch.Generator().manual_seed(0))
    kinds = torch.cat([truths, ~truths], dim=1)[order]
    is_chosen = (kinds & (kinds.cumsum(0) <= _FEWEST_RECORDINGS)).any(1)
    is_chosen[: len(numbers) * _ENOUGH_CLIPS // len(clips.weak)] = True
    return clips.with_weak(torch.isin(clips.recordings, numbers[order[is_chosen]]).nonzero()[:, 0])


def _best_threshold(scores: Tensor, truth: Tensor) -> float:
    best = tagging_f1(scores[:, None] >= _TAG_THRESHOLDS, truth[:, None]).argmax()
    return round(float(_TAG_THRESHOLDS[best]), 2)


def _median_seconds(present: Tensor, settings: Decoding, features: Features) -> float:
    """Long sounds get a wider filter than the recipe's, which bridges the dips in them."""
    edges = edge_thresholds(present, [settings], features.frame_seconds)
    lengths: list[float] = []
    for probability, edge in zip(present[:, 0].numpy(), edges[:, 0].numpy(), strict=True):
        decoder = Decoder("", features.frame_seconds, settings)
        decoder.push(Curves(probability, probability, edge))
        lengths += (event.offset - event.onset for event in decoder.finish())
    typical = float(torch.tensor(lengths or [0.0]).median())
    return max(settings.median_seconds, round(_MEDIAN_SHARE * typical, 2))
