"""Builds csrc/ with CMake and Ninja. The libraries link to neither torch nor Python, so one wheel serves them all."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Optional, because CMake leaves out a library whose compiler is missing. A compiler's error still fails the build.
LIBRARIES = [Extension(f"cp_kernels.ops.libcp_kernels_{kind}", [], optional=True) for kind in ("cpu", "cuda")]


class BuildWithCMake(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        # A new folder each time: CMake would remember a missing compiler, and the Ninja of a past build environment.
        with tempfile.TemporaryDirectory() as folder:
            cmake, ninja = _program("cmake", "CMAKE_BIN_DIR"), _program("ninja", "BIN_DIR")
            subprocess.run([cmake, "-S", "csrc", "-B", folder, "-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"], check=True)
            subprocess.run([cmake, "--build", folder], check=True)
            for library in self.extensions:
                target = Path(self.get_ext_fullpath(library.name))
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                if (built := Path(folder, target.name)).exists():
                    self.copy_file(str(built), str(target))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def _program(name: str, folder_attribute: str) -> str:
    """The program from its Python package, which works in an environment that is not activated, or else from PATH."""
    try:
        folder = getattr(__import__(name), folder_attribute)
    except (ImportError, AttributeError):
        folder = None
    return shutil.which(name, path=folder) or shutil.which(name) or name


setup(
    packages=find_packages(include=["cp_kernels", "cp_kernels.*"]),
    package_data={"cp_kernels": ["py.typed"]},
    include_package_data=False,
    ext_modules=LIBRARIES,
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
)
