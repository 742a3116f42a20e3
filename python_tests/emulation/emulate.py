"""Runs tests on the emulated CUDA kernels: `python python_tests/emulation/emulate.py [pytest arguments]`."""

import os
import subprocess
import sys
from pathlib import Path

EMULATION_DIRECTORY = Path(__file__).resolve().parent
ROOT = EMULATION_DIRECTORY.parents[1]


def run_command(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.strip()


def build_targets(build_directory, *targets):
    if not (build_directory / "build.ninja").exists():
        pybind11_directory = run_command(sys.executable, "-m", "pybind11", "--cmakedir")
        settings = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11_directory}",
            "-DCMAKE_CXX_COMPILER=g++",
        ]
        run_command("cmake", "-S", EMULATION_DIRECTORY, "-B", build_directory, "-GNinja", *settings)
    subprocess.run(["cmake", "--build", build_directory, "--target", *targets, "--", "--quiet"], check=True)


def run_pytest(module_directory, arguments, **options):
    """Runs pytest in a subprocess, in which CPU tensors go to the CUDA kernels built in `module_directory`."""
    # ASan must load first, and needs libstdc++ preloaded to intercept exceptions.
    libraries = [run_command("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1:malloc_context_size=0:detect_stack_use_after_return=0",
        "UBSAN_OPTIONS": "abort_on_error=1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    # With --capture=sys, a sanitizer's report reaches stderr although the process aborts.
    settings = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-m", "not not_emulated and not slow"]
    command = [
        sys.executable,
        EMULATION_DIRECTORY / "run_with_module.py",
        module_directory / "_native.so",
        *settings,
        *arguments,
    ]
    return subprocess.run(command, env=environment, **options)


if __name__ == "__main__":
    build_directory = ROOT / "build" / "emulation"
    build_targets(build_directory, "real")
    sys.exit(run_pytest(build_directory / "real", sys.argv[1:]).returncode)
