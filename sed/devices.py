"""The choice of processor."""

import re

import torch

from sed.errors import InputError

CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """The device of that name, where "auto" is a GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"--device is {name!r}; expected auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device is {name}, but PyTorch finds {torch.cuda.device_count()} CUDA GPUs")
    return device
