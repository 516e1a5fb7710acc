"""The compiler commands for each extension. This needs only the standard library."""

import os
import platform
import shlex
import shutil
import sysconfig
from pathlib import Path

CSRC = Path(__file__).parent.resolve()
HOST = ["-fPIC", "-fvisibility=hidden"]
# A source named for an instruction set is compiled for it, and called only where the processor has it.
X86 = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"]}
# sm_80 code runs on sm_86 and sm_89 too, and later cards compile the PTX.
GPUS = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]

Command = list[str]


class BuildError(Exception):
    pass


def common(pybind11_headers: str) -> Command:
    includes = (CSRC, pybind11_headers, sysconfig.get_path("include"))
    return ["-std=c++17", "-O3", "-DNDEBUG", *(f"-I{path}" for path in includes)]


def cxx() -> Command:
    return shlex.split(os.environ.get("CXX", "c++"))


def flags(variable: str) -> Command:
    return shlex.split(os.environ.get(variable, ""))


def cpu_commands(pybind11_headers: str) -> tuple[dict[Path, Command], Command]:
    """The command that compiles each source, and the one that links them."""
    compile_ = [
        *cxx(),
        *common(pybind11_headers),
        *HOST,
        "-fopenmp",
        "-ffp-contract=fast",
        "-Wno-psabi",
        *flags("CXXFLAGS"),
    ]
    found = sorted([*CSRC.glob("cpu/*.cpp"), *CSRC.glob("cpu/solver/*.cpp"), *CSRC.glob("cpu/norm/*.cpp")])
    sources = [s for s in found if s.stem not in X86]
    # Last and in rising order: of an inline function that several objects hold, the linker keeps the first copy.
    sources += [s for name in X86 for s in found if s.stem == name and platform.machine() == "x86_64"]
    return {s: compile_ + X86.get(s.stem, []) for s in sources}, [*cxx(), "-shared", "-fopenmp", *flags("LDFLAGS")]


def cuda_commands(pybind11_headers: str) -> tuple[dict[Path, Command], Command]:
    nvcc = shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin") or shutil.which("nvcc")
    if nvcc is None:
        raise BuildError("nvcc was not found")
    compile_ = [
        nvcc,
        *common(pybind11_headers),
        f"-I{CSRC / 'cuda'}",
        *GPUS,
        f"-Xcompiler={','.join(HOST)}",
        *flags("NVCCFLAGS"),
    ]
    commands = {s: [*cxx(), *common(pybind11_headers), *HOST] for s in sorted(CSRC.glob("cuda/*.cpp"))}
    commands |= dict.fromkeys(sorted(CSRC.glob("cuda/*.cu")), compile_)
    # The static runtime opens the driver on first use, so the module imports on a machine without one.
    return commands, [nvcc, "-shared", "-cudart=static", *GPUS]
