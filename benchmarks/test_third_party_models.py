"""A call of PFT3A on 1,024 rows, update included, beside the bare forward pass of the same model.

pytest benchmarks/test_third_party_models.py --benchmark-json=models.json

On a GPU, each entry's `extra_info` says whether the call replayed from a graph, and if not, why.
"""

import pytest
import torch
from support.third_party_models import BUILDERS, build_case, sample_rows

from pft3a_fast import PFT3A


@pytest.mark.filterwarnings("ignore:PFT3A runs this model eagerly")
@pytest.mark.parametrize("is_adapted", [False, True], ids=["bare", "adapted"])
@pytest.mark.parametrize("name", BUILDERS)
def test_call_latency(benchmark, device_name, name, is_adapted):
    benchmark.group = f"{name}, {device_name}"
    case = build_case(name, width=32 if "Transformer" in name or "Trompt" in name else 128)
    model = case.model.eval().to(device_name)
    predictor = PFT3A(model) if is_adapted else model
    arguments = case.build_arguments(*(tensor.to(device_name) for tensor in sample_rows(1024)))

    @torch.no_grad()
    def run_call():
        predictor(*arguments)
        if device_name == "cuda":
            torch.cuda.synchronize()

    benchmark.pedantic(run_call, warmup_rounds=1, rounds=7)
    if is_adapted:
        diagnostics = predictor.diagnostics()
        assert diagnostics["updates"] == diagnostics["steps"] > 0
        benchmark.extra_info.update({key: diagnostics[key] for key in ("graph", "eager_reason")})
