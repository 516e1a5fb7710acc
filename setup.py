"""Builds the kernels with ninja. They use no torch headers, so one build serves every torch release.

An extension that cannot be built is left out, with the reason in a file beside where it would be.
LOBCOD_REQUIRE=cpu,cuda turns that into an error, and LOBCOD_SKIP=cuda does not try.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ninja
import pybind11
from ninja import ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))  # pip does not put the project on the path.
from csrc.commands import BuildError, Command, cpu_commands, cuda_commands

COMMANDS = {"cpu": cpu_commands, "cuda": cuda_commands}


def run_ninja(commands: dict[Path, Command], link: Command, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w") as file:
        writer = ninja_syntax.Writer(file)
        writer.rule("compile", "$run -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$run $in -o $out")
        objects = [f"{source.parent.name}_{source.name}.o" for source in commands]
        for target, (source, command) in zip(objects, commands.items(), strict=True):
            run = ninja_syntax.escape(shlex.join(command))
            writer.build(target, "compile", str(source), variables={"run": run})
        writer.build("module.so", "link", objects, variables={"run": ninja_syntax.escape(shlex.join(link))})
    program = shutil.which("ninja") or str(Path(ninja.BIN_DIR) / "ninja")
    result = subprocess.run([program, "-C", folder], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(result.stdout)
    if result.returncode:
        errors = [line for line in result.stdout.splitlines() if "error" in line or "not found" in line]
        raise BuildError(errors[0] if errors else "the compiler failed")
    return folder / "module.so"


class BuildKernels(build_ext):
    def run(self) -> None:
        for name, commands in COMMANDS.items():
            if name in os.environ.get("LOBCOD_SKIP", "").split(","):
                continue
            target = Path(self.get_ext_fullpath(f"lobcod_ops._{name}"))
            target.parent.mkdir(parents=True, exist_ok=True)
            reason = target.with_name(f"_{name}.unbuilt")
            try:
                module = run_ninja(*commands(pybind11.get_include()), Path(self.build_temp) / name)
            except BuildError as error:
                if name in os.environ.get("LOBCOD_REQUIRE", "").split(","):
                    raise
                target.unlink(missing_ok=True)
                reason.write_text(str(error))
            else:
                reason.unlink(missing_ok=True)
                # A new file, since a running program may have the old one mapped.
                Path(shutil.copy(module, f"{target}.new")).replace(target)


setup(
    ext_modules=[Extension(f"lobcod_ops._{name}", sources=[], optional=True) for name in COMMANDS],
    cmdclass={"build_ext": BuildKernels},
)
