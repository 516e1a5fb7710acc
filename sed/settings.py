"""Checks settings that were read from TOML or JSON against the annotations of a dataclass."""

import dataclasses
import math
import reprlib
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints


class Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]


def between(least: int, most: int) -> Rule:
    return Rule(f"{least} to {most}", lambda value: least <= value <= most)


NonNegative = Annotated[float, Rule("at least 0", lambda value: 0 <= value < math.inf)]
Share = Annotated[float, between(0, 1)]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a table"}


def changed[T](settings: T, changes: Any, prefix: str = "") -> T:
    """A copy of a dataclass with some values changed, also in nested ones. A ValueError names the first bad one."""
    kinds = get_type_hints(type(settings), include_extras=True)
    values = vars(settings).copy()
    for key, value in checked(changes, dict, prefix.rstrip(".")).items():
        if key not in kinds:
            raise ValueError(f"{prefix}{key} is no setting; expected one of: {', '.join(kinds)}")
        if dataclasses.is_dataclass(values[key]):
            values[key] = changed(values[key], value, f"{prefix}{key}.")
        else:
            values[key] = checked(value, kinds[key], prefix + key)
    return type(settings)(**values)


def checked(value: Any, kind: Any, name: str) -> Any:
    """The value as the annotation `kind` describes it, or a ValueError."""

    def expect(holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {reprlib.repr(value)}; expected {expected}")

    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        plain, rule = checked(value, arguments[0], name), arguments[1]
        expect(rule.holds(plain), rule.expected)
        return plain
    if origin is Literal:
        expect(value in arguments, "one of: " + ", ".join(arguments))
        return value
    if origin is tuple:
        entries = checked(value, list, name)
        kinds = arguments[:1] * len(entries) if arguments[-1] is ... else arguments
        expect(len(entries) == len(kinds), f"{len(kinds)} entries")
        return tuple(checked(entry, kinds[i], f"{name}[{i}]") for i, entry in enumerate(entries))
    expect(type(value) is kind or (type(value), kind) == (int, float), _KINDS[kind])
    expect(kind is not float or type(value) is float or abs(value) <= sys.float_info.max, "a smaller number")
    return kind(value)
