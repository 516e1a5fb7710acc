"""The index of compiled Triton kernels. This needs no GPU."""

from unittest import mock

import pytest

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from lobcod_ops.backends.triton.binary_cache import load_or_compile  # noqa: E402


def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def build_kernel(value=1, capability=80, warps=1):
    kernel = triton.JITFunction(fill)  # `triton.jit` would pass it to the interpreter.
    source = ASTSource(kernel, {"out": "*i32", "VALUE": "constexpr"}, {"VALUE": value})
    return load_or_compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps, "enable_fp_fusion": True})


@pytest.fixture
def compile_spy(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with mock.patch.object(triton, "compile", wraps=triton.compile) as spy:
        yield spy


def test_cached_binary_loads_without_the_compiler(compile_spy):
    assert build_kernel().kernel == build_kernel().kernel
    assert compile_spy.call_count == 1


def test_key_covers_constants_target_and_options(compile_spy):
    binaries = [build_kernel(), build_kernel(value=2), build_kernel(capability=90), build_kernel(warps=2)]
    assert len({binary.kernel for binary in binaries}) == 4


def test_deleted_binary_is_compiled_again(compile_spy, tmp_path):
    expected = build_kernel().kernel
    for path in [*tmp_path.glob("*/fill.cubin"), *tmp_path.glob("*/fill.json")]:
        path.unlink()
    assert build_kernel().kernel == expected
    assert compile_spy.call_count == 2
