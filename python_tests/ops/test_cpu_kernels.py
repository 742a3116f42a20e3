"""What only the CPU kernels have: instruction sets and threads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pft3a_fast import build_info, ops
from pft3a_fast.utils.synthetic import synthetic

pytestmark = pytest.mark.not_emulated

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
OPERATORS = ["entropy", "percentile_threshold", "masked_moments", "top_eigh", "projected_kl", "objective"]


def detect_instruction_set_index():
    """Use the flags that Linux reports, which the kernels' own detection does not read."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if {"avx512bw", "avx512dq", "avx512vl"} <= flags:
        return 2
    return 1 if {"avx2", "fma", "bmi2"} <= flags else 0


def test_build_info_reports_requested_instruction_set():
    limit = INSTRUCTION_SETS.index(os.environ.get("PFT3A_CPU_ISA", "avx512"))
    assert build_info()["cpu_instructions"] == INSTRUCTION_SETS[min(limit, detect_instruction_set_index())]


@pytest.mark.slow
def test_instruction_sets_run_distinct_code():
    """Vectors of another width add in another order, which shows in the last bits."""
    script = """
import torch
from pft3a_fast import ops
x = (torch.arange(20_000.0).square() % 101).view(200, 100)
print(ops.objective(x[:, 0], x).basis.tolist())
"""
    names = INSTRUCTION_SETS[: detect_instruction_set_index() + 1]
    command = [sys.executable, "-c", script]
    outputs = {subprocess.check_output(command, env=os.environ | {"PFT3A_CPU_ISA": name}) for name in names}
    assert len(outputs) == len(names)


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTION_SETS[:-1])
def test_operators_pass_on_older_instruction_sets(name):
    if detect_instruction_set_index() <= INSTRUCTION_SETS.index(name):
        pytest.skip(f"the other tests already run on nothing newer than {name}")
    directory = Path(__file__).parent
    files = [directory / f"test_{part}.py" for part in [*OPERATORS, "wide_features"]]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, __file__]
    selection = ["-k", "not cuda and not older and not distinct and not stack and not 1024 and not 1000000"]
    environment = os.environ | {"PFT3A_CPU_ISA": name}
    result = subprocess.run(command + selection, env=environment, capture_output=True, text=True, cwd=directory)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("n", "d", "class_count", "m"), [(30_000, 20, 1, 5), (2000, 200, 50, 5), (3000, 200, 3, None), (400, 700, 2, 5)]
)
def test_objective_is_bit_identical_at_any_thread_count(dtype, n, d, class_count, m):
    inputs = [tensor.to(dtype).requires_grad_() for tensor in synthetic(n, d, class_count)]
    results = []
    original_thread_count = torch.get_num_threads()
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            result = ops.objective(*inputs, subspace_dim=m)
            results.append([result.loss, result.eigenvalues, *torch.autograd.grad(result.loss, inputs)])
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(map(torch.equal, *results))


@pytest.mark.slow
def test_objective_runs_on_thread_with_small_stack():
    script = """
import threading, torch
from pft3a_fast import ops
x = torch.randn(300, 64, dtype=torch.float64, requires_grad=True)
threading.stack_size(512 << 10)
threading.Thread(target=lambda: print(ops.objective(x, x, differentiate_basis=True).loss.backward())).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"None\n"
