"""The cases of the equivalence suite, as data.

They are small, since Triton's interpreter is slow, and they share few geometries, since a GPU compiles each.
"""

import random
from dataclasses import dataclass, replace

from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Layer:
    atoms: int
    kernel: tuple
    stride: int | tuple = 1
    padding: int | tuple = 0

    def code_size(self, size):
        stride, padding = ((n,) * len(size) if isinstance(n, int) else n for n in (self.stride, self.padding))
        return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in zip(size, self.kernel, stride, padding, strict=True))


@dataclass(frozen=True)
class Case:
    name: str
    signal: tuple
    layers: tuple
    function: str = "step"
    shrink: str = "soft"
    threshold: str = "atom"
    """One of `THRESHOLDS`."""
    level: float = 0.6
    """The mean threshold, in units of the spread of what it shrinks."""
    negative: bool = False
    """Whether about half of the thresholds are below zero, or the only one is."""
    silent: bool = False
    """Whether the signal and the code are zero over the later half of their last axis."""
    density: float = 0.3
    """The non-zero share of a given code."""
    without: str | None = None
    """Leaves out "x" or "code"."""
    sized: bool = True
    """Whether `size` is given where there is no `x`."""
    synthesis: bool = False
    mask: str | None = None
    base: str | None = None
    iterations: int = 2
    momentum: bool = False
    beta: float = 0.5
    layout: str = "contiguous"
    """How every tensor lies in memory, incoming gradients too: one of `LAYOUTS`."""
    expanded_grad: bool = False
    needs: tuple | None = None
    """The arguments that need a gradient, by default all."""
    used: tuple | None = None
    """The indices of the results that get a gradient, by default all."""

    def __str__(self):
        return self.name

    def but(self, label, **changes):
        return replace(self, name=f"{self.name}-{label}", **changes)

    @property
    def is_thin(self):
        return max([self.signal[1], *(layer.atoms for layer in self.layers[:-1])]) <= 4


SHRINKS = ("soft", "relu", "soft_split", "none")
THRESHOLDS = ("number", "scalar", "single", "atom", "atom_broadcast", "sample", "sample_atom", "position", "full")
MASKS = ("full", "pixel", "last_axis", "scalar", "boolean")
BASES = ("full", "atom_broadcast")
LAYOUTS = ("contiguous", "channels_last", "offset", "sliced", "reversed", "expanded")


def single(name, signal, *layer):
    return Case(name, signal, (Layer(*layer),))


THIN = single("thin", (2, 1, 11, 13), 19, (3, 4), 2, (1, 2))
WIDE = single("wide", (2, 18, 6, 9), 20, (3, 3), 1, 1)
LINE = single("line", (2, 2, 37), 9, (5,), 2, 2)

GEOMETRIES = [
    THIN,
    WIDE,
    LINE,
    single("one_atom", (2, 1, 7, 9), 1, (3, 3), 1, 1),
    single("one_needle", (1, 2, 3, 3), 5, (3, 3)),
    single("thin_67_atoms", (1, 1, 13, 11), 67, (5, 5), 1, 2),
    single("thin_colour", (3, 3, 12, 10), 32, (4, 4), 2, 1),
    single("thin_four_channels", (1, 4, 9, 14), 17, (2, 5), (1, 3), (0, 1)),
    single("thin_many_tiles", (1, 1, 37, 75), 16, (4, 8), 2, (0, 3)),
    single("thin_large_kernel", (2, 1, 29, 36), 35, (11, 11), 8),
    single("thin_stride_above_kernel", (2, 3, 12, 15), 7, (2, 3), (3, 4)),
    single("thin_padding_above_kernel", (2, 2, 5, 4), 6, (2, 3), (1, 2), (3, 5)),
    single("thin_1x1", (2, 3, 5, 7), 33, (1, 1)),
    single("thin_kernel_above_input", (2, 1, 2, 3), 8, (5, 6), 1, (2, 3)),
    single("wide_long_kernel", (1, 16, 7, 45), 64, (3, 12), 2, (0, 5)),
    single("wide_4x4", (3, 32, 8, 10), 48, (4, 4), 2, 1),
    single("wide_67_channels", (1, 67, 5, 6), 67, (2, 3), (2, 1), (1, 0)),
    single("wide_few_atoms", (2, 33, 7, 5), 3, (3, 2)),
    single("wide_stride_above_kernel", (2, 9, 9, 12), 16, (1, 2), (2, 3)),
    single("wide_padding_above_kernel", (1, 5, 4, 6), 11, (3, 2), 2, (4, 3)),
    single("wide_1x1", (2, 40, 3, 11), 24, (1, 1)),
    single("wide_kernel_covers_input", (5, 16, 4, 4), 65, (4, 4)),
    single("line_long_kernel", (1, 1, 301), 24, (33,), 4, 16),
    single("line_wide", (2, 24, 41), 40, (7,), 1, 3),
]

