"""Drives CMake, which holds the whole build description."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        settings = {
            "Python_EXECUTABLE": sys.executable,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(extension.name)).resolve().parent,
            "PFT3A_CUDA": (os.environ.get("PFT3A_CUDA") or "auto").upper(),
            "PFT3A_CUDA_ARCHS": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
        }
        # The object files are kept for the next install. The cache would point into pip's last build environment.
        build_path = Path(self.build_temp)
        (build_path / "CMakeCache.txt").unlink(missing_ok=True)
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", build_path, "-GNinja", *definitions], check=True)
        subprocess.run(["cmake", "--build", build_path], check=True)


setup(ext_modules=[Extension("pft3a_fast._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
