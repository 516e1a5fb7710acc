"""Records a pass once as straight-line Python, so that repeating it costs nothing but its calls.

A pass decides what to launch from shapes and names alone. So it can run on `Slot`s, which stand in for the tensors,
while a tape writes down what it does with them. `torch.fx` works the same way, but takes far longer to record.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Caller = Callable[..., Any]
"""Takes a function and its arguments: `operator.call` to call it now, or a tape's `call` to record it."""
Replay = Callable[[Sequence[Any]], list[Any]]


def record(walk: Callable[[Caller, Sequence[Any]], list[Any]], arguments: int) -> Replay:
    """A function that does what `walk(operator.call, arguments)` does, and drops each value after its last use."""
    tape = _Tape()
    slots = [Slot(tape, f"argument{i}") for i in range(arguments)]
    return tape.finish(slots, walk(tape.call, slots))


class Slot:
    """Stands in for a value that a replay will have. Its method calls and arithmetic are recorded."""

    def __init__(self, tape: "_Tape", name: str) -> None:
        self._tape, self._name = tape, name

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._tape.write(self, f".{method}", arguments)

    def __getitem__(self, index: int) -> Any:
        return self._tape.call(operator.getitem, self, index)

    def __rsub__(self, other: object) -> Any:
        return self._tape.call(operator.sub, other, self)

    def __mul__(self, other: object) -> Any:
        return self._tape.call(operator.mul, self, other)

    def __bool__(self) -> bool:
        raise TypeError("a recorded pass cannot branch on a value")

    __iter__ = None  # Or unpacking a slot would index it for ever.


class _Tape:
    """The source holds only names of the tape's own making. Constants are passed as its globals."""

    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self.last_lines: dict[str, int] = {}
        """For each slot, the number of the last line that has it."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """The slot for `function(*arguments)`. The arguments are slots, constants, or tuples of them."""
        return self.write(function, "", arguments)

    def write(self, callee: object, attribute: str, arguments: Sequence[object]) -> Slot:
        result = Slot(self, f"value{len(self.lines)}")
        self.lines.append(f"{self._spell(result)} = {self._spell(callee)}{attribute}({self._listed(arguments)})")
        return result

    def finish(self, arguments: Sequence[Slot], results: Sequence[object]) -> Replay:
        unpacking, returning = f"[{self._listed(arguments)}] = arguments", f"return [{self._listed(results)}]"
        for name, line in self.last_lines.items():
            if line < len(self.lines):
                self.lines[line] += f"; del {name}"
        source = "\n    ".join(["def replay(arguments):", unpacking, *self.lines, returning])
        exec(compile(source, "<recorded pass>", "exec"), self.constants)
        replay: Replay = self.constants.pop("replay")
        return replay

    def _spell(self, value: Any) -> str:
        if isinstance(value, Slot):
            self.last_lines[value._name] = len(self.lines)
            return value._name
        if _holds_slots(value):
            return f"{'' if type(value) is tuple else self._spell(type(value))}({self._listed(value)})"
        name = f"constant{len(self.constants)}"
        self.constants[name] = value
        return name

    def _listed(self, values: Sequence[object]) -> str:
        return "".join([f"{self._spell(value)}, " for value in values])


def _holds_slots(value: object) -> bool:
    return isinstance(value, Slot) or (isinstance(value, tuple) and any(map(_holds_slots, value)))