# Their first layers are those above, and a stack of few atoms stays thin.
STACK = Case("stack", THIN.signal, (*THIN.layers, Layer(18, (2, 3), (1, 2), (0, 1)), *WIDE.layers), "ml_lobcod", "relu")
THIN_STACK = Case("thin_stack", (2, 1, 9, 21), (Layer(1, (3, 3), 1, 1), *THIN.layers), "ml_lobcod", "relu")
LINE_STACK = Case("line_stack", (2, 1, 150), (Layer(24, (33,), 4, 16), Layer(40, (7,), 1, 3)), "ml_lobcod", "relu")


def step_options(case):
    yield from (case.but(shrink, shrink=shrink) for shrink in SHRINKS[1:])
    for shrink in SHRINKS[:3]:
        yield case.but(f"negative_{shrink}", shrink=shrink, negative=True, silent=True)
    yield case.but("no_code", without="code")
    yield case.but("no_code_masked", without="code", mask="pixel", base="full")
    yield case.but("no_x", without="x")
    yield case.but("no_x_no_size", without="x", sized=False, synthesis=True)
    yield case.but("everything", synthesis=True, mask="full", base="full", threshold="full", shrink="soft_split")
    yield case.but("sparse", density=0.03, level=2.0)
    yield case.but("dense", density=1.0, level=0.02)
    yield case.but("zero_code", density=0.0)
    yield case.but("expanded_grad", expanded_grad=True)
    yield case.but("synthesize", function="synthesize")
    yield case.but("synthesize_no_size", function="synthesize", sized=False, expanded_grad=True)
    yield case.but("encode", function="encode")
    yield case.but("encode_untied_masked", function="encode", synthesis=True, mask="pixel", shrink="relu")
    yield case.but("encode_linear", function="encode", shrink="none", layout="channels_last")
    yield case.but("fista", function="encode", momentum=True, iterations=3, threshold="sample_atom")
    yield case.but("fista_inference", function="encode", momentum=True, iterations=3, needs=())
    yield case.but("encode_negative", function="encode", negative=True, silent=True, iterations=1)


def broadcasts_and_layouts(case):
    yield from (case.but(f"threshold_{kind}", threshold=kind) for kind in THRESHOLDS if kind != case.threshold)
    for kind in ("number", "position"):
        yield case.but(f"negative_{kind}", threshold=kind, shrink="soft_split", negative=True, silent=True)
    yield from (case.but(f"mask_{kind}", mask=kind) for kind in MASKS)
    yield from (case.but(f"base_{kind}", base=kind) for kind in BASES)
    for layout in LAYOUTS[1:]:
        yield case.but(f"layout_{layout}", layout=layout, synthesis=True, mask="full", base="full", threshold="full")
    yield case.but("layout_offset_plain", layout="offset")
    yield case.but("layout_sliced_plain", layout="sliced")


def gradient_subsets(case):
    yield case.but("inference", needs=())
    yield from (case.but(f"only_{name}", needs=(name,)) for name in ("x", "code", "weight", "threshold", "step_size"))
    full = replace(case, synthesis=True, mask="full", base="full")
    yield from (full.but(f"only_{name}", needs=(name,)) for name in ("synthesis", "mask", "base"))
    yield case.but("encode_inference", function="encode", needs=())
    yield case.but("encode_parameters", function="encode", needs=("weight", "threshold", "step_size"))


def stack_options(case):
    yield case
    yield case.but("training", needs=("weights", "thresholds", "step_sizes"), used=(-1,))
    yield case.but("inference", needs=())
    yield case.but("start_only", iterations=0, beta=0.0)
    yield case.but("blend_only", iterations=0, beta=1.0)
    yield case.but("unblended_soft", beta=0.0, shrink="soft", threshold="number", iterations=1)
    yield case.but("negative_split", shrink="soft_split", negative=True, silent=True, iterations=1)
    yield case.but("linear", shrink="none", iterations=1, used=(0,))
    yield case.but("last_layer", needs=(f"weights[{len(case.layers) - 1}]",), iterations=1, threshold="sample_atom")


