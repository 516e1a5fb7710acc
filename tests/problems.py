"""Turns a case into seeded tensors, and into the float64 results that a back end must match."""

import functools
import math
import zlib
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

from cases import Case
from lobcod_ops import reference


@dataclass
class Problem:
    case: Case
    arguments: dict
    """Tensors and numbers by name. A layer's own are named like "weights[0]"."""
    output_grads: list | None = None
    expected: dict | None = None
    """The float64 results: "output 0" and so on, and each gradient under its argument's name."""
    left_out: Tensor | None = None
    """The entries of a single step's output that lie at a kink."""
    meets_kinks: bool = False
    """Whether some step inside a chain lies at a kink, which low precision cannot avoid."""

    def forward(self, module, device, dtype, **backend):
        """Call `lobcod_ops` or its reference. Returns the arguments as they were passed, and the outputs."""
        case = self.case
        given = {name: self._place(name, value, device, dtype) for name, value in self.arguments.items()}
        if case.function == "ml_lobcod":
            names = ("weights", "thresholds", "step_sizes")
            lists = [[given[f"{name}[{j}]"] for j in range(len(case.layers))] for name in names]
            return given, module.ml_lobcod(
                given["x"], *lists, strides=[layer.stride for layer in case.layers],
                paddings=[layer.padding for layer in case.layers],
                iterations=case.iterations, beta=case.beta, shrink=case.shrink, **backend,
            )  # fmt: skip
        settings = {"stride": case.layers[0].stride, "padding": case.layers[0].padding, **backend}
        if "x" not in given and case.sized:
            settings["size"] = case.signal[2:]
        if case.function == "step":
            settings |= {"shrink": case.shrink} | {name: None for name in ("x", "code") if name not in given}
        if case.function == "encode":
            settings |= {"shrink": case.shrink, "iterations": case.iterations, "momentum": case.momentum}
        return given, [getattr(module, case.function)(**given, **settings)]

    def backward(self, given, outputs, output_grads):
        """The gradient of each argument that needs one, zero where it reaches no output."""
        leaves = {name: value for name, value in given.items() if isinstance(value, Tensor) and value.requires_grad}
        used = [j for j in self.case.used or range(len(outputs)) if outputs[j].requires_grad]
        if not used:
            return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
        seeds = [arrange(output_grads[j].to(outputs[j]), self.case.layout, may_repeat=False) for j in used]
        grads = torch.autograd.grad(
            [outputs[j] for j in used],
            list(leaves.values()),
            [seed.expand_as(outputs[j]) for seed, j in zip(seeds, used, strict=True)],
            retain_graph=True,
            materialize_grads=True,
        )
        return dict(zip(leaves, grads, strict=True))

    def results(self, given, outputs):
        named = {f"output {j}": output.detach() for j, output in enumerate(outputs)}
        return named | self.backward(given, outputs, self.output_grads)

    def _place(self, name, value, device, dtype):
        if not isinstance(value, Tensor):
            return value
        placed = value.to(device, dtype if value.is_floating_point() else value.dtype, copy=True)
        placed = arrange(placed, self.case.layout, may_repeat=name in ("x", "code", "mask", "base"))
        needs = self.case.needs
        needed = needs is None or name in needs or name.partition("[")[0] in needs
        return placed.detach().requires_grad_(needed and placed.is_floating_point())


def arrange(tensor, layout, may_repeat):
    """The tensor laid out in memory as `layout` says, with NaN in any gaps."""
    if layout == "expanded" and may_repeat and tensor.dim() > 2:
        return tensor[:1].expand_as(tensor)
    if layout in ("contiguous", "expanded") or tensor.dim() == 0:
        return tensor
    axes = list(range(tensor.dim()))
    order = axes[::-1] if layout == "reversed" else [*axes[:1], *axes[2:], *axes[1:2]]
    gap = 2 if layout == "sliced" else 1
    start = 1 if layout in ("offset", "sliced") else 0  # One element in, so that nothing is aligned.
    memory = tensor.new_full((gap * tensor.numel() + 2 * start,), math.nan if tensor.is_floating_point() else 1)
    view = memory[start::gap][: tensor.numel()].view([tensor.shape[axis] for axis in order])
    return view.permute([order.index(axis) for axis in axes]).copy_(tensor)


@functools.lru_cache(maxsize=2)
def problem_for(case, dtype, margin):
    """The first fair draw of a case, in values that `dtype` holds exactly.

    Entries within `margin` of a kink are left out of a single step by giving them no gradient. Inside a chain of
    steps that is impossible, so the case is drawn again until it has none, or flagged if `margin` is too wide for that.
    """
    for attempt in range(200):
        draw = Draw(case, dtype, zlib.crc32(f"{case.name} {attempt}".encode()))
        problem = Problem(case, draw.arguments())
        given, outputs, kinks = forward_with_kinks(problem, margin)
        problem.output_grads = [draw.output_grad(output.detach()) for output in outputs]
        if case.function == "step" and not case.expanded_grad:
            problem.left_out = kinks[0]
            problem.output_grads[0].masked_fill_(kinks[0], 0)
        elif any(near.any() for near in kinks):
            if margin < 1e-3:
                continue
            problem.meets_kinks = True
        problem.expected = problem.results(given, outputs)
        if not cancels_by_chance(problem, given, outputs, draw):
            return problem
    raise AssertionError(f"no draw of {case} is clear of kinks; make it smaller")


