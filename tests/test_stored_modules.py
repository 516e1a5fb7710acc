"""State dicts, pickled modules and exported programs of release 0.1.0 load and reproduce their outputs."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lobcod_ops.nn
from calls import values_and_grads

STORED = Path(__file__).parent / "stored"


def read_constructor(directory):
    constructor = json.loads((directory / "constructor.json").read_text())
    return getattr(lobcod_ops.nn, constructor["class"]), constructor["arguments"]


def load_from_state_dict(directory):
    module_class, arguments = read_constructor(directory)
    module = module_class(**arguments)
    module.load_state_dict(load_file(directory / "state_dict.safetensors"), strict=True)
    return module.eval()


def load_from_pickle(directory):
    return torch.load(directory / "module.pt", weights_only=False)


def compute_outputs(module, tensors):
    if "input" not in tensors:  # A `Dictionary` has no forward.
        step_size = torch.as_tensor(module.step_size())
        return {"atoms": module.atoms(), "step_size": step_size, "threshold": module.threshold}
    options = {name: tensors[name] for name in tensors.keys() & {"noise_level"}}
    outputs = {"output": module(tensors["input"], **options)}
    if "reconstruction" in tensors:
        outputs["reconstruction"] = module.reconstruct(tensors["input"], **options)
    return outputs


@pytest.mark.parametrize("load_module", [load_from_state_dict, load_from_pickle])
@pytest.mark.parametrize("directory", sorted((STORED / "modules").iterdir()), ids=lambda path: path.name)
def test_stored_module_reproduces_its_output_and_trains(directory, load_module):
    module, tensors = load_module(directory), load_file(directory / "input_output.safetensors")
    expected = {name: tensors[name] for name in tensors.keys() - {"input", "noise_level"}}
    # The stored outputs used an estimate of the spectral norm, which an exact norm may replace.
    tolerance = 1e-3 if read_constructor(directory)[1].get("normalize", True) else 1e-5
    with torch.no_grad():
        actual = compute_outputs(module, tensors)
    torch.testing.assert_close(actual, expected, rtol=max(tolerance, 1e-4), atol=tolerance)

    sum(output.sum() for output in compute_outputs(module.train(), tensors).values()).backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("path", sorted((STORED / "exported").glob("*.pt2")), ids=lambda path: path.stem)
def test_stored_exported_program_reproduces_its_outputs_and_gradients(path):
    tensors = load_file(path.with_suffix(".safetensors"))
    inputs, expected = (
        [tensors[f"{kind}.{index}"] for index in range(sum(name.startswith(kind) for name in tensors))]
        for kind in ("input", "result")
    )
    actual = values_and_grads(torch.export.load(path).module(), [tensor.requires_grad_() for tensor in inputs])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