CASES = [
    *GEOMETRIES,
    *(case.but("negative", negative=True, silent=True) for case in GEOMETRIES[3:]),
    *(option for case in (THIN, WIDE) for option in step_options(case)),
    *(option for case in (THIN, WIDE) for option in broadcasts_and_layouts(case)),
    *(option for case in (THIN, WIDE) for option in gradient_subsets(case)),
    LINE.but("everything", synthesis=True, mask="last_axis", base="full", threshold="sample_atom", layout="sliced"),
    LINE.but("no_x_no_size", without="x", sized=False),
    LINE.but("synthesize", function="synthesize"),
    LINE.but("encode", function="encode", threshold="full"),
    LINE.but("encode_start_only", function="encode", iterations=0),
    *stack_options(STACK),
    THIN_STACK,
    THIN_STACK.but("training", needs=("weights", "thresholds", "step_sizes"), used=(-1,), shrink="soft"),
    LINE_STACK,
]

LOW_PRECISION_CASES = [
    *(case for case in GEOMETRIES if case.name in ("thin", "wide", "line", "thin_colour", "wide_long_kernel")),
    *(case for case in CASES if case.name.endswith(("-everything", "-negative_soft", "-synthesize"))),
    THIN.but("encode", function="encode"),
    STACK,
]

# Several samples in one tile, and several tiles or threads on one sum.
BATCHED_CASES = [
    replace(THIN, signal=(5, 1, 23, 29)),
    replace(WIDE, signal=(5, 18, 9, 11)),
    replace(WIDE, signal=(3, 18, 9, 11)).but("sparse_relu", density=0.05, level=1.5, shrink="relu"),
    replace(LINE, signal=(3, 2, 201)).but("split", shrink="soft_split"),
    replace(THIN, signal=(3, *THIN.signal[1:])).but("encode", function="encode"),
    replace(THIN, signal=(7, 1, 5, 6)).but("thresholds_by_sample", function="encode", threshold="sample_atom"),
    replace(STACK, signal=(3, *STACK.signal[1:]), iterations=1),
]


def workload_layers():
    """One step of each layer of each workload, at full size."""
    for name, workload in WORKLOADS.items():
        signal = workload.signal
        for index, (*shape, density) in enumerate(workload.layers):
            layer = Layer(*shape)
            level = 1.6 if workload.shrink == "soft" else 0.8
            yield Case(f"{name}_{index}", signal, (layer,), shrink=workload.shrink, density=density, level=level)
            signal = (signal[0], layer.atoms, *layer.code_size(signal[2:]))


FULL_SIZE_CASES = list(workload_layers())


def random_case(seed):
    draw = random.Random(seed)
    function = draw.choice(["step"] * 5 + ["synthesize", "encode", "ml_lobcod"])
    axes = draw.choice([1, 2, 2, 2])
    # A chain stays small, so that some draw keeps all of its steps clear of kinks.
    longest = (90 if axes == 1 else 30) // (3 if function in ("encode", "ml_lobcod") else 1)
    channels = draw.choice([1, 1, 2, 3, 4, draw.randint(5, 16), draw.randint(17, 67), 64])
    signal = (draw.randint(1, 3), channels, *(draw.randint(1, longest) for _ in range(axes)))

    layers, size = [], signal[2:]
    for _ in range(draw.randint(1, 3) if function == "ml_lobcod" else 1):
        padding = tuple(draw.choice([0, 0, 1, 2, 3, 5]) for _ in size)
        widest = draw.choice([3, 5, 12])
        kernel = tuple(draw.randint(1, min(widest, n + 2 * p)) for n, p in zip(size, padding, strict=True))
        stride = tuple(draw.choice([1, 1, 2, 2, 3, 5]) for _ in size)
        layers.append(Layer(draw.choice([draw.randint(1, 67), draw.randint(1, 67), 16, 64]), kernel, stride, padding))
        size = layers[-1].code_size(size)

    has_options = function in ("step", "encode")
    return Case(
        f"random_{seed}",
        signal,
        tuple(layers),
        function,
        shrink=draw.choice(SHRINKS),
        threshold=draw.choice(("atom",) * 6 + THRESHOLDS),
        level=draw.choice([0.05, 0.6, 0.6, 1.5]),
        negative=draw.random() < 0.3,
        silent=draw.random() < 0.3,
        density=draw.choice([0.03, 0.1, 0.3, 0.6, 1.0]),
        without=draw.choice([None] * 4 + ["x", "code"]) if function == "step" else None,
        synthesis=has_options and draw.random() < 0.3,
        mask=draw.choice(MASKS) if has_options and draw.random() < 0.3 else None,
        base=draw.choice(BASES) if function == "step" and draw.random() < 0.3 else None,
        iterations=draw.randint(0, 2),
        beta=draw.choice([0.0, 0.3, 1.0]),
        layout=draw.choice(LAYOUTS),
    )


RANDOM_CASES = [random_case(seed) for seed in range(400)]
