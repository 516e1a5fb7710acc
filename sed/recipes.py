"""Every setting of a detector and its training. The defaults of the classes are the `default` recipe."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from sed.errors import InputError
from sed.files import is_file
from sed.settings import Rule, Share, between, changed, checked

Length = Annotated[int, between(1, 1024)]
Size = tuple[Length, Length]  # mel × time
Padding = Annotated[int, between(0, 1024)]
BandCount = Annotated[float, between(0, 4096)]
LossWeight = Annotated[float, between(0, 10_000)]
Width = Annotated[int, between(1, 4096)]
Decibels = Annotated[float, between(0, 40)]
ProperShare = Annotated[float, Rule("at least 0 and below 1", lambda value: 0 <= value < 1)]
_LAYER_LIMIT = Rule("at most 32 layers", lambda layers: len(layers) <= 32)
LayerWidths = Annotated[tuple[Width, ...], _LAYER_LIMIT]
MAX_EPOCHS = 1_000_000_000


@dataclass(frozen=True)
class Features:
    sample_rate: Annotated[int, between(1, 768_000)] = 16_000
    window: Annotated[int, between(2, 65_536)] = 1024
    hop: Annotated[int, between(1, 65_536)] = 400
    mels: Width = 64
    frames: Annotated[int, between(2, 65_536)] = 400  # Of a clip: the window in which all audio is read.
    above_floor: bool = True  # Adds a channel: each band's level above its own noise floor.

    @property
    def frame_seconds(self) -> float:
        return self.hop / self.sample_rate


@dataclass(frozen=True)
class Encoder:
    """ML-LoBCoD-NET."""

    atoms: LayerWidths = (24, 48)
    kernels: tuple[Size, ...] = ((4, 4), (4, 4))
    strides: tuple[Size, ...] = ((2, 2), (2, 2))
    paddings: tuple[tuple[Padding, Padding], ...] = ((1, 1), (1, 1))
    iterations: Annotated[int, between(0, 1000)] = 2
    normalize: bool = True
    learn_step_size: bool = True


@dataclass(frozen=True)
class Cnn:
    """By default it narrows to the same bands, frames and width as ML-LoBCoD-NET, and costs about as much."""

    filters: LayerWidths = (16, 32, 48)
    poolings: tuple[Size, ...] = ((2, 2), (2, 2), (1, 1))
    pool: Literal["mean", "max"] = "mean"
    dropout: ProperShare = 0.0  # In each block.


@dataclass(frozen=True)
class Head:
    filters: LayerWidths = (64, 96)  # Blocks of 3×3 on the last code. Each halves the bands.
    bands: Literal["pool", "flatten"] = "pool"  # How the last code becomes one vector a frame.
    dropout: ProperShare = 0.1
    gru_units: Width = 64
    gru_layers: Annotated[int, between(1, 16)] = 2
    gru_shortcut: bool = True
    attention: Literal["classes", "time", "shared", "probability", "mean"] = "probability"


@dataclass(frozen=True)
class Augmentation:
    mix_share: Share = 0.7  # Of the clips, to which another clip and its labels are added.
    roll: bool = True
    stretch: Share = 0.3  # The largest change of pace, as its logarithm.
    mel_shift: BandCount = 4.0
    contrast: Share = 0.3  # The largest scaling of the dB above the noise floor, as its logarithm.
    equalizer_db: Decibels = 5.0
    gain_db: Decibels = 5.0
    mel_mask: BandCount = 10.0  # The most bands that sink to their noise floor.
    low_pass_share: Share = 0.1  # Of the clips, which lose their top bands, as audio of a lower sample rate does.
    noise: Annotated[float, between(0, 100)] = 0.0  # On the standardised features.


@dataclass(frozen=True)
class Training:
    epochs: Annotated[int, between(1, MAX_EPOCHS)] = 40
    weak_batch: Annotated[int, between(1, 65_536)] = 12
    unlabelled_batch: Annotated[int, between(0, 65_536)] = 4
    optimizer: Literal["muon", "adam"] = "muon"
    learning_rate: Annotated[float, Rule("more than 0 and at most 10", lambda value: 0 < value <= 10)] = 6e-3
    threshold_rate: Share = 0.1  # Of that rate. Codes are small, and a threshold that overshoots silences its atom.
    rate_schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: Annotated[float, between(0, 100)] = 0.01
    beta_ramp: Share = 0.5
    teacher_decay: ProperShare = 0.98
    teacher_dropout: bool = False
    consistency_on: Literal["labels", "probabilities", "logits"] = "labels"  # See `training.labelling`.
    frame_consistency: LossWeight = 4.0
    tag_consistency: LossWeight = 0.0  # Not with labels.
    consistency_ramp: Share = 0.15  # Labels do not fade in, but start at its end.
    audible_share: Share = 0.5  # A labelled frame has this much of its class's usual dB above the noise floor.
    validation_share: ProperShare = 0.0
    keep_best: Annotated[int, between(1, 100)] = 1  # Epochs, by validation, whose outputs are averaged.
    choose_decoding: bool = True  # For each class; see `training.calibration`.

    def __post_init__(self) -> None:
        if self.keep_best > 1 and not self.validation_share:
            raise ValueError(f"training.keep_best is {self.keep_best}, which needs a validation_share above 0")


@dataclass(frozen=True)
class Decoding:
    threshold: Share = 0.35
    tag_threshold: Share = 0.5  # A class is sought only in clips whose tag reaches this.
    edge_level: Share = 0.5  # See `decoding.edge_thresholds`. With 1, the low edge is `threshold`.
    peak_share: ProperShare = 0.5  # Beside a peak, events end where the probability falls to this share of it.
    median_seconds: Annotated[float, between(0, 3600)] = 0.25


@dataclass(frozen=True)
class Recipe:
    features: Features = Features()
    encoder: Encoder = Encoder()
    cnn: Cnn = Cnn()
    head: Head = Head()
    augmentation: Augmentation = Augmentation()
    training: Training = Training()
    decoding: Decoding = Decoding()


PAPER = Recipe(
    Features(sample_rate=44_100, window=2048, hop=512, mels=64, frames=864, above_floor=False),
    Encoder(
        atoms=(64, 64, 64),
        kernels=((4, 8), (3, 12), (3, 12)),
        strides=((2, 2), (2, 2), (2, 2)),
        paddings=((0, 3), (0, 5), (0, 5)),
        iterations=3,
        normalize=False,
        learn_step_size=False,
    ),
    Cnn(filters=(64, 64, 64), poolings=((4, 2), (4, 2), (4, 2)), pool="max"),
    Head(filters=(), bands="flatten", dropout=0.0, gru_units=64, gru_shortcut=False, attention="classes"),
    Augmentation(
        mix_share=0.0,
        roll=False,
        stretch=0.0,
        mel_shift=0.0,
        contrast=0.0,
        equalizer_db=0.0,
        gain_db=0.0,
        mel_mask=0.0,
        low_pass_share=0.0,
        noise=0.1,
    ),
    Training(
        epochs=100,
        weak_batch=4,
        unlabelled_batch=4,
        optimizer="adam",
        learning_rate=1e-3,
        threshold_rate=1.0,
        rate_schedule="constant",
        weight_decay=0.0,
        beta_ramp=0.5,
        teacher_decay=0.99,
        consistency_on="probabilities",
        frame_consistency=1.0,
        tag_consistency=1.0,
        consistency_ramp=0.5,
        validation_share=0.2,
        choose_decoding=False,
    ),
    Decoding(threshold=0.5, tag_threshold=0.0, edge_level=1.0, peak_share=0.0, median_seconds=0.45),
)
LU = Recipe(
    Features(sample_rate=22_050, window=2048, hop=365, mels=128, frames=640, above_floor=False),
    Encoder(),
    replace(PAPER.cnn, poolings=((4, 2), (4, 2), (4, 1)), dropout=0.5),
    replace(PAPER.head, attention="shared"),
    replace(PAPER.augmentation, noise=0.0),
    replace(
        PAPER.training,
        weak_batch=12,
        unlabelled_batch=12,
        teacher_dropout=True,
        consistency_on="logits",
        frame_consistency=8.0,
        tag_consistency=8.0,
        keep_best=5,
    ),
    replace(PAPER.decoding, median_seconds=0.46),  # Seven of the network's frames.
)
RECIPES = {"default": Recipe(), "paper": PAPER, "lu": LU}

_CHALLENGE_BASELINE = replace(
    PAPER,
    features=replace(PAPER.features, window=1764, hop=882, frames=500),
    cnn=replace(PAPER.cnn, poolings=((4, 1), (4, 1), (4, 1)), dropout=0.3),
    head=replace(PAPER.head, gru_layers=1, attention="mean"),
    augmentation=replace(PAPER.augmentation, noise=0.0),
    decoding=replace(PAPER.decoding, median_seconds=1.0),  # 51 frames.
)
# Without a teacher's labels, a detector is sure of only the most telling part of a sound.
_FROM_TAGS_ALONE = Recipe(decoding=Decoding(threshold=0.5, edge_level=0.25, peak_share=0.0))
# Where a recipe treats one system differently from the rest.
_FOR_SYSTEM = {
    **{("default", f"{encoder}-att"): _FROM_TAGS_ALONE for encoder in ("mrnn", "mcrnn", "crnn", "gcrnn")},
    ("default", "baseline"): replace(_FROM_TAGS_ALONE, head=Head(gru_layers=1)),
    ("paper", "baseline"): _CHALLENGE_BASELINE,
    ("paper", "gcrnn-att-mt"): replace(PAPER, training=replace(PAPER.training, weak_batch=12, unlabelled_batch=12)),
}


def load_recipe(name_or_file: str, system: str) -> Recipe:
    """A named recipe, or a TOML file of changes to the one that its key `base` names."""
    if name_or_file in RECIPES:
        return _FOR_SYSTEM.get((name_or_file, system), RECIPES[name_or_file])
    path = Path(name_or_file)
    if not is_file(path):
        raise InputError(f"the recipe {name_or_file} is neither a file nor one of: {', '.join(RECIPES)}")
    try:
        changes = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        base = checked(changes.pop("base", "default"), Literal[*RECIPES], "base")
        return changed(load_recipe(base, system), changes)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid TOML recipe: {error}") from error
