"""A fixed plan in plain torch operations, which torch.export and ONNX can trace."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pft3a_fast.repair.layout import IDENTITY_PLAN

PLAN_FIELDS = [*IDENTITY_PLAN, "imputes_missing", "fill_value"]


class RepairModule(nn.Module):
    """Repairs an input [n, ...] whose rows have c cells. An input of another width or an integer dtype is returned."""

    def __init__(self, plan: Mapping[str, Tensor]) -> None:
        """`plan` has a tensor [c] for each of `PLAN_FIELDS`."""
        super().__init__()
        self.column_count = len(plan["gain"])
        for name in PLAN_FIELDS:
            self.register_buffer(name, plan[name].clone())

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.shape[1:].numel() != self.column_count:
            return x
        cells = x.to(torch.promote_types(x.dtype, torch.float32))
        plan = {name: self.get_buffer(name).to(cells.dtype).view(x.shape[1:]) for name in PLAN_FIELDS}
        is_kept = (cells >= plan["keep_low"]) & (cells <= plan["keep_high"])
        rescaled = plan["gain"] * cells + plan["offset"]
        is_rescaled = ~is_kept & (rescaled >= plan["accept_low"]) & (rescaled <= plan["accept_high"])
        is_sentinel = (plan["has_sentinel"] > 0) & (cells == plan["sentinel"])
        is_imputed = (plan["imputes_missing"] > 0) & ~cells.isfinite()
        return plan["fill_value"].where(is_sentinel | is_imputed, rescaled.where(is_rescaled, cells)).to(x.dtype)
