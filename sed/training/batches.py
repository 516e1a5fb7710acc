"""The training clips, and the order in which they are drawn."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_CLIPS_A_CHUNK = 16


class Spectrograms(Protocol):
    """(clips, mels, frames) in dB: a tensor, or whatever else gives one for a list of clips."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


class Clips(NamedTuple):
    classes: tuple[str, ...]
    weak: Spectrograms
    tags: Tensor  # (weak clips, classes), 0 or 1
    unlabelled: Spectrograms
    recordings: Tensor  # For each weak clip, the number of the recording that it was cut from, and whose tags it has.

    def with_weak(self, indices: Tensor) -> "Clips":
        weak = _Selection(self.weak, indices)
        return self._replace(weak=weak, tags=self.tags[indices], recordings=self.recordings[indices])

    def with_tagged_unlabelled(self, tags: Tensor) -> "Clips":
        """The unlabelled clips as weak ones."""
        recordings = torch.cat([self.recordings, self.recordings.max() + 1 + torch.arange(len(tags))])
        weak, none = _Chain(self.weak, self.unlabelled), _Selection(self.unlabelled, torch.arange(0))
        return Clips(self.classes, weak, torch.cat([self.tags, tags]), none, recordings)

    def by_recording(self, values: Tensor) -> Tensor:
        """The largest of (weak clips, classes) in each recording. Only there do the tags hold for certain."""
        numbers, groups = self.recordings.unique(return_inverse=True)
        largest = values.new_zeros(len(numbers), values.shape[1])
        return largest.scatter_reduce(0, groups[:, None].expand_as(values), values, "amax", include_self=False)


class Batch(NamedTuple):
    weak: Tensor
    tags: Tensor
    unlabelled: Tensor


def in_chunks(spectrograms: Spectrograms) -> Iterator[Tensor]:
    return (spectrograms[indices] for indices in torch.arange(len(spectrograms)).split(_CLIPS_A_CHUNK))


def hold_out(clips: Clips, share: float, seed: int) -> tuple[Clips, Clips | None]:
    """Split off a share of the weak recordings, leaving at least one."""
    numbers = clips.recordings.unique()
    count = min(round(share * len(numbers)), len(numbers) - 1)
    if count <= 0:
        return clips, None
    is_held = torch.isin(clips.recordings, numbers[_shuffled(len(numbers), seed, epoch=-1)[:count]])
    return clips.with_weak((~is_held).nonzero()[:, 0]), clips.with_weak(is_held.nonzero()[:, 0])


def draw_batch(clips: Clips, weak: int, unlabelled: int, number: int, seed: int) -> Batch:
    """The batch depends on nothing but its number and the seed, so a resumed run draws what the first would have."""
    chosen = _draw(len(clips.weak), weak, number, seed)
    others = _draw(len(clips.unlabelled), unlabelled, number, seed)
    return Batch(clips.weak[chosen], clips.tags[chosen], clips.unlabelled[others])


def seed_for(seed: int, index: int) -> int:
    """A seed for one batch or epoch of a run."""
    return hash((seed, index)) % 2**32


def _draw(total: int, count: int, number: int, seed: int) -> Tensor:
    """The next `count` of an endless chain of shuffles."""
    if total == 0 or count == 0:
        return torch.empty(0, dtype=torch.long)
    first_epoch, start = divmod(number * count, total)
    epochs = range(first_epoch, first_epoch + (start + count) // total + 1)
    return torch.cat([_shuffled(total, seed, epoch) for epoch in epochs])[start : start + count]


def _shuffled(total: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(total, generator=torch.Generator().manual_seed(seed_for(seed, epoch)))


class _Selection:
    def __init__(self, source: Spectrograms, indices: Tensor) -> None:
        self._source, self._indices = source, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self._source[self._indices[indices]]


class _Chain:
    def __init__(self, first: Spectrograms, second: Spectrograms) -> None:
        self._first, self._second = first, second

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def __getitem__(self, indices: Tensor) -> Tensor:
        is_late = indices >= len(self._first)
        clips = torch.cat([self._first[indices[~is_late]], self._second[indices[is_late] - len(self._first)]])
        return clips[is_late.argsort(stable=True).argsort()]
