"""The adapter's benchmarks verify what they time."""

import copy

import pytest
import torch

from pft3a_fast import PFT3A, backbones
from pft3a_fast.bench import steps
from pft3a_fast.bench.cases import ResultMismatchError
from pft3a_fast.bench.steps import AdapterBenchmark, AdapterJob, RandomMlp

SMALL_MLP = RandomMlp(12, 3)
CPU = torch.device("cpu")


@pytest.mark.parametrize("job", AdapterJob)
@pytest.mark.slow
def test_adapter_benchmark_variants_pass_verification(job):
    for variant in AdapterBenchmark(job, SMALL_MLP, CPU).generate_variants():
        assert variant.build()().shape == (1 if job is AdapterJob.SINGLE_ROW else 1024, 3)


def test_adapter_benchmark_rejects_skipped_updates(monkeypatch):
    monkeypatch.setattr(AdapterBenchmark, "build_adapter", lambda self, model: PFT3A(model, lr=0))
    with pytest.raises(ResultMismatchError, match="weight updates, got 0"):
        AdapterBenchmark(AdapterJob.SHIFTED, SMALL_MLP, CPU).build_adapter_workload()


def test_replayed_step_starts_from_initial_weights(simulated_capture):
    model = backbones.build("mlp", 6, 3, hidden=[8])
    batches = torch.randn(3, 64, 6)
    replayed_step = steps._build_replayed(steps._build_entropy_step, batches[0], copy.deepcopy(model))
    eager_step = steps._build_entropy_step(model)
    for batch in batches:
        assert torch.equal(replayed_step(batch), eager_step(batch))
