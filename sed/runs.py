"""The folder of a training run.

run.json                what is trained: format version, system, classes, recipe, seed and length; then the decoding,
                        and under `calibration` what training chose for it, which tells a user's edits apart
model.safetensors       the detector, or an ensemble of them, with feature statistics and β
checkpoint.safetensors  all that `--resume` needs; the other files can be made again from it
"""

import contextlib
import dataclasses
import json
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sed.errors import InputError
from sed.files import PARTIAL, exists, is_directory, is_file, write_atomically
from sed.models import SYSTEMS, Detector
from sed.recipes import Decoding, Recipe
from sed.settings import NonNegative, changed, checked

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
PLAN, MODEL, CHECKPOINT = "run.json", "model.safetensors", "checkpoint.safetensors"
CURVES_TABLE, CURVES_PICTURE = "curves.tsv", "curves.png"
_LOCK = ".lock"
_CALIBRATION = "calibration"

State = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Plan:
    system: str = "mrnn-att-mt"
    classes: tuple[str, ...] = ()
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    seed: int = 0
    minutes: NonNegative = 0.0  # With 0, training lasts the recipe's epochs.
    decoding: dict[str, Decoding] = dataclasses.field(default_factory=dict)  # By class, once training has ended.

    def decoding_of(self, label: str) -> Decoding:
        return self.decoding.get(label, self.recipe.decoding)

    def new_detector(self) -> Detector:
        return Detector(SYSTEMS[self.system], self.recipe, len(self.classes))


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return is_file(self.folder / name)

    def list_essential_files(self) -> list[Path]:
        """Those that cannot be regenerated, and that no command's output may replace."""
        return [self.folder / name for name in (PLAN, MODEL, CHECKPOINT)]

    def compute_checksum(self) -> str:
        """Changes with the settings or the weights that detection uses."""
        return _checksum(self.read_tensors(MODEL)[0], json.dumps(json.loads((self.folder / PLAN).read_bytes())))

    def is_vacant(self) -> bool:
        """Whether the folder holds nothing, but for what a training leaves that ends before it has begun."""
        if not is_directory(self.folder):
            return not exists(self.folder)
        return all(path.name == _LOCK or path.suffix == PARTIAL for path in self.folder.iterdir())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other trainings out. The system frees the lock of a process that is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / _LOCK).acquire(blocking=False)
        except filelock.Timeout as error:
            raise InputError(f"another training is at work in {self.folder}") from error
        with lock:
            for leftover in self.folder.rglob(f".*{PARTIAL}"):
                leftover.unlink()
            yield

    def write_plan(self, plan: Plan) -> None:
        """`plan.decoding` is training's choice, and empty until training ends. Stored edits take precedence."""
        fields: dict[str, Any] = {"format_version": FORMAT_VERSION} | dataclasses.asdict(plan)
        decoding: dict[str, Any] = dataclasses.asdict(self.read_plan())["decoding"] if self.has(PLAN) else {}
        calibration = self._read_calibration()["decoding"]
        for label, choice in fields["decoding"].items():
            # Without a record of training's choice, any value but the recipe's may be an edit.
            previous = fields["recipe"]["decoding"] | calibration.get(label, {})
            edits = {key: value for key, value in decoding.get(label, {}).items() if value != previous[key]}
            if edits:
                log.info("keeping the decoding of %s in %s: %s", label, PLAN, edits)
            decoding[label], calibration[label] = choice | edits, choice | {key: previous[key] for key in edits}
        fields |= {"decoding": decoding, _CALIBRATION: {"is_pending": not plan.decoding, "decoding": calibration}}
        write_atomically(self.folder / PLAN, f"{json.dumps(fields, indent=2, ensure_ascii=False)}\n".encode())

    def read_plan(self) -> Plan:
        with self.reading(PLAN) as path:
            fields = checked(json.loads(path.read_bytes()), dict, "its content")
            version = checked(fields.pop("format_version", None), int, "format_version")
            if version != FORMAT_VERSION:
                advice = "upgrade lobcod" if version > FORMAT_VERSION else "train it again"
                raise InputError(f"{path} has format {version}, and this lobcod reads {FORMAT_VERSION}; {advice}")
            _check_complete(fields, dataclasses.asdict(Plan()))
            fields.pop(_CALIBRATION, None)
            by_class = checked(fields.pop("decoding"), dict, "decoding")
            plan = changed(Plan(), fields)
            checked(plan.system, Literal[*SYSTEMS], "system")
            if not 0 < len(set(plan.classes)) == len(plan.classes):
                raise ValueError("it needs classes, each named once")
            if unknown := by_class.keys() - set(plan.classes):
                raise ValueError(f"decoding names {min(unknown)!r}, which is not among the classes")
            decoding = {key: changed(plan.recipe.decoding, by_class[key], f"decoding.{key}.") for key in by_class}
            return dataclasses.replace(plan, decoding=decoding)

    def is_calibration_pending(self) -> bool:
        """Whether training has started since the stored decoding was chosen."""
        return bool(self._read_calibration()["is_pending"])

    def _read_calibration(self) -> dict[str, Any]:
        with self.reading(PLAN) as path:
            stored = json.loads(path.read_bytes()).get(_CALIBRATION, {}) if self.has(PLAN) else {}
            calibration: dict[str, Any] = {"is_pending": False, "decoding": {}} | checked(stored, dict, _CALIBRATION)
            for label, choice in checked(calibration["decoding"], dict, f"{_CALIBRATION}.decoding").items():
                checked(choice, dict, f"{_CALIBRATION}.decoding.{label}")
            return calibration

    def write_ensemble(self, members: Sequence[State]) -> None:
        self.write_tensors(MODEL, joined(dict(enumerate(members))), {"members": len(members)})

    def read_ensemble(self, plan: Plan) -> list[Detector]:
        tensors, notes = self.read_tensors(MODEL)
        with self.reading(MODEL), torch.random.fork_rng(devices=[]):  # Loading leaves the caller's generator alone.
            ensemble = [plan.new_detector().eval() for _ in range(notes["members"])]
            for number, detector in enumerate(ensemble):
                try:
                    detector.load_state_dict(part(tensors, number))
                except RuntimeError as error:
                    raise ValueError(f"it does not fit the system, classes and recipe in {PLAN}") from error
        return ensemble

    def write_tensors(self, name: str, tensors: State, notes: Mapping[str, Any]) -> None:
        tensors, text = copied(tensors), json.dumps(notes)
        metadata = {"notes": text, "checksum": _checksum(tensors, text)}
        write_atomically(self.folder / name, safetensors.torch.save(tensors, metadata))

    def read_tensors(self, name: str) -> tuple[State, dict[str, Any]]:
        """The tensors, and the notes that were stored beside them."""
        with self.reading(name) as path:
            content = path.read_bytes()  # Once, since a training may replace the file at any time.
            tensors = safetensors.torch.load(content)
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
            if metadata["checksum"] != _checksum(tensors, metadata["notes"]):
                raise ValueError("its checksum does not match")
            return tensors, json.loads(metadata["notes"])

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """The path of one of the run's files. Whatever goes wrong in using it is reported as damage to that file."""
        path = self.folder / name
        advice = "; train --resume makes it again" if name == MODEL and self.has(CHECKPOINT) else ""
        try:
            yield path
        except (FileNotFoundError, NotADirectoryError) as error:
            raise InputError(f"{self.folder} is no trained run: it has no {name}{advice}") from error
        except (ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is damaged: {' '.join(str(error).split())[:200]}{advice}") from error


def copied(state: State) -> State:
    """A state that training no longer changes, and whose tensors share no memory, as cuDNN's GRU weights do."""
    return {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in state.items()}


def joined(states: Mapping[Any, State]) -> State:
    return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}


def part(state: State, name: object) -> State:
    """One of the states that were `joined`."""
    return {key.removeprefix(f"{name}."): tensor for key, tensor in state.items() if key.startswith(f"{name}.")}


def _check_complete(fields: dict[str, Any], expected: dict[str, Any], prefix: str = "") -> None:
    """A default must not stand in for a setting that the weights were trained with."""
    for key, value in expected.items():
        if key not in fields:
            raise ValueError(f"{prefix}{key} is missing")
        if isinstance(value, dict):
            _check_complete(checked(fields[key], dict, prefix + key), value, f"{prefix}{key}.")


def _checksum(tensors: State, notes: str) -> str:
    checksum = zlib.crc32(notes.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(key.encode() + tensors[key].numpy().tobytes(), checksum)
    return f"{checksum:08x}"
