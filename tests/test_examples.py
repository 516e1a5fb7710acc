"""The ported networks of examples/ give the numbers of their originals, and the code of the guides runs."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from equivalence import relative_error
from examples import cdlnet, conv_lista, cscnet, fista_autoencoder
from examples.twins import train_twins

ROOT = Path(__file__).parents[1]
IMAGES = ROOT.parent / "shared" / "data" / "images"
needs_deepinv = pytest.mark.skipif(not importlib.util.find_spec("deepinv"), reason="needs deepinv")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@torch.no_grad()
def test_cscnet_with_thresholds_of_both_signs():
    net, noisy = cscnet.CSCNet(), torch.rand(1, 1, 24, 29)
    net.threshold.normal_(std=0.01)
    net.synthesis.weight.copy_(net.analysis.weight.mul_(0.5))
    assert relative_error(cscnet.denoise(cscnet.port(net).reconstruct, noisy), cscnet.denoise(net, noisy)) < 1e-5


@pytest.mark.skipif(not IMAGES.exists(), reason="needs the published weights and Set12")
def test_the_published_cscnet_denoises_as_in_pytorch():
    net = cscnet.load(IMAGES / "cscnet_sigma25.npz")
    image = torch.from_numpy(np.load(IMAGES / "set12.npz")["01"][40:120, 90:160])
    plain, ported = (cscnet.psnr(network, image, 0) for network in (net, cscnet.port(net).reconstruct))
    assert ported == pytest.approx(plain, abs=0.005)
    assert ported > 26  # The noise alone gives 20.2 dB.


@needs_deepinv
@pytest.mark.parametrize(("channels", "kernel_size", "stride"), [(3, 3, 2), (1, 5, 1), (1, 7, 3)])
def test_conv_lista_gives_the_outputs_and_gradients_of_deepinv(channels, kernel_size, stride):
    options = {"kernel_size": kernel_size, "stride": stride, "num_filters": 24, "num_iter": 4}
    model = conv_lista.conv_lista(in_channels=channels, out_channels=channels, **options)
    ported, y = conv_lista.PortedConvLista(model), torch.rand(2, channels, 14, 17)
    layer = ported.layer

    def results(network, parameters):
        output = network(y)
        return output, *torch.autograd.grad(output.sin().sum(), parameters)

    ours = results(ported, [layer.weight, layer.synthesis, layer.decoder, layer.threshold])
    for found, expected in zip(ours, results(model, list(model.parameters())), strict=True):
        assert expected.any()
        assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("build", "port", "batch"),
    [
        (lambda: cdlnet.CDLNet(4, 16), cdlnet.PortedCDLNet, lambda: cdlnet.noisy_images(3, 24)),
        (
            lambda: fista_autoencoder.FistaAutoencoder(6, 16),
            fista_autoencoder.PortedFistaAutoencoder,
            lambda: fista_autoencoder.noisy_recordings(3, 400),
        ),
    ],
    ids=["cdlnet", "fista_autoencoder"],
)
def test_a_port_trains_like_its_twin(build, port, batch):
    plain = build()
    losses = torch.tensor(list(train_twins(plain, port(plain), [batch()] * 25, 1e-3)))
    assert_close(losses[:, 1], losses[:, 0], rtol=1e-3, atol=0)
    assert losses[-1, 1] < 0.8 * losses[0, 1]


@pytest.mark.parametrize("page", ["modules.md", "porting.md"])
def test_the_code_of_a_guide_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert blocks
    exec("\n".join(blocks), {"__name__": page})
