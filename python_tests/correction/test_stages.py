"""Each kernel and stage against its reference, from the kernels' own state, so that every stage is tested alone."""

import pytest
import torch
from support.populations import COLUMN_COUNT, Population
from support.stage_calls import SHAPES, RandomStream, find_mismatch, record_shape_calls, record_step

from pft3a_fast.correction import CorrectionConfig, SourceStatistics, create_corrector


def list_mismatches(calls):
    return [mismatch for call in calls if (mismatch := find_mismatch(call))]


def run_step(corrector, *batch):
    corrector.requires_update_first = False
    output = corrector.apply(*batch[1:])
    corrector.update(corrector.compute_statistics(*batch), *batch[1:])
    return output


def draw_batch(stream, row_count):
    rows = stream.population.draw_rows(row_count, stream.population.prior.flip(0))[0]
    return rows.to(stream.device), stream.compute_logits(rows)


@pytest.mark.parametrize("seed", range(14))
def test_stages_match_reference_along_stream(device, seed):
    assert not list_mismatches(RandomStream(seed, device).record_calls())


@pytest.mark.parametrize("has_source_rows", [False, True])
@pytest.mark.parametrize(("row_count", "column_count", "class_count"), SHAPES)
def test_stages_match_reference_for_any_shape(device, row_count, column_count, class_count, has_source_rows):
    assert not list_mismatches(record_shape_calls(device, row_count, column_count, class_count, has_source_rows))


@pytest.mark.parametrize("seed", [0, 1])
def test_update_equals_its_stages_in_turn(device, seed):
    fused = RandomStream(seed, device)
    staged = RandomStream(seed, device)
    for _ in range(2):
        batch = draw_batch(fused, 500)
        run_step(fused.corrector, *batch)
        record_step(staged.corrector, *batch)
    assert torch.equal(fused.corrector.state.flat, staged.corrector.state.flat)


@pytest.mark.parametrize("row_count", [300, 2000])
def test_apply_withholds_correction_from_batch_without_shift(device, row_count):
    population = Population()
    source_rows = population.draw_rows(2048)[0]
    source = SourceStatistics.from_rows(source_rows, population.compute_logits(source_rows))
    corrector = create_corrector(CorrectionConfig.resolve(), 2, COLUMN_COUNT, device, source)
    for shares, is_corrected in [((0.2, 0.8), False), ((0.2, 0.8), True), (population.prior, False)]:
        rows = population.draw_rows(row_count, shares)[0]
        logits = population.compute_logits(rows).to(device)
        assert torch.equal(run_step(corrector, rows.to(device), logits), logits) != is_corrected


@pytest.mark.parametrize("seed", [0, 1])
def test_step_ignores_padding_rows(device, seed):
    padded = RandomStream(seed, device)
    unpadded = RandomStream(seed, device)
    rows, logits = draw_batch(padded, 512)
    logits[400:] = torch.nan
    run_step(padded.corrector, rows, logits, torch.tensor(300, dtype=torch.int32, device=device))
    run_step(unpadded.corrector, rows[:300], logits[:300])
    torch.testing.assert_close(padded.corrector.state.flat, unpadded.corrector.state.flat, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", [0, 1])
def test_statistics_of_two_replicas_add_up(device, seed):
    stream = RandomStream(seed, device)
    rows, logits = draw_batch(stream, 700)
    run_step(stream.corrector, rows, logits)
    parts = [
        stream.corrector.compute_statistics(*part) for part in zip(rows.split(400), logits.split(400), strict=True)
    ]
    torch.testing.assert_close(sum(parts), stream.corrector.compute_statistics(rows, logits), rtol=1e-4, atol=1e-3)
