"""Changes of memory layout, for plain tensors outside autograd."""

import math

import torch
from torch import Tensor

_FEWEST_VALUES_TO_SHUFFLE = 1 << 15
# The shuffle gives each sample to one thread, which does the work of about this many in `contiguous`.
_THREADS_A_SHUFFLE_REPLACES = 3


def channels_last(batch: Tensor) -> Tensor:
    """A 4-D batch in the layout that back ends take."""
    if batch.is_contiguous(memory_format=torch.channels_last):
        return batch
    if suits_shuffle(batch) and batch.is_contiguous():
        samples, channels, *size = batch.shape
        return _transpose(batch, channels).view(samples, *size, channels).movedim(-1, 1)
    return batch.contiguous(memory_format=torch.channels_last)


def contiguous(batch: Tensor) -> Tensor:
    """`batch.contiguous()`, for any number of spatial axes."""
    if suits_shuffle(batch) and not batch.is_contiguous() and (pixels := batch.movedim(1, -1)).is_contiguous():
        return _transpose(pixels, math.prod(batch.shape[2:])).view(batch.shape)
    return batch.contiguous()


def in_memory(tensor: Tensor) -> Tensor:
    """The same values, in a tensor whose memory holds them."""
    if tensor._is_zerotensor():  # Such as the gradient of `sgn`, which has no memory at all.
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    # Such as the imaginary part of a conjugate, which holds the wrong sign.
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def suits_shuffle(batch: Tensor) -> bool:
    return (
        type(batch) is Tensor
        and batch.is_cpu
        and batch.dtype == torch.float32
        and _FEWEST_VALUES_TO_SHUFFLE <= batch.numel() < 2**31
        and len(batch) * _THREADS_A_SHUFFLE_REPLACES >= torch.get_num_threads()
    )


def _transpose(samples: Tensor, rows: int) -> Tensor:
    """Each sample as a matrix, transposed.

    PyTorch's copy between formats moves one value at a time. Its shuffle of the channels of a channels-last pixel
    is a transposition too, but a vectorised one.
    """
    return torch.channel_shuffle(samples.view(len(samples), 1, 1, -1).permute(0, 3, 1, 2), rows)
