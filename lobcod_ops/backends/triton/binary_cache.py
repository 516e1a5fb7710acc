"""An index into Triton's disk cache that a new process can read in milliseconds.

`triton.compile` first hashes Triton's own shared library, which takes a third of a second even if the binary is
cached. The key here identifies that library by its path, size and modification time.
"""

import functools
import hashlib
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.cache import get_cache_manager


def load_or_compile(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> Any:
    """Return what `triton.compile` returns for these arguments."""
    environment = sorted(libtriton.get_cache_invalidating_env_vars().items())
    key = hashlib.sha256(repr((_identify_compiler(target), source.hash(), options, environment)).encode()).hexdigest()
    cache = get_cache_manager(key)
    files = cache.get_group(source.name) or {}
    if {f"{source.name}.json", f"{source.name}.cubin"} <= files.keys() and not triton.knobs.compilation.always_compile:
        return CompiledKernel(source, files, key)
    binary = triton.compile(source, target=target, options=options)
    cache.put_group(source.name, binary.metadata_group)
    return binary


@functools.cache
def _identify_compiler(target: GPUTarget) -> tuple[object, ...]:
    status = Path(libtriton.__file__).stat()
    return triton.__version__, libtriton.__file__, status.st_size, status.st_mtime_ns, make_backend(target).hash()
