import pytest
import torch
from support import real_streams
from support.operator_oracle import assert_near, assert_objective

from pft3a_fast import reference

pytestmark = pytest.mark.not_emulated


def collect_batches(task):
    """Return logits and features of the first two batches of both streams."""
    results = []
    head = [module for module in task.model.modules() if isinstance(module, torch.nn.Linear)][-1]
    with head.register_forward_hook(lambda _, inputs, output: results.append((output, *inputs))), torch.no_grad():
        for rows, _ in (task.shifted, task.unshifted):
            for batch in rows.split(1024)[:2]:
                task.model(batch.float())
    return results


def test_objective_matches_reference_on_real_features(data_dir, device, subtests):
    tasks = real_streams.load_all_streams(data_dir / "streams")
    assert tasks
    for task in tasks:
        for index, (logits, features) in enumerate(collect_batches(task)):
            with subtests.test(task.name, batch=index):
                assert_objective(logits.to(device), features.to(device))


def test_float32_reference_handles_singular_covariance(data_dir):
    for logits, features in collect_batches(real_streams.load(data_dir / "streams" / "heloc_mlp.npz")):
        expected = reference.objective(logits.double(), features.double())
        assert_near(reference.objective(logits, features).loss, expected.loss, 1e-4)
