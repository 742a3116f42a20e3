"""Which GPUs the build compiles for."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pft3a_fast.backend import supports_capability

ARCHITECTURES_SCRIPT = Path(__file__).parents[2] / "csrc" / "cuda_architectures.cmake"
DEFAULT_ARCHITECTURES = "75-virtual;80-real;90-real"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
@pytest.mark.parametrize(
    ("requested", "gpus", "expected"),
    [
        ("", "9.0 9.0", "90-real;90-virtual"),
        ("", "7.0 8.9 12.0", "89-real;89-virtual"),  # too old for the kernels, and too new for this nvcc
        ("", "12.0", DEFAULT_ARCHITECTURES),
        ("", "NVIDIA-SMI has failed", DEFAULT_ARCHITECTURES),
        ("All", "9.0", "75-real;80-real;90-real;90-virtual"),
        ("8.0 Ada", "9.0", "80-real;89-real;89-virtual"),
    ],
)
def test_architectures_follow_request_or_visible_gpus(tmp_path, requested, gpus, expected):
    for tool, lines in (("nvidia-smi", gpus), ("nvcc", "sm_70 sm_75 sm_80 sm_89 sm_90")):
        (tmp_path / tool).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / tool).chmod(0o755)
    (tmp_path / "script.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.26)
        set(CMAKE_CUDA_COMPILER nvcc)
        set(CMAKE_CUDA_COMPILER_VERSION 12.4)
        include("{ARCHITECTURES_SCRIPT}")
        pft3a_cuda_architectures("{requested}" built options)
        message("${{built}}")
    """)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(["cmake", "-P", tmp_path / "script.cmake"], env=environment, capture_output=True, text=True)
    assert result.stderr.strip() == expected


@pytest.mark.parametrize(
    ("architectures", "supported", "unsupported"),
    [
        ("80-real", [(8, 0), (8, 9)], [(7, 5), (9, 0)]),
        ("86-real;90-virtual", [(8, 6), (9, 0), (12, 1)], [(8, 0)]),
        ("90a-real;90a-virtual;100f-virtual", [(9, 0), (10, 3)], [(9, 1), (12, 0)]),
    ],
)
def test_supports_capability_follows_cuda_compatibility_rules(architectures, supported, unsupported):
    capabilities = supported + unsupported
    assert [capability for capability in capabilities if supports_capability(architectures, capability)] == supported