def forward_with_kinks(problem, margin):
    """The float64 forward, and for each step the entries so near a kink that rounding may cross it."""
    kind, kinks = problem.case.shrink, []
    shrink = reference.SHRINKS[kind]

    def watched(value, threshold):
        v, t = value.detach(), torch.as_tensor(threshold, dtype=torch.float64).detach()
        distance = {
            "none": lambda: torch.full_like(v, math.inf),
            "relu": lambda: (v - t).abs(),
            "soft": lambda: (v.abs() - t.clamp(min=0)).abs(),
            "soft_split": lambda: (v.abs() - t.abs()).abs(),
        }[kind]()
        # An exact zero must stay exact, so it is never excused.
        kinks.append((distance < margin * (spread(v) + v.abs())) & (v != 0))
        return shrink(value, threshold)

    with mock.patch.dict(reference.SHRINKS, {kind: watched}):
        return *problem.forward(reference, "cpu", torch.float64), kinks


def cancels_by_chance(problem, given, outputs, draw):
    """Whether a gradient, such as that of a step size, came out so near zero that its relative error means nothing."""
    if outputs[0].numel() > 100_000:
        return False  # So many terms do not cancel; see `Draw.output_grad`.
    others = [problem.backward(given, outputs, [draw.normal(output.shape) for output in outputs]) for _ in range(3)]
    return any(4 * problem.expected[name].norm() < max(other[name].norm() for other in others) for name in others[0])


def spread(tensor):
    return tensor.square().mean().sqrt().item() or 1.0


class Draw:
    """One seeded draw of a case's tensors, in float64."""

    def __init__(self, case, dtype, seed):
        self.case, self.dtype = case, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def arguments(self):
        case = self.case
        x = self.silenced(self.normal(case.signal))
        if case.function == "ml_lobcod":
            named, signal = {"x": x}, x
            for j, layer in enumerate(case.layers):
                own, _ = self.layer(layer, signal)
                named |= {f"{name}s[{j}]": value for name, value in own.items()}
                signal = reference.step(
                    signal, None, **own, stride=layer.stride, padding=layer.padding, shrink=case.shrink
                )
        else:
            named = self.one_layer(x)
        return {name: self.rounded(value) for name, value in named.items()}

    def one_layer(self, x):
        case = self.case
        named, update = self.layer(case.layers[0], x)
        code = self.silenced(spread(update) * self.normal(update.shape) * (self.uniform(update.shape) < case.density))
        if case.function == "synthesize":
            return {"code": code, "weight": named["weight"]}
        named |= {"x": x, "code": code} if case.function == "step" else {"x": x}
        if case.synthesis:
            named["synthesis"] = spread(named["weight"]) * self.normal(named["weight"].shape)
        if case.mask:
            signal = x.shape if case.sized else self.smallest_signal(code, named["weight"])
            mask = self.uniform(broadcast_shape(case.mask, signal))
            named["mask"] = mask > 0.3 if case.mask == "boolean" else (mask + 0.5) * ((mask > 0.3) | (mask.dim() == 0))
        if case.base:
            named["base"] = spread(update) * self.normal(broadcast_shape(case.base, update.shape))
        named.pop(case.without, None)
        return named

    def smallest_signal(self, code, weight):
        layer = self.case.layers[0]
        return reference.synthesize(code, weight, stride=layer.stride, padding=layer.padding).shape

    def layer(self, layer, signal):
        """A layer's parameters, and its analysis of `signal`."""
        case, taps = self.case, math.prod(layer.kernel)
        # About the spectral norm of normal entries, so that chains neither explode nor fade.
        norm = math.sqrt(signal.shape[1] * taps) + math.sqrt(layer.atoms * taps) / 2
        weight = self.normal((layer.atoms, signal.shape[1], *layer.kernel)) / norm
        update = reference.step(signal, None, weight, 0.0, stride=layer.stride, padding=layer.padding, shrink="none")
        shape = broadcast_shape(case.threshold, update.shape)
        threshold = case.level * spread(update) * (0.5 + self.uniform(shape))
        if case.function == "ml_lobcod":
            threshold /= 2  # Blending weakens the codes, and the deepest would be all zeros.
        if case.negative:
            threshold = threshold * (torch.where(self.uniform(shape) < 0.5, -0.5, 1) if threshold.numel() > 1 else -0.5)
        step_size = 0.6 + 0.3 * self.uniform(())
        if case.threshold == "number":
            threshold, step_size = self.rounded(threshold).item(), self.rounded(step_size).item()
        return {"weight": weight, "threshold": threshold, "step_size": step_size}, update

    def output_grad(self, output):
        """Noise plus the output itself, as under a squared loss, so that sums over a whole code seldom cancel."""
        if self.case.expanded_grad:
            return self.rounded(self.normal(broadcast_shape("atom_broadcast", output.shape)))
        return self.rounded(self.normal(output.shape) + output / spread(output))

    def silenced(self, tensor):
        if self.case.silent:
            tensor[..., (tensor.shape[-1] + 1) // 2 :] = 0
        return tensor

    def rounded(self, value):
        return value.to(self.dtype).double() if isinstance(value, Tensor) and value.is_floating_point() else value

    def normal(self, shape):
        return torch.randn(shape, generator=self.generator).double()

    def uniform(self, shape):
        return torch.rand(shape, generator=self.generator).double()


def broadcast_shape(kind, full):
    batch, channels, *size = full
    ones = [1] * len(size)
    return {
        "number": (),
        "scalar": (),
        "single": (1,),
        "atom": (channels,),
        "atom_broadcast": (channels, *ones),
        "sample": (batch, 1, *ones),
        "sample_atom": (batch, channels, *ones),
        "position": (1, *size),
        "pixel": (batch, 1, *size),
        "boolean": (batch, 1, *size),
        "last_axis": (size[-1],),
        "full": tuple(full),
    }[kind]
