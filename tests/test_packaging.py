"""The wheel, the sdist and a git URL of the last commit each install outside the checkout, and run on the kernels.

The wheel is built by the commands of `[tool.cibuildwheel]`, but on this machine, so it needs this machine's glibc.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("LOBCOD_TEST_PACKAGING"), reason="slow; run make test-packaging")

ROOT = Path(__file__).parents[1]
TOOL_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

PRINT_OPENMP_RUNTIMES = """
import torch, lobcod_ops
lobcod_ops.step(torch.randn(8, 4, 96, 96), None, torch.randn(32, 4, 3, 3), 0.1, backend="cpu")
print(*{line.split()[-1] for line in open("/proc/self/maps") if "gomp" in line})
"""


def run_command(command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    options = {"cwd": cwd, "env": environment, "shell": isinstance(command, str)}
    result = subprocess.run(command, **options, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    run_command(["git", "clone", ROOT, directory], ROOT)
    return directory


@pytest.fixture(scope="module")
def settings(clone, tmp_path_factory):
    text = (clone / "pyproject.toml").read_text().replace("/opt/cuda", str(tmp_path_factory.mktemp("cuda")))
    return tomllib.loads(text)["tool"]["cibuildwheel"]


@pytest.fixture(scope="module")
def dist_directory(clone, settings):
    """Holds the sdist, and a wheel built from it."""
    run_command(settings["before-build"], clone, PATH=TOOL_PATH)
    run_command([sys.executable, "-m", "build"], clone, **settings["environment"])
    return clone / "dist"


@pytest.fixture(scope="module")
def wheel(clone, settings, dist_directory):
    (unrepaired,) = dist_directory.glob("*.whl")
    run_command(settings["repair-wheel-command"].format(dest_dir="wheelhouse", wheel=unrepaired), clone, PATH=TOOL_PATH)
    (repaired,) = clone.glob("wheelhouse/*manylinux*.whl")
    return repaired


@pytest.fixture(scope="module")
def shared_venv(tmp_path_factory):
    """One for all tests, since torch takes gigabytes."""
    directory = tmp_path_factory.mktemp("venv")
    run_command([sys.executable, "-m", "venv", directory], directory)
    return directory


@pytest.fixture
def bin_directory(shared_venv):
    run_command([shared_venv / "bin/pip", "uninstall", "--yes", "lobcod"], shared_venv)
    return shared_venv / "bin"


def assert_demo_runs_on_kernels(bin_directory, cwd):
    """`PATH` holds only the virtual environment, so there is no compiler."""
    demo = ["lobcod-sed", "demo", "--minutes", "0.05", "--device", "cpu", "--out", "demo"]
    assert "back end cpu" in run_command(demo, cwd, PATH=str(bin_directory))
    (runtime,) = run_command(["python", "-c", PRINT_OPENMP_RUNTIMES], cwd, PATH=str(bin_directory)).split()
    assert Path(runtime).match("site-packages/torch/lib/*")


def test_cibuildwheel_accepts_its_settings(clone):
    output = run_command(
        [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", "--archs", "x86_64"], clone
    )
    assert output.split() == ["cp315-manylinux_x86_64"]


def test_wheel_holds_the_package_data_and_no_bundled_library(clone, wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert set(run_command(["git", "ls-files", "lobcod_ops", "sed"], clone).split()) <= names
    assert {name.partition(".")[0] for name in names if ".so" in name} == {"lobcod_ops/_cpu", "lobcod_ops/_cuda"}


def test_wheel_holds_code_for_each_gpu_generation(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (extension,) = tmp_path.glob("lobcod_ops/_cuda.*.so")
    cuobjdump = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/cuobjdump")
    report = run_command([cuobjdump, "-res-usage", extension], tmp_path)
    for kernel in "step_kernel", "corr_kernel":
        sections = [section for section in report.split("Fatbin elf code") if kernel in section]
        assert {re.search(r"arch = sm_(\d+)", section)[1] for section in sections} == {"80", "90", "100", "120"}


def test_wheel_installs_and_runs_without_a_compiler(clone, settings, wheel, bin_directory, tmp_path):
    install = ["pip", "install", f"{wheel}[sed]", *settings["test-requires"]]
    run_command(install, tmp_path, PATH=str(bin_directory))
    assert_demo_runs_on_kernels(bin_directory, tmp_path)
    for name in settings["test-sources"]:
        (clone / name).copy_into(tmp_path)
    run_command(settings["test-command"], tmp_path, PATH=str(bin_directory), CI="true")


# These two skip the CUDA extension, which the wheel's build compiles from the sdist.
def test_sdist_installs_and_runs(dist_directory, bin_directory, tmp_path):
    (sdist,) = dist_directory.glob("*.tar.gz")
    run_command([bin_directory / "pip", "install", f"{sdist}[sed]"], tmp_path, LOBCOD_SKIP="cuda")
    assert_demo_runs_on_kernels(bin_directory, tmp_path)


def test_git_url_installs_and_runs(clone, bin_directory, tmp_path):
    run_command([bin_directory / "pip", "install", f"lobcod[sed] @ git+{clone.as_uri()}"], tmp_path, LOBCOD_SKIP="cuda")
    assert_demo_runs_on_kernels(bin_directory, tmp_path)
