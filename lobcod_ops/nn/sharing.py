"""Finds which of a port's arguments train, and which are one parameter, so that the port trains as its original."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lobcod_ops.geometry import LISTS

Source = tuple[str, int | None]
"""The name of a layer's parameter, and a row of it or None for all of it."""


class Sharing(NamedTuple):
    owned_steps: list[int]
    """The steps of an argument whose tensor no earlier step or argument has. Its parameter has a row for each."""
    sources: Source | list[Source]


def identify_tensor(value: object) -> Hashable:
    """Equal for views of the same trainable values. Anything else is only a value, and equals no other."""
    if not isinstance(value, Tensor) or not value.requires_grad:
        return object()
    return id(_get_base(value)), value.storage_offset(), value.squeeze().shape, value.squeeze().stride()


def collapse_repeats(value: Any, steps: int) -> Any:
    """The tensor of a list that has the same trainable one for every step."""
    is_repeated = isinstance(value, LISTS) and len(value) == steps > 1 and len(set(map(identify_tensor, value))) == 1
    return value[0] if is_repeated else value


def find_sharing(arguments: Mapping[str, Any]) -> dict[str, Sharing]:
    known: dict[Hashable, Source] = {}
    result = {}
    for name, value in arguments.items():
        is_list = isinstance(value, LISTS)
        keys = [identify_tensor(entry) for entry in (value if is_list else [value])]
        owned_steps: list[int] = []
        for step, key in enumerate(keys):
            if key not in known:
                known[key] = name, len(owned_steps) if is_list else None
                owned_steps.append(step)
        sources = [known[key] for key in keys]
        result[name] = Sharing(owned_steps, sources if is_list else sources[0])
        # The first step has no code to synthesise, so a later argument that has its tensor is that tensor's only use.
        if name == "synthesis" and len(keys) > 1 and sources[0] == (name, 0) and keys.count(keys[0]) == 1:
            del known[keys[0]]
    return result


def infer_requires_grad(value: Any, name: str) -> bool | None:
    """Whether the original trains an argument. None for plain tensors, which may be copies of parameters."""
    entries = list(value) if isinstance(value, LISTS) else [value]
    if name == "synthesis" and len(entries) > 1:
        del entries[0]  # The first step has no code to synthesise, so this may be a placeholder.
    trained = [entry for entry in entries if isinstance(entry, Tensor) and entry.requires_grad]
    if not trained:
        tensors = [entry for entry in entries if isinstance(entry, Tensor)]
        return False if all(isinstance(_get_base(tensor), nn.Parameter) for tensor in tensors) else None
    if len(trained) < len(entries):
        raise ValueError(
            f"only some entries of {name} require a gradient; expected all or none, since the list becomes one "
            "parameter. Pass detached copies to train them all alike"
        )
    if not all(_get_base(entry).is_leaf for entry in trained):
        warnings.warn(
            f"{name} is computed from other parameters, but the layer will train its value directly. "
            "Pass a detached copy to accept that",
            stacklevel=3,
        )
    return True


def _get_base(value: Any) -> Any:
    return value._base if isinstance(value, Tensor) and value._base is not None else value
