import torch
import torch.nn.functional as F

from lobcod_ops import reference


@torch.no_grad()
def measured_norm(atoms, stride):
    """By a long power iteration on a signal, which shares nothing with the modules' estimate."""
    convolve = F.conv1d if atoms.dim() == 3 else F.conv2d
    x = torch.randn(1, atoms.shape[1], *[max(400 if atoms.dim() == 3 else 48, 12 * k) for k in atoms.shape[2:]])
    for _ in range(150):
        code = convolve(x / x.norm(), atoms, stride=stride)
        x = reference.synthesize(code, atoms, x.shape[2:], stride=stride)
    return code.norm().item()
