"""Serves a stream of rows to a model or an adapter, batch by batch."""

import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pft3a_fast.wrapper import compute_log_probabilities

LATE_LABEL_PROPORTION = 0.03


class ServingResult(NamedTuple):
    log_probabilities: Tensor  # float64 [n, K], on the CPU
    ms_per_batch: float  # the median over the full batches


@torch.no_grad()
def serve_stream(adapter: Any, rows: Tensor, batch_size: int, late_labels: Tensor | None = None) -> ServingResult:
    """Call `adapter` once on each batch of `rows` [n, d].

    With `late_labels` [n], the first 3% of each batch go to `adapter.feedback` after the batch has been predicted.
    """
    outputs = []
    durations = []
    for batch_index, batch in enumerate(rows.split(batch_size)):
        start_time = time.perf_counter()
        outputs.append(adapter(batch.clone()))
        if rows.is_cuda:
            torch.cuda.synchronize(rows.device)  # includes the update that is queued after the output
        durations.append(time.perf_counter() - start_time)
        labelled_count = round(LATE_LABEL_PROPORTION * len(batch))
        if late_labels is not None and labelled_count:
            labels = late_labels[batch_index * batch_size :][:labelled_count]
            adapter.feedback(batch[:labelled_count], labels=labels.to(rows.device))
    full_batch_count = max(1, len(rows) // batch_size)
    log_probabilities = compute_log_probabilities(torch.cat(outputs).cpu().double())
    return ServingResult(log_probabilities, 1e3 * statistics.median(durations[:full_batch_count]))
