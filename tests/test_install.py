"""What a user gets from an install that is missing something."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from equivalence import require

ROOT = Path(__file__).parents[1]

USE_TWICE = """
import sys, warnings, torch, lobcod_ops
warnings.simplefilter("always")
x, weight = torch.randn(2, 1, 9, 9), torch.randn(4, 1, 3, 3)
for stride in 1, 2:
    expected = lobcod_ops.reference.encode(x, weight, 0.1, 0.01, iterations=2, stride=stride)
    torch.testing.assert_close(lobcod_ops.encode(x, weight, 0.1, 0.01, iterations=2, stride=stride), expected)
print(lobcod_ops.__file__, lobcod_ops.which_backend(x, weight).name)
"""


def python(*arguments, cwd=ROOT, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LOBCOD_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)


@pytest.fixture
def source(tmp_path):
    for name in ("csrc", "lobcod_ops"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "*.unbuilt"))
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_without_a_compiler_the_reference_serves_and_warns_once(source):
    build = python("setup.py", "build_ext", "--inplace", cwd=source, CXX="no-such-compiler", LOBCOD_SKIP="cuda")
    assert build.returncode == 0, build.stderr
    use = python("-c", USE_TWICE, cwd=source)
    assert use.stdout.split() == [str(source / "lobcod_ops" / "__init__.py"), "reference"], use.stderr
    (warning,) = [line for line in use.stderr.splitlines() if "UserWarning" in line]
    assert "no-such-compiler" in warning


def test_a_required_back_end_that_does_not_build_fails_the_install(source):
    build = python("setup.py", "build_ext", cwd=source, CXX="no-such-compiler", LOBCOD_REQUIRE="cpu")
    assert build.returncode != 0
    assert "no-such-compiler" in build.stderr


@pytest.mark.parametrize(("required", "outcome"), [("cpu", pytest.skip), ("cpu,cuda", pytest.fail)])
def test_ci_fails_without_the_cuda_extension_only_where_it_is_required(monkeypatch, required, outcome):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("LOBCOD_REQUIRE", required)
    monkeypatch.setattr("lobcod_ops.backends._load", lambda name: "nvcc was not found")
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        require("cuda")
    assert raised.type is outcome.Exception


def test_with_the_kernels_nothing_is_warned():
    require("cpu")
    use = python("-c", USE_TWICE)
    assert use.stdout.endswith(" cpu\n"), use.stderr
    assert "lobcod_ops" not in use.stderr


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_detect_starts_without_matplotlib():
    loaded = python("-c", "import sys, sed.commands.detect; print(*sys.modules)")
    assert {"sed.interface", "matplotlib"} & set(loaded.stdout.split()) == {"sed.interface"}, loaded.stderr


def test_the_library_imports_nothing_that_only_sed_or_a_gpu_needs():
    loaded = python("-c", "import sys, torch; had = {*sys.modules}; import lobcod_ops; print(*{*sys.modules} - had)")
    packages = {name.partition(".")[0] for name in loaded.stdout.split()}
    assert packages - sys.stdlib_module_names - {"torch"} == {"lobcod_ops"}, loaded.stderr
