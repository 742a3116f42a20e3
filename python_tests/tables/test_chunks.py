import numpy as np
import pyarrow as pa

from pft3a_fast.tables.chunks import EncodedChunk, align_chunks, sample_rows


def build_chunk(row_count, is_blank):
    mask = np.full(row_count, is_blank)
    return EncodedChunk(np.zeros((row_count, 1)), mask, pa.table({"is_blank": mask}))


def test_align_chunks_yields_multiples_of_batch_size():
    chunks = [build_chunk(70, is_blank=False)] * 5
    assert [len(chunk) for chunk in align_chunks(chunks, 100)] == [100, 100, 100, 50]


def test_align_chunks_bounds_pending_blank_rows():
    chunks = [build_chunk(5, is_blank=False), *[build_chunk(30_000, is_blank=True)] * 9]
    sizes = [len(chunk) for chunk in align_chunks(chunks, 1024)]
    assert sum(sizes) == 270_005
    assert max(sizes) < 100_000


def test_sample_rows_draws_uniformly_from_all_batches():
    batches = ((indices[:, None], indices) for indices in np.split(np.arange(50_000), 10))
    features, targets, total_row_count = sample_rows(batches, 2000)
    assert total_row_count == 50_000
    assert features[:, 0].tolist() == sorted(set(targets))
    assert np.abs(np.bincount(targets // 5000) - 200).max() < 50
