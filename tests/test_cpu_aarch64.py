"""The CPU kernels built for aarch64 with NEON, and run under Debian's g++-aarch64-linux-gnu and qemu-user."""

import os
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[1] / "csrc" / "cpu"
SOURCES = ("check/main", "geometry", "memory", "portable", "threads", "transform")


@pytest.mark.skipif(not os.environ.get("LOBCOD_TEST_AARCH64"), reason="compiles for long; set LOBCOD_TEST_AARCH64=1")
def test_the_portable_build_on_aarch64(tmp_path):
    program = tmp_path / "check"
    flags = ["-std=c++17", "-O3", "-fopenmp", "-ffp-contract=fast", "-static"]
    sources = [CSRC / f"{name}.cpp" for name in SOURCES]
    subprocess.run(["aarch64-linux-gnu-g++", *flags, *sources, "-o", program], check=True)
    result = subprocess.run(["qemu-aarch64", program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
