"""Rejects a recipe that is too large to train, from its settings alone and before anything is allocated."""

import contextlib
import math
import os
import resource
from collections import Counter
from pathlib import Path

import torch

from sed.errors import InputError
from sed.recipes import Recipe

MAX_PARAMETER_COUNT = 50_000_000
MAX_WINDOW_TO_HOP_RATIO = 128
MAX_FRAMES_PER_SECOND = 10_000
MAX_KERNEL_AREA = 4096
_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_FLOAT_BYTES = 4
_COPIES_PER_PARAMETER = 4  # The weight, its gradient, the optimizer's state and the checkpoint.
_FEATURE_SETTINGS = "features.mels and features.frames"


def check_recipe_size(recipe: Recipe, system: str, device: torch.device) -> None:
    """The estimates are lower bounds, so a recipe that fits in memory passes."""
    features = recipe.features
    if features.window > MAX_WINDOW_TO_HOP_RATIO * features.hop:
        raise InputError(
            f"features.window is {features.window} and features.hop is {features.hop}; "
            f"expected a window of at most {MAX_WINDOW_TO_HOP_RATIO} hops"
        )
    if features.sample_rate > MAX_FRAMES_PER_SECOND * features.hop:
        raise InputError(
            f"features.hop is {features.hop} and features.sample_rate is {features.sample_rate}; "
            f"expected at most {MAX_FRAMES_PER_SECOND} frames per second"
        )
    for bands, frames in recipe.encoder.kernels:
        if bands * frames > MAX_KERNEL_AREA:
            raise InputError(f"encoder.kernels has [{bands}, {frames}]; expected an area of at most {MAX_KERNEL_AREA}")
    parameters, activations = _estimate_value_counts(recipe, system)
    if parameters.total() > MAX_PARAMETER_COUNT:
        raise InputError(
            f"the recipe's network has at least {parameters.total():,} parameters; "
            f"expected at most {MAX_PARAMETER_COUNT:,}, so reduce {parameters.most_common(1)[0][0]}"
        )
    batch_size = recipe.training.weak_batch + recipe.training.unlabelled_batch
    required_bytes = _FLOAT_BYTES * (_COPIES_PER_PARAMETER * parameters.total() + batch_size * activations.total())
    if required_bytes > (limit_bytes := get_memory_limit(device)):
        raise InputError(
            f"a training step needs at least {required_bytes / 1e9:,.1f} GB of memory, and {device} has "
            f"{limit_bytes / 1e9:.1f} GB; reduce training.weak_batch and training.unlabelled_batch "
            f"({batch_size} clips), or {activations.most_common(1)[0][0]}"
        )


def get_memory_limit(device: torch.device) -> int:
    """In bytes."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):  # Without a container's limit, it is missing or reads "max".
        limits.append(int(_CGROUP_MEMORY_LIMIT.read_text()))
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])


def _estimate_value_counts(recipe: Recipe, system: str) -> tuple[Counter[str], Counter[str]]:
    """The parameters, and the activations saved for one clip, each by the settings that determine them."""
    encoder, cnn, head = recipe.encoder, recipe.cnn, recipe.head
    input_shape = (1 + recipe.features.above_floor, recipe.features.mels, recipe.features.frames)
    parameters: Counter[str] = Counter()
    activations = Counter({_FEATURE_SETTINGS: 2 * math.prod(input_shape)})
    output_shapes = []

    if system.startswith(("mrnn", "mcrnn")):
        channels, bands, frames = input_shape
        layers = zip(encoder.atoms, encoder.kernels, encoder.strides, encoder.paddings, strict=False)
        for atoms, kernel, stride, padding in layers:
            parameters["encoder.atoms or encoder.kernels"] += channels * atoms * math.prod(kernel)
            axes = zip((bands, frames), kernel, stride, padding, strict=True)
            bands, frames = (max(0, (length + 2 * pad - size) // step + 1) for length, size, step, pad in axes)
            channels = atoms
            settings = f"encoder.atoms, encoder.iterations, encoder.paddings, {_FEATURE_SETTINGS}"
            activations[settings] += max(1, encoder.iterations) * channels * bands * frames
        output_shapes.append((channels, bands, frames))
    if not system.startswith("mrnn"):
        channels, bands, frames = input_shape
        for filters, pooling in zip(cnn.filters, cnn.poolings, strict=False):
            parameters["cnn.filters"] += 9 * channels * filters
            activations[f"cnn.filters, {_FEATURE_SETTINGS}"] += 2 * filters * bands * frames
            channels, bands, frames = filters, bands // pooling[0], frames // pooling[1]
        output_shapes.append((channels, bands, frames))

    for channels, bands, frames in output_shapes:
        for filters in head.filters:
            parameters["head.filters"] += 9 * channels * filters
            channels, bands = filters, (bands + 1) // 2
            activations[f"head.filters, {_FEATURE_SETTINGS}"] += 2 * channels * bands * frames
        projection_width = 6 * head.gru_units if head.bands == "flatten" else 128
        parameters["features.mels, encoder.paddings or the last layer's width"] += channels * bands * projection_width
    # Two directions of three gates. Each layer but the first has 2 * gru_units inputs.
    parameters["head.gru_units or head.gru_layers"] = 6 * head.gru_units**2 * (3 * head.gru_layers - 2)
    activations["head.gru_units and features.frames"] = 8 * head.gru_units * head.gru_layers * frames
    return parameters, activations
