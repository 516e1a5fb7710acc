"""How calls behave on a GPU: streams, graphs, waits, and the replay of repeated passes."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lobcod_ops
from equivalence import relative_error
from lobcod_ops import replay

pytestmark = pytest.mark.gpu

SHAPES = [(4, 1, 20, 24), (16, 1, 4, 4), (24, 16, 3, 3), (16,), (24,)]


def draw(seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    return [(0.1 * torch.randn(shape, device="cuda", generator=generator)).requires_grad_() for shape in SHAPES]


def network(x, first, second, first_threshold, second_threshold, step_size=0.5, beta=0.5, backend="auto"):
    weights, thresholds = [first, second], [0.1 * first_threshold, 0.1 * second_threshold]
    return lobcod_ops.ml_lobcod(
        x, weights, thresholds, step_size, strides=[2, 1], paddings=1, iterations=3, beta=beta, backend=backend
    )[-1]


def train(tensors, run=network, **options):
    code = run(*tensors, **options)
    return [code.detach(), *torch.autograd.grad(code.square().sum(), tensors)]


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert torch.equal(a, b)


def graph_count():
    return sum(len(shelf.graphs) for shelf in replay._shelves.values())


def warm_up(**options):
    for _ in range(4):
        train(draw(0), **options)
        torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def no_graphs_yet(monkeypatch):
    monkeypatch.setattr(replay, "_shelves", {})


@pytest.fixture
def alone(monkeypatch):
    """The test runner's threads would otherwise rule out a capture, and so might other processes on the GPU."""
    judge = replay._Watch.is_launch_bound
    monkeypatch.setattr(replay._Watch, "is_launch_bound", lambda watch: judge(watch) or watch.verdict is not None)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()])


@pytest.fixture
def unreplayed(monkeypatch):
    def run(tensors, **options):
        with monkeypatch.context() as patch:
            patch.setattr(replay, "_shelves", {})
            return train(tensors, backend="triton", **options)

    return run


def test_a_replayed_pass_gives_the_same_bits_in_fresh_tensors(alone, unreplayed):
    warm_up(backend="triton")
    assert graph_count() == 2
    first, second = draw(1), draw(2)
    codes = [network(*tensors, backend="triton") for tensors in (first, second)]  # Two forwards before a backward.
    for tensors, code in zip((first, second), codes, strict=True):
        assert_same([code, *torch.autograd.grad(code.square().sum(), tensors)], unreplayed(tensors))


@pytest.mark.parametrize("change", [{"step_size": 0.25}, {"beta": 0.75}])
def test_a_replay_never_uses_stale_numbers(change, alone, unreplayed):
    warm_up(backend="triton")
    assert_same(train(draw(1), backend="triton", **change), unreplayed(draw(1), **change))


def test_a_replay_follows_the_precision_setting(alone, unreplayed, monkeypatch):
    warm_up(backend="triton")
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    assert_same(train(draw(1), backend="triton"), unreplayed(draw(1)))


@pytest.mark.parametrize("megabytes", [0, 1])
def test_graphs_stay_within_their_memory(megabytes, alone, unreplayed, monkeypatch):
    monkeypatch.setenv("LOBCOD_GRAPH_MB", str(megabytes))
    for beta in (0.1, 0.2, 0.3, 0.4):
        warm_up(beta=beta, backend="triton")
        assert_same(train(draw(1), backend="triton", beta=beta), unreplayed(draw(1), beta=beta))
    (shelf,) = replay._shelves.values()
    assert bool(shelf.graphs) == bool(megabytes)
    assert shelf.bytes <= megabytes << 20


def test_training_can_follow_inference(alone, unreplayed):
    tensors = draw(1)
    for _ in range(4):
        with torch.inference_mode():
            code = network(*tensors, backend="triton")
        torch.cuda.synchronize()
    warm_up(backend="triton")
    assert graph_count() == 3
    assert_same([code, *train(tensors, backend="triton")[1:]], unreplayed(tensors))


def test_nothing_is_captured_beside_an_unknown_thread():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        warm_up()
    finally:
        done.set()
    assert graph_count() == 0


def test_a_warm_call_never_waits_for_the_gpu(alone):
    tensors = draw(0)
    train(tensors)
    for _ in range(5):  # Through the capture and on to replays.
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            train(tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert graph_count() == 2


def test_a_call_runs_on_the_current_stream(alone, unreplayed):
    expected, source = unreplayed(draw(1)), draw(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            tensors = draw(0)
            torch.cuda._sleep(50_000_000)  # A kernel on any other stream would read the values from before the copy.
            with torch.no_grad():
                torch._foreach_copy_(tensors, source)
            assert_same(train(tensors, backend="triton"), expected)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_training_step_can_be_captured(backend):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        tensors = draw(0)
        train(tensors, backend=backend)
        with torch.cuda.graph(graph, stream=stream):
            results = train(tensors, backend=backend)
        with torch.no_grad():
            torch._foreach_copy_(tensors, draw(1))
        graph.replay()
        for found, expected in zip(results, train(draw(1), backend=backend), strict=True):
            assert relative_error(found, expected.cpu().double()) < 1e-5


def test_auto_says_why_and_is_fixed_in_deterministic_mode(monkeypatch):
    x, weight = torch.randn(4, 16, 10, 12, device="cuda"), torch.randn(24, 16, 3, 3, device="cuda")
    before = torch.cuda.get_rng_state()
    assert "won a race" in lobcod_ops.which_backend(x, weight, padding=1).reason
    assert torch.equal(torch.cuda.get_rng_state(), before)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    name, reason = lobcod_ops.which_backend(x, weight, padding=1)
    assert name == "triton"
    assert "fixed order" in reason


@pytest.mark.parametrize(
    "wrap",
    [
        lambda run: torch.compile(run, fullgraph=True, mode="reduce-overhead"),
        lambda run: lambda *tensors: checkpoint(run, *tensors, use_reentrant=False),
    ],
    ids=["compiled", "checkpointed"],
)
def test_wrapped_calls_agree(wrap, alone):
    run = wrap(network)
    for seed in range(5):
        for found, expected in zip(train(draw(seed), run), train(draw(seed)), strict=True):
            assert relative_error(found, expected.cpu().double()) < 1e-4


def test_autocast_follows_conv2d():
    tensors = draw(0)
    with torch.autocast("cuda", torch.bfloat16):
        code, *grads = train(tensors)
    assert code.dtype == torch.bfloat16
    assert {grad.dtype for grad in grads} == {torch.float32}
    assert relative_error(code, train(tensors)[0].cpu().double()) < 2e-2


def test_a_code_past_32_bit_offsets_is_right_or_refused():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GB on the GPU")
    x, weight = torch.randn(33, 1, 1024, 1024, device="cuda"), torch.randn(64, 1, 1, 1, device="cuda")
    with pytest.raises(RuntimeError, match="32-bit"):
        lobcod_ops.step(x, None, weight, 0.1, backend="triton")
    expected = lobcod_ops.reference.step(x[-1:].cpu().double(), None, weight.cpu().double(), 0.1)
    assert relative_error(lobcod_ops.step(x, None, weight, 0.1)[-1:], expected) < 2e-3
    torch.cuda.empty_cache()
