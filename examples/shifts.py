"""A network with a stride treats the shifts of an image differently, so denoisers average over all of them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def average_over_shifts(network: Callable[[Tensor], Tensor], images: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Run `network` on the `stride²` shifts of each image, reflected out to a size that the atoms tile exactly."""
    if stride == 1:
        return network(images)
    height, width = images.shape[2:]
    below, right = (stride + (kernel_size - n) % stride for n in (height, width))
    padded = F.pad(images, (stride, right + stride - 1, stride, below + stride - 1), mode="reflect")
    corners = [(top, left) for top in range(stride) for left in range(stride)]
    shifts = [
        padded[..., top:, left:][..., : stride + height + below, : stride + width + right] for top, left in corners
    ]

    results = network(torch.cat(shifts)).chunk(len(corners))
    crops = [
        result[..., stride - top :, stride - left :][..., :height, :width]
        for result, (top, left) in zip(results, corners, strict=True)
    ]
    return torch.stack(crops).mean(0)
