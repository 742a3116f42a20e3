"""What is computed once from the source."""

import pytest
import torch
from support.populations import Population

from pft3a_fast.correction import CorrectionConfig, SourceStatistics, create_corrector, select_source_rows
from pft3a_fast.correction.calibration import fit_calibration

CPU = torch.device("cpu")


def draw_source(row_count=4096, prior=(0.7, 0.2, 0.1)):
    population = Population(prior)
    rows, labels = population.draw_rows(row_count)
    return rows, population.compute_logits(rows).double(), labels


def test_from_rows_rejects_fewer_than_32_finite_rows():
    logits = torch.randn(39, 2)
    logits[:8] = torch.nan
    with pytest.raises(ValueError, match="at least 32 finite rows, got 31"):
        SourceStatistics.from_rows(torch.randn(39, 2), logits)


def test_from_rows_rejects_invalid_labels():
    with pytest.raises(ValueError, match=r"source_labels must be 40 class indices from 0 to 1.*got 2 in row 0"):
        SourceStatistics.from_rows(torch.randn(40, 2), torch.randn(40, 1), labels=[2] * 40)


@pytest.mark.parametrize("has_labels", [False, True])
def test_from_rows_gives_finite_statistics_for_degenerate_source(has_labels):
    columns = torch.tensor([torch.nan, 0, 1e30, 5]).repeat(64, 1)
    columns[0] = torch.tensor([torch.inf, 1, -1e30, torch.nan])
    statistics = SourceStatistics.from_rows(columns, torch.zeros(64, 3), labels=[0] * 64 if has_labels else None)
    corrector = create_corrector(CorrectionConfig.resolve(), 3, 4, CPU, statistics)
    logits = torch.randn(300, 3)
    corrector.update(corrector.compute_statistics(torch.randn(300, 4), logits), logits)
    assert corrector.source.flat.isfinite().all()
    assert corrector.state.flat.isfinite().all()


def test_create_corrector_rejects_source_of_other_shape():
    statistics = SourceStatistics.from_rows(*draw_source()[:2])
    with pytest.raises(ValueError, match="16 input columns and 3 classes like source_rows, got 15 and 3"):
        create_corrector(CorrectionConfig.resolve(), 3, 15, CPU, statistics)


def test_scores_are_white_on_source():
    rows, logits, _ = draw_source()
    whitening = SourceStatistics.from_rows(rows, logits).to_tensors()["whitening"]
    torch.testing.assert_close((logits.softmax(1) @ whitening).T.cov(), torch.eye(2).double(), rtol=0, atol=0.01)


def test_calibration_recovers_temperature_and_bias():
    _, logits, labels = draw_source(30_000)
    bias = torch.tensor([-1.0, 0.2, 0.8], dtype=torch.float64)
    calibration = fit_calibration(3 * (logits - bias), labels, None)
    assert calibration.scale == pytest.approx(1 / 3, abs=0.01)
    assert calibration.bias.tolist() == pytest.approx(bias.tolist(), abs=0.05)


def test_calibration_ignores_outlier_logits():
    _, logits, labels = draw_source()
    logits[::500] *= -1000
    assert fit_calibration(logits, labels, None).scale == pytest.approx(1, abs=0.1)


def test_calibration_keeps_scale_positive():
    _, logits, labels = draw_source()
    calibration = fit_calibration(-logits, labels, None)
    assert calibration.scale > 0
    assert calibration.compute_probabilities(-logits).mean(0).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.03)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_calibration_without_labels_detects_class_weights(is_weighted):
    log_prior = torch.tensor([0.85, 0.15], dtype=torch.float64).log()
    logits = draw_source(prior=(0.85, 0.15))[1] - is_weighted * log_prior
    bias = fit_calibration(logits, None, None).class_weight_bias
    assert bias.tolist() == pytest.approx((is_weighted * log_prior).tolist(), abs=0.15)


@pytest.mark.parametrize("is_sorted_by_label", [False, True])
def test_source_without_time_order_gets_no_tolerance(is_sorted_by_label):
    rows, logits, labels = draw_source(16_384)
    order = labels.argsort() if is_sorted_by_label else slice(None)
    tensors = SourceStatistics.from_rows(rows[order], logits[order]).to_tensors()
    assert not tensors["column_tolerances"].any()
    assert not tensors["probability_tolerances"].any()


def test_tie_rate_counts_pairs_of_equal_rows():
    columns = torch.randn(100, 3)
    columns[:10] = columns[0].clone()
    assert SourceStatistics.from_rows(columns, torch.randn(100, 2)).to_tensors()["tie_rate"] == pytest.approx(90 / 9900)


def test_select_source_rows_keeps_runs_across_large_source():
    indices = select_source_rows(1_000_000)
    assert (len(indices), indices[0], indices[-1]) == (65_536, 0, 999_999)
    assert (indices.diff() != 1).sum() == 15


def test_select_source_rows_keeps_shares_of_source_sorted_by_label():
    labels = (torch.arange(300_000) >= 299_100).long()
    assert labels[select_source_rows(len(labels), labels)].double().mean() == pytest.approx(0.003, abs=1e-4)
