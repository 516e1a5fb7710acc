import dataclasses
import importlib.util
import os
import signal

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then hang or fail.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("equivalence")


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter spends 40% of its time on overflow checks, whose verdict it reads only in debug mode."""
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def pytest_addoption(parser):
    parser.addoption("--shard", metavar="I/N", help="run only every Nth test, from the Ith on, counting from 0")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("shard"):
        first, step = map(int, shard.split("/"))
        items[:] = items[first::step]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
