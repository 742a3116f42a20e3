"""The paper rule's kernels and the weight update, through the adapter, against the reference in float64.

They run without graphs, which compute-sanitizer's uncached allocations rule out.
"""

import copy

import pytest
import torch
from support import real_streams, toy

from pft3a_fast import PFT3A
from pft3a_fast.backend import native
from pft3a_fast.online import CallMode
from pft3a_fast.reference.adapter import PFT3A as ReferencePFT3A


def compare(model, batches, device, tolerance=1e-4, **options):
    """Returns the adapter's diagnostics, once its outputs and the change in its weights have matched."""
    adapter = PFT3A.paper(copy.deepcopy(model).to(device), cuda_graphs=False, **options)
    oracle = ReferencePFT3A(copy.deepcopy(model).double(), adapter.options)
    for x in batches:
        output = adapter(x.to(device)).cpu().double()
        torch.testing.assert_close(output, oracle(x.double()), rtol=tolerance, atol=tolerance)
    for name, source in model.named_parameters():
        expected = oracle.model.get_parameter(name) - source
        error = adapter.network.model.get_parameter(name).cpu() - source - expected
        assert error.norm() <= 1e-2 * expected.norm() + 2e-7 * source.norm()
    return adapter.diagnostics()


@pytest.mark.parametrize("outputs", [1, 2, 5, 40])
@pytest.mark.parametrize("options", [{}, {"max_accuracy_cost": 0.12}], ids=["whole", "capped"])
def test_paper_step_matches_reference(device, outputs, options):
    diagnostics = compare(toy.build_model(outputs), toy.sample_batches(256, 301, 256), device, lr=1e-2, **options)
    assert diagnostics["strength"] > 0 and diagnostics["updates"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"max_accuracy_cost": 0.002},
        {"calibrate": False},
        {"kl_weight": 0},
        {"subspace_dim": None},
        {"zeta": 0.4, "subspace_dim": 2, "entropy_weight": 2, "pull": 0.5},
    ],
    ids=str,
)
def test_paper_step_matches_reference_with_options(device, options):
    compare(toy.build_model(3), toy.sample_batches(256, 300), device, lr=1e-2, **options)


def test_paper_step_matches_reference_over_several_blocks(device):
    assert compare(toy.build_model(3), toy.sample_batches(9001), device, lr=0, max_accuracy_cost=0.002)["withheld"] > 0


@pytest.mark.not_emulated
@pytest.mark.parametrize("name", ["heloc_mlp", "heloc_ft_transformer", "adult_degree", "gas_drift"])
def test_paper_step_matches_reference_on_real_streams(device, data_dir, name):
    task = real_streams.load(data_dir / "streams" / f"{name}.npz")
    compare(task.model, task.shifted[0][:3072].split(1024), device, tolerance=1e-3)


@pytest.mark.parametrize("is_non_finite", [False, True])
def test_weight_update_supports_many_tensors_of_mixed_dtypes(device, is_non_finite):
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    sizes = [0, 1, 5000, 40000, *range(1, 70)]
    values, gradients, sources = (
        [torch.randn(size, device=device).to(dtypes[i % 3]) for i, size in enumerate(sizes)] for _ in range(3)
    )
    gradients[-1][0] = torch.inf if is_non_finite else 0
    norm = torch.cat([gradient.double() for gradient in gradients]).norm()
    expected = [
        value.clone() if is_non_finite else (value.double() - 50 / norm * gradient.double()).lerp(source.double(), 0.25)
        for value, gradient, source in zip(values, gradients, sources, strict=True)
    ]
    gate = torch.ones(1, dtype=torch.float64, device=device)
    counts = gate.new_zeros(len(native.UPDATE_COUNTERS))
    native.weight_update(values, gradients, sources, 0 * gate, None, lr=50.0, pull=0.25, counters=counts)
    native.weight_update(values, gradients, sources, gate, None, lr=50.0, pull=0.25, counters=counts)
    for value, target in zip(values, expected, strict=True):
        torch.testing.assert_close(value, target.to(value.dtype))
    counters = dict(zip(native.UPDATE_COUNTERS, counts.tolist(), strict=True))
    assert (counters["updates"], counters["non_finite_updates"]) == (not is_non_finite, is_non_finite)


def test_step_excludes_padding_from_sums(device):
    """Row counts on the device are what a graph uses; here they run without one."""
    (x,) = toy.sample_batches(300, device=device)
    x[7, 1] = torch.nan
    exact, padded = (PFT3A.paper(toy.build_model(3).to(device), cuda_graphs=False) for _ in range(2))
    batch = padded.network.parse_call((torch.cat([x, 9 + x[:84]]),), {})
    padded._dispatcher.prepare_call(batch)
    padded._state.mark_changed()
    valid_row_count = torch.tensor(300, dtype=torch.int32, device=device)
    prediction = padded._step.predict_batch(batch, CallMode.STEP, valid_row_count=valid_row_count)
    padded._step.update_state(prediction)
    torch.testing.assert_close(prediction.output[:300], exact(x), equal_nan=True)
    torch.testing.assert_close(padded.state_dict(), exact.state_dict(), rtol=1e-5, atol=1e-5)


def test_step_ignores_contents_of_non_finite_rows(device):
    def outputs(filler):
        (x,) = toy.sample_batches(300, device=device)
        x[::10] = filler
        x[::10, 1] = torch.nan
        adapter = PFT3A.paper(toy.build_model().to(device), cuda_graphs=False)
        return adapter(x), adapter.state_dict()

    toy.assert_same_state(outputs(0), outputs(1e6))
    assert outputs(0)[1]["correction.correction"][1] > 0


def test_step_keeps_masked_class_masked(device):
    model = toy.build_model(4)
    model[-1].bias.data[1] = -torch.inf
    adapter = PFT3A.paper(model.to(device), cuda_graphs=False)
    outputs = toy.serve_batches(adapter, toy.sample_batches(300, 300, 5, device=device))
    diagnostics = adapter.diagnostics()
    assert (diagnostics["steps"], diagnostics["updates"], diagnostics["bad_rows"]) == (2, 2, 0) and diagnostics[
        "strength"
    ] > 0
    assert (outputs[:, 1] == -torch.inf).all() and outputs[:, [0, 2, 3]].isfinite().all()
