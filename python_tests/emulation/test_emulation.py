"""Runs the CUDA kernels on the host, and tests that the emulation detects injected faults."""

import importlib.util
import platform
import shutil
import subprocess
import sys

import pytest
from emulation.emulate import EMULATION_DIRECTORY, build_targets, run_pytest

TESTS_DIRECTORY = EMULATION_DIRECTORY.parent
FORWARD, BACKWARD = "1", "2"
HAS_TOOLS = importlib.util.find_spec("pybind11") and all(map(shutil.which, ["g++", "cmake", "ninja"]))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"),
    pytest.mark.skipif(not HAS_TOOLS, reason="needs g++, cmake, ninja and pybind11"),
]


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("emulation")
    build_targets(directory, "all")
    return directory


def run_fault(build_directory, name, order=FORWARD):
    return subprocess.run([build_directory / "faults", name, order], capture_output=True, text=True, timeout=60)


def test_emulated_kernels_pass_kernel_tests(build_directory):
    tests = [
        TESTS_DIRECTORY / "ops",
        TESTS_DIRECTORY / "adapter" / "test_step.py",
        TESTS_DIRECTORY / "correction" / "test_stages.py",
        TESTS_DIRECTORY / "repair" / "test_repair_kernels.py",
        EMULATION_DIRECTORY / "test_cuda_paths.py",
        EMULATION_DIRECTORY / "emulated_device.py",
    ]
    too_large = "not 200-2-300"  # class counts that would dominate the run time
    assert run_pytest(build_directory / "real", [*tests, "-k", too_large], timeout=900).returncode == 0


def test_emulation_detects_mutated_index(build_directory):
    tests = [TESTS_DIRECTORY / "ops" / "test_objective.py", "-x"]
    result = run_pytest(build_directory / "mutated", tests, capture_output=True, text=True, timeout=900)
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stderr
    assert "mutated.cu" in result.stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("divergent_barrier", "waits for its block"),
        ("divergent_shuffle", "waits for its warp"),
        ("grid_barrier", "deadlock"),
        ("static_overrun", "index 63 out of bounds"),
        ("dynamic_overrun", "heap-buffer-overflow"),
        ("workspace_overrun", "use-after-poison"),
        ("misaligned_vector", "misaligned address"),
        ("atomic_fraction", "atomicAdd of a non-integer value"),
        ("empty_grid", "invalid grid"),
        ("tall_grid", "invalid grid"),
        ("large_block", "invalid block"),
        ("shared_without_opt_in", "exceed the limit of 49152"),
        ("too_much_shared", "exceed the limit of 232448"),
    ],
)
def test_emulation_aborts_on_fault(build_directory, fault, message):
    result = run_fault(build_directory, fault)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    ("kernel", "expected_outputs"),
    [
        ("correct_sum", ["2016", "2016"]),
        ("missing_barrier", ["1", "nan"]),
        ("race_between_blocks", ["1", "0"]),
        ("unwritten_shared", ["nan", "nan"]),
    ],
)
def test_emulation_exposes_nondeterminism(build_directory, kernel, expected_outputs):
    assert [run_fault(build_directory, kernel, order).stdout for order in (FORWARD, BACKWARD)] == expected_outputs
