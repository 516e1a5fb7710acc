"""The baseline on a GPU: FISTA with gradient restart in plain PyTorch, replayed from a CUDA graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders import graphed
from benchmarks.sporco_comparison.cases import Case

ITERATIONS_PER_GRAPH = 5


class PytorchFista:
    """Construction finds the Lipschitz constant and captures the graph, so neither is timed."""

    def __init__(self, case: Case, memory_format: torch.memory_format) -> None:
        self.x, self.weight = (
            (tensor if tensor.dim() == 4 else tensor[:, :, None]).clone(memory_format=memory_format)
            for tensor in (case.x, case.weight)
        )
        # The largest eigenvalue of any frequency's Gram matrix, which bounds that of the convolution.
        spectra = torch.fft.rfft2(self.weight, s=[8 * n for n in self.weight.shape[2:]]).flatten(2).permute(2, 1, 0)
        self.step_size = 1 / float(torch.linalg.eigvalsh((spectra @ spectra.mH).cpu()).max())
        self.threshold, self.is_1d = self.step_size * case.lam, case.x.dim() == 3
        self.code = torch.zeros_like(F.conv2d(self.x, self.weight))
        self.extrapolated, self.t = torch.zeros_like(self.code), self.x.new_ones(len(self.x), 1, 1, 1)
        self._iterate()
        self.advance = graphed(self._iterate) if self.x.is_cuda else self._iterate

    def run(self, iterations: int) -> Tensor:
        self.code.zero_(), self.extrapolated.zero_(), self.t.fill_(1)
        return self.resume(iterations)

    def resume(self, iterations: int) -> Tensor:
        for _ in range(iterations // ITERATIONS_PER_GRAPH):
            self.advance()
        return self.code[:, :, 0] if self.is_1d else self.code

    def _iterate(self) -> list[Tensor]:
        code, extrapolated, t = self.code, self.extrapolated, self.t
        for _ in range(ITERATIONS_PER_GRAPH):
            residual = self.x - F.conv_transpose2d(extrapolated, self.weight)
            correlation = F.conv2d(residual, self.weight)
            new_code = F.softshrink(torch.add(extrapolated, correlation, alpha=self.step_size), self.threshold)
            move = new_code - code
            t = torch.where(((extrapolated - new_code) * move).sum((1, 2, 3), keepdim=True) > 0, 1, t)
            next_t = (1 + (1 + 4 * t * t).sqrt()) / 2
            code, extrapolated, t = new_code, torch.addcmul(new_code, (t - 1) / next_t, move), next_t
        return [self.code.copy_(code), self.extrapolated.copy_(extrapolated), self.t.copy_(t)]
