"""Tests that configure the emulated device. test_emulation.py runs them in a process that has loaded it."""

import ctypes
import warnings
from functools import partial

import pytest
import torch
from emulation.test_cuda_paths import make_clustered_matrix
from support.operator_oracle import assert_objective

from pft3a_fast import ops, selfcheck
from pft3a_fast.backend import native
from pft3a_fast.cli import main
from pft3a_fast.ops import stages
from pft3a_fast.ops.objective import allocate_alignment
from pft3a_fast.selfcheck import adapter_cases, comparison
from pft3a_fast.utils.synthetic import synthetic

SHUFFLED, FORWARD, BACKWARD = range(3)
NAN, ZERO, HUGE, MINUS_HUGE = 0xFF, 0x00, 0x7F, 0xFE  # fill bytes of uninitialized memory
NO_DEFECT, BAD_CLUSTERS, BAD_APPROXIMATIONS = range(3)
TURING, ADA, HOPPER = (kibibytes * 1024 for kibibytes in (64, 99, 227))  # shared memory per block


@pytest.fixture
def emulation(monkeypatch):
    monkeypatch.setattr(
        comparison, "_use_clusters", lambda device, is_requested: native.cuda_use_clusters(0, is_requested)
    )
    library = ctypes.CDLL(native.__file__)
    yield library
    library.emulation_set_order(SHUFFLED)
    library.emulation_set_poison(NAN)
    library.emulation_set_shared_bytes(HOPPER)
    library.emulation_set_max_cluster_count(1)
    library.emulation_set_defect(NO_DEFECT)
    native.cuda_use_clusters(0, False)


def assert_deterministic(emulation, run):
    """Varies the thread order and the fill byte. A maximum or a comparison ignores NaN, so other bytes run too."""
    results = []
    for order, poison in ((FORWARD, NAN), (BACKWARD, HUGE), (SHUFFLED, MINUS_HUGE), (SHUFFLED, ZERO)):
        emulation.emulation_set_order(order)
        emulation.emulation_set_poison(poison)
        results.append(run())
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def is_cluster_launched(emulation):
    initial_count = emulation.emulation_get_cluster_count()
    run_objective(*synthetic(40, 130))
    return emulation.emulation_get_cluster_count() > initial_count


def run_objective(logits, features, m=5):
    split = stages.split(logits, features, 0.7)
    return *split, *stages.objective_gradients(logits, features, split, m, 1.0, 0.1)


def run_single_operators(logits, features, m):
    inputs = [tensor.clone().requires_grad_() for tensor in (logits, features)]
    logits, features = inputs
    threshold, mask = ops.percentile_threshold(ops.entropy(logits), 0.7)
    values, vectors = ops.top_eigh(ops.masked_moments(features, mask)[1], m)
    kl = ops.projected_kl(features, mask, vectors, 1e-3 * values[0])
    return kl, *torch.autograd.grad(kl + threshold, inputs)


@pytest.mark.parametrize(
    ("function", "n", "d", "classes", "decay", "m"),
    [
        (run_objective, 4200, 7, 1, 2, 5),
        (run_objective, 300, 100, 3, 0, 16),
        (run_objective, 300, 200, 40, 1, 5),
        (run_objective, 70, 260, 1, 2, 2),
        (run_objective, 30, 1030, 1, 1, 2),
        (run_objective, 100, 300, 1, 2, None),
        (run_single_operators, 200, 70, 3, 1, 3),
    ],
)
def test_operators_are_deterministic(emulation, function, n, d, classes, decay, m):
    inputs = synthetic(n, d, classes, decay)
    assert_deterministic(emulation, lambda: function(*inputs, m))


@pytest.mark.parametrize(("d", "k"), [(5, 5), (9, 1), (57, 16), (64, 5), (65, 2), (127, 16), (129, 5)])
def test_full_length_lanczos_is_deterministic(emulation, d, k):
    matrix = make_clustered_matrix(d)
    assert_deterministic(emulation, lambda: ops.top_eigh(matrix, k))


