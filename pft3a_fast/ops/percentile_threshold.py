"""An order statistic, and the mask of the values up to it."""

import torch
from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.ops.checks import MAX_ROWS, check_tensor, has_kernel
from pft3a_fast.ops.registry import define_operator, is_plain_eager
from pft3a_fast.utils.validation import check_number


def _allocate_outputs(values: Tensor, q: float) -> tuple[Tensor, Tensor]:
    return values.new_empty((), dtype=torch.int64), torch.empty_like(values, dtype=torch.bool)


_threshold_operator = define_operator(
    "percentile_threshold(Tensor values, float q) -> (Tensor row, Tensor mask)",
    allocate=_allocate_outputs,
    fill=native.percentile_threshold,
    constant_count=2,
)


def percentile_threshold(values: Tensor, q: float) -> tuple[Tensor, Tensor]:
    """Return the element of rank `floor(q (n - 1))` in `values` `[n]`, and the mask `[n]` of the values up to it.

    NaNs are not counted, and never in the mask. Values equal to the threshold are in it, unless such ties alone would
    leave nothing out. The threshold's gradient goes to the first row that holds it.
    """
    check_tensor("values", values, "[n]", 1)
    q = check_number("q", q, 0, 1)
    # torch's own indexing carries the gradient, and its backward pass runs no Python.
    if is_plain_eager((values,)) and values.is_cpu and 0 < values.numel() <= MAX_ROWS:
        mask = torch.empty_like(values, dtype=torch.bool)
        threshold = torch.select_copy(values, 0, native.percentile_threshold(values, q, None, mask))
    elif not has_kernel(values):
        return reference.percentile_threshold(values, q)
    elif values.numel() == 0:
        threshold = values.sum() * torch.nan
        mask = values.bool()
    else:
        row_index, mask = _threshold_operator(values, q)
        threshold = values.gather(0, row_index)
    if values.itemsize == 2:
        threshold = threshold.float()
    return threshold, mask
