"""The list of all benchmarks."""

from collections.abc import Sequence

import torch

from pft3a_fast.bench.cases import Case
from pft3a_fast.bench.inputs import FileInput
from pft3a_fast.bench.operators import generate_operator_cases
from pft3a_fast.bench.steps import generate_adapter_cases


def list_cases(device: torch.device, file_inputs: Sequence[FileInput] = ()) -> list[Case]:
    """Return every case. The objective and the adapter come first, so that an interrupted run has the main figures."""
    objective_case, *other_cases = generate_operator_cases(device, file_inputs)
    return [objective_case, *generate_adapter_cases(device), *other_cases]