@pytest.mark.parametrize(
    "case",
    [
        partial(adapter_cases.run_paper_rule, row_count=300, class_count=3),
        partial(adapter_cases.run_paper_rule, row_count=100, class_count=20),
        partial(adapter_cases.run_correction, row_count=300, column_count=40, class_count=3, step_count=2),
        partial(adapter_cases.run_weight_update, tensor_count=3),
    ],
)
def test_step_kernels_are_deterministic(emulation, case):
    assert_deterministic(emulation, lambda: case(torch.device("cpu")).values())


@pytest.mark.parametrize(("d", "varying_count"), [(129, 129), (256, 100), (256, 256), (300, 300)])
def test_cluster_eigensolver_matches_reference(emulation, d, varying_count):
    assert native.cuda_use_clusters(0, True)
    assert is_cluster_launched(emulation)
    logits, features = synthetic(100, varying_count, decay=1)
    assert_objective(logits, torch.nn.functional.pad(features, (0, d - varying_count)))


def test_clusters_stay_disabled_if_none_fits(emulation):
    emulation.emulation_set_max_cluster_count(0)
    assert not native.cuda_use_clusters(0, True)
    assert not is_cluster_launched(emulation)


def test_context_is_created_only_on_used_device(emulation):
    emulation.emulation_pop_context_mask()
    assert native.cuda_unusable_reason(2) == ""
    native.create_stream(1)
    assert emulation.emulation_pop_context_mask() == 1 << 1
    assert emulation.emulation_get_current_device() == -1


def test_self_check_enables_clusters(emulation):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert selfcheck.choose_path(torch.device("cpu")) == ""
    assert is_cluster_launched(emulation)


def test_self_check_disables_faulty_clusters(emulation):
    emulation.emulation_set_defect(BAD_CLUSTERS)
    with pytest.warns(RuntimeWarning, match="without thread block clusters.*width=200"):
        assert selfcheck.choose_path(torch.device("cpu")) == ""
    assert not is_cluster_launched(emulation)


def test_self_check_rejects_faulty_kernels(emulation):
    emulation.emulation_set_defect(BAD_APPROXIMATIONS)
    assert "failed their self-check" in selfcheck.choose_path(torch.device("cpu"))


def test_info_command_reports_faulty_path(emulation, monkeypatch, capsys):
    monkeypatch.setattr(comparison, "EXTENDED_CASES", [])
    emulation.emulation_set_defect(BAD_CLUSTERS)
    with pytest.raises(SystemExit, match="2 checks failed"):
        main(["info", "--check"])
    assert capsys.readouterr().out.count("FAILED cpu with clusters") == 2


@pytest.mark.parametrize(("shared_bytes", "d"), [(TURING, 128), (TURING, 200), (TURING, 520), (ADA, 200)])
def test_objective_matches_reference_with_less_shared_memory(emulation, shared_bytes, d):
    emulation.emulation_set_shared_bytes(shared_bytes)
    assert_objective(*synthetic(150, d, decay=1))


@pytest.mark.parametrize(
    ("n", "d", "m", "expected_launch_count"), [(200, 130, 5, 7), (5000, 4, 5, 7), (200, 130, None, 5)]
)
def test_objective_launches_expected_kernel_count(emulation, n, d, m, expected_launch_count):
    initial_count = emulation.emulation_get_launch_count()
    run_objective(*synthetic(n, d), m)
    assert emulation.emulation_get_launch_count() - initial_count == expected_launch_count


@pytest.mark.parametrize(
    ("decay", "d", "max_product_count"),
    [(2, 256, 16), (2, 512, 16), (1, 256, 48), (0.5, 256, 64), (0, 256, 112), (0, 512, 144)],
)
def test_eigensolver_product_count_is_bounded(decay, d, max_product_count):
    """Without the probe, a slowly decaying spectrum would need nearly `d` products."""
    logits, features = synthetic(1024, d, decay=decay)
    split = stages.split(logits, features, 0.7)
    status = torch.empty(2, dtype=torch.int32)
    native.objective(features, *split[:3], 1.0, 0.1, torch.empty(3), *allocate_alignment(features, 5), status)
    eigen_status, product_count = status.tolist()
    print(f"eigenvalues i^-{decay}, d = {d}: {product_count} products")
    assert eigen_status == 0
    assert product_count <= max_product_count
